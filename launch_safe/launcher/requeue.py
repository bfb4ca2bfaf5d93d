"""What follows a stop: a requeue, or advice on how to go on."""

from __future__ import annotations

import os
import time

from launch_safe.launcher.settings.options import Options
from launch_safe.messages import EXIT_STOPPED, say
from launch_safe.runs.history import History
from launch_safe.submit import slurm_job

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
    code: int, terminated: bool, options: Options, life: slurm_job.Life | None, history: History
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
    elif slurm_job.is_attended(os.environ):
        return slurm_job.ASK_TERMINATED if terminated else slurm_job.ASK_STOPPED
    else:
        time.sleep(_LOG_DELAY)
        slurm_job.requeue(os.environ, terminated)
    return code
