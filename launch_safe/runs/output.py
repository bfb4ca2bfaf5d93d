"""Finds the files that a launch's output ends up in, so that `launch-safe logs` can read them.

launch-safe keeps no copy of the output. It follows its streams through /proc: along pipes, such as
one to `tee`, and on from the srun or mpirun that carries them. A wrapper tells what it has found,
since it may run on another host or outside a container.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from dataclasses import replace

from launch_safe.cluster.base import JobInfo, Scheduler
from launch_safe.protocol import codec, variables
from launch_safe.protocol.events import Output
from launch_safe.util import procfs

_MPIRUNS = ("mpirun", "mpiexec", "orterun", "prterun")  # also with an ending: mpiexec.hydra
_LONGEST_PIPELINE = 8


def _file(path: str, found: os.stat_result, appends: bool) -> Output:
    return Output(Output.FILE, os.uname().nodename, path, found.st_ino, appends)


def _other(kind: str) -> Output:
    return Output(kind, os.uname().nodename)


def _flags(pid: int, fd: int) -> int:
    return int(procfs.field(pid, f"fdinfo/{fd}", "flags") or "0", 8)


def _follow(pid: int, fd: int, depth: int = 0) -> list[Output]:
    """Return where one stream of a process leads."""
    link = procfs.link(pid, fd)
    with contextlib.suppress(OSError):
        found = os.stat(f"/proc/{pid}/fd/{fd}")
        if stat.S_ISREG(found.st_mode) and found.st_nlink:
            return [_file(link, found, bool(_flags(pid, fd) & os.O_APPEND))]
    if link.startswith(("/dev/pts/", "/dev/tty")):
        return [_other(Output.TERMINAL)]
    if link == os.devnull:
        return [_other(Output.NOWHERE)]
    if link.startswith("pipe:") and depth < _LONGEST_PIPELINE:
        for reader in procfs.pids():
            if procfs.link(reader, 0) == link:
                copies = list(_opened(reader)) if procfs.read(reader, "comm") == "tee\n" else []
                rest = _follow(reader, 1, depth + 1)
                return copies[:1] or rest  # Any more would hold the same lines.
    return [_other(Output.UNKNOWN)]


def _opened(pid: int) -> Iterator[Output]:
    """Yield the files that a process has itself opened for writing."""
    inherited = set(procfs.links(procfs.parent(pid)).values())
    for fd, link in procfs.links(pid).items():
        if fd > 2 and link.startswith("/") and link not in inherited:
            found = _follow(pid, fd) if _flags(pid, fd) & os.O_WRONLY else []
            yield from (each for each in found if each.path)


def _streams(pid: int) -> list[Output]:
    return list(dict.fromkeys(_follow(pid, 1) + _follow(pid, 2)))


def _mpirun() -> int | None:
    pid = os.getpid()
    while pid := procfs.parent(pid):
        if procfs.read(pid, "comm").startswith(_MPIRUNS):
            return pid
    return None


def for_launchers() -> dict[str, str]:
    """Return the variable with which a wrapper tells where its own streams lead."""
    return {variables.OUTPUT: codec.dumps(_streams(os.getpid()))}


def _of_wrapper(scheduler: Scheduler) -> list[Output]:
    with contextlib.suppress(KeyError, ValueError):
        return codec.loads(list[Output], scheduler.env[variables.OUTPUT])
    return []


def _of_scheduler(scheduler: Scheduler) -> Iterator[Output]:
    for path in scheduler.log_files():
        with contextlib.suppress(OSError):
            if stat.S_ISREG((found := os.stat(path)).st_mode):
                yield _file(os.path.realpath(path), found, True)


def _passed_on(found: list[Output], onward: list[Output], *kinds: str) -> list[Output]:
    """Put `onward` in the place of the streams of these kinds."""
    kept = [each for each in found if each.to not in kinds]
    return list(dict.fromkeys(kept + onward)) if onward and kept != found else found


def find(scheduler: Scheduler, job: JobInfo | None) -> list[Output]:
    """Return where this launcher's output goes. Called on the lead. It may ask the scheduler."""
    found, of_starter = _streams(os.getpid()), []
    if starter := _mpirun() or scheduler.starter_pid():
        of_starter = list(_opened(starter))  # `srun --output FILE`
        onward = of_starter + _streams(starter)
        found = _passed_on(found, onward, Output.TERMINAL, Output.UNKNOWN)
    else:  # Open MPI gives each task a terminal.
        found = _passed_on(found, _of_wrapper(scheduler), Output.TERMINAL, Output.UNKNOWN)
    # A thousand tasks that are each a run of their own should not each ask the scheduler.
    if not (job and job.batch) or scheduler.task_number() not in ("", "0"):
        return found
    if any(each.to == Output.UNKNOWN for each in found):
        found = _passed_on(found, list(_of_scheduler(scheduler)), Output.UNKNOWN)
    # Slurm opens its files with O_APPEND, also where it has truncated them.
    if job.requeues and not scheduler.appends_to_logs():
        emptied = {each.path for each in (*of_starter, *_of_scheduler(scheduler))}
        found = [replace(each, appends=False) if each.path in emptied else each for each in found]
    return found
