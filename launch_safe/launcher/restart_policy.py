"""What follows a stop: a requeue, or advice on how to go on."""

from __future__ import annotations

import os
import time

from launch_safe import cluster
from launch_safe.cluster.base import JobInfo
from launch_safe.launcher.command import Options
from launch_safe.protocol.exit_codes import EXIT_STOPPED, REQUEUE_STOPPED, REQUEUE_TERMINATED
from launch_safe.runs.history import History
from launch_safe.util.messages import say

# A job that has saved nothing new in this many launches in a row is not requeued.
_MOST_IDLE_LAUNCHES = 2
_LOG_DELAY = 0.5  # A requeue ends the batch script's `tee` too.


def _advice(history: History) -> str:
    commit = history.last_commit
    if not commit or not commit.get("call"):
        return "to go on, run the script again and have it load what it saved"
    folder = os.path.dirname(commit["path"])
    return f"to go on, run it again with --resume and the output folder {folder}"


def follow(
    code: int, terminated: bool, options: Options, life: JobInfo | None, history: History
) -> int:
    """Requeue the job if that is due, and return the launchers' exit code."""
    if not history.resumable:  # The ranks have said why.
        if options.requeue:
            say("not requeued: no later attempt could go on from this stop")
    elif not (options.requeue and life and life.batch):
        if code == EXIT_STOPPED:
            say(_advice(history))
    elif life.requeues >= options.max_requeues:
        say(f"not requeued: --max-requeues is {options.max_requeues}\n{_advice(history)}")
    elif history.idle_launches >= _MOST_IDLE_LAUNCHES:
        say(
            f"not requeued: the last {_MOST_IDLE_LAUNCHES} launches saved no new step. Give "
            "the job more time, or check that it finds its checkpoints."
        )
    elif cluster.scheduler(os.environ).has_supervisor():
        return REQUEUE_TERMINATED if terminated else REQUEUE_STOPPED
    else:
        time.sleep(_LOG_DELAY)
        cluster.scheduler(os.environ).requeue(terminated)
    return code
