"""Finds the files that a launch's output ends up in, so that `launch-safe logs` can read them.

launch-safe keeps no copy of the output. The lead follows its streams, and then those of the srun or
mpirun that carries them. A wrapper tells where its own lead, since it may run on another host or
outside a container. The scheduler's log is the last resort.
"""

from __future__ import annotations

import contextlib
import json
import os

from launch_safe.cluster.base import JobInfo, Scheduler
from launch_safe.protocol import events, variables
from launch_safe.util import procfs, streams
from launch_safe.util.streams import TERMINAL, UNKNOWN, Destination

_MPIRUNS = ("mpirun", "mpiexec", "orterun", "prterun")  # also with an ending: mpiexec.hydra


def _mpirun() -> int | None:
    pid = os.getpid()
    while pid := procfs.parent(pid):
        if procfs.read(pid, "comm").startswith(_MPIRUNS):
            return pid
    return None


def _of_wrapper(scheduler: Scheduler) -> list[Destination]:
    with contextlib.suppress(KeyError, ValueError, TypeError):
        return [Destination(*each) for each in json.loads(scheduler.env[variables.OUTPUT])]
    return []


def _of_scheduler(scheduler: Scheduler) -> list[Destination]:
    return [each for path in scheduler.log_files() for each in streams.of_file(path)]


def _passed_on(
    found: list[Destination], onward: list[Destination], *kinds: str
) -> list[Destination]:
    """Put `onward` in the place of the streams of these kinds."""
    kept = [each for each in found if each.to not in kinds]
    return list(dict.fromkeys(kept + onward)) if onward and kept != found else found


def find(scheduler: Scheduler, job: JobInfo | None) -> list[events.Output]:
    """Return where this launcher's output goes. Called on the lead. It may ask the scheduler."""
    starter = _mpirun() or scheduler.starter_pid()
    opened = streams.opened_by(starter) if starter else []  # `srun --output FILE`
    onward = opened + streams.of_process(starter) if starter else _of_wrapper(scheduler)
    # Open MPI gives each task a terminal.
    found = _passed_on(streams.of_process(os.getpid()), onward, TERMINAL, UNKNOWN)
    # A thousand tasks that are each a run of their own should not each ask the scheduler.
    if job and job.batch and scheduler.task_number() in ("", "0"):
        if any(each.to == UNKNOWN for each in found):
            found = _passed_on(found, _of_scheduler(scheduler), UNKNOWN)
        # Slurm's files have O_APPEND, also where it has truncated them.
        if job.requeues and not scheduler.appends_to_logs():
            emptied = {each.path for each in opened + _of_scheduler(scheduler)}
            found = [f._replace(appends=False) if f.path in emptied else f for f in found]
    return [events.Output(*each) for each in found]
