"""Whether the lead's host lets it hold, and take in, all the connections of the job."""

from __future__ import annotations

import contextlib
import math
import resource
from pathlib import Path

from launch_safe.messages import LaunchError, counted
from launch_safe.topology.records import Plan

_PER_RANK = 3  # its process group's, its guards', and one from the thread in `attendance`
_PER_LAUNCHER = 2  # to the store, and its lifeline
_PER_NODE = 2  # the storage probe's, and one while it copies files
_OWN = 64
_BACKLOG_LIMIT = Path("/proc/sys/net/core/somaxconn")
_FIX = "Raise the hard limit there (`ulimit -Hn`). Under Slurm, jobs inherit slurmd's LimitNOFILE."


def files_needed(tasks: int, nodes: int = 0, ranks: int = 0) -> int:
    return _OWN + _PER_LAUNCHER * tasks + _PER_NODE * nodes + _PER_RANK * ranks


def raise_file_limit() -> float:
    """As far as it goes. Returns the limit that holds."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return math.inf if soft == resource.RLIM_INFINITY else soft


def check_launchers(host: str, tasks: int, limit: float) -> None:
    """Refuse a job whose launchers cannot even meet."""
    if limit < _PER_LAUNCHER * tasks:
        raise LaunchError(
            f"{host} allows the lead launcher {limit} open files. {counted(tasks, 'launcher')} "
            f"need {files_needed(tasks, tasks)}, and each rank {_PER_RANK} more. {_FIX}"
        )


def warnings(host: str, plan: Plan, limit: float) -> list[str]:
    """No refusal, since a script may open fewer connections than it could."""
    found, tasks = [], len(plan.shares)
    if limit < (needed := files_needed(tasks, plan.nodes, plan.world_size)):
        found.append(
            f"{host} allows the lead launcher {limit} open files, and a job of "
            f"{counted(plan.world_size, 'rank')} can need {needed}. {_FIX}"
        )
    with contextlib.suppress(OSError, ValueError):
        if (backlog := int(_BACKLOG_LIMIT.read_text())) < tasks:
            found.append(
                f"{host} queues {backlog} new connections, and {tasks} launchers connect at once, "
                f"so the start may be slow or time out. Raise net.core.somaxconn there to "
                f"{plan.world_size}."
            )
    return found
