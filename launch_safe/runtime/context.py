"""Tells a rank from the processes that it starts, and gives it the group of the job's ranks."""

from __future__ import annotations

import os
import sys
from typing import Any

from launch_safe.distributed.group import Group, StoreGroup
from launch_safe.distributed.job import Job, current_job, say_once
from launch_safe.protocol import variables

_forked_from_rank = False


def process_group() -> Any:
    """Return `torch.distributed` if this process has a process group, or else None."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def _after_fork() -> None:
    global _forked_from_rank
    _forked_from_rank = bool(process_group())


os.register_at_fork(after_in_child=_after_fork)


def is_worker() -> bool:
    """Return whether this is a fork of a rank, such as a data loader's worker."""
    return _forked_from_rank


def joined_job() -> Job | None:
    """Return the job, if this process is one of its ranks and has joined its process group."""
    if is_worker() or not (dist := process_group()) or not (job := current_job()):
        return None
    return job if (dist.get_rank(), dist.get_world_size()) == (job.rank, job.world_size) else None


def all_ranks(title: str) -> StoreGroup | None:
    """Return the group for a call that every rank makes, if there is a `joined_job`."""
    if not (job := joined_job()):
        return None
    from launch_safe.runtime import collectives  # It imports torch, which is loaded by now.

    collectives.note_caught()
    return StoreGroup(job, title)


def group_for(world_size: int, title: str) -> Group | None:
    """Return the group for a save or a load; None, with a warning, if the ranks are not ours."""
    if not (group := Group() if world_size == 1 else all_ranks(title)):
        text = "warning: checkpoints are not guarded, since launch-safe did not start the ranks"
        say_once(text, topic="own ranks")
    return group


def run_id() -> str:
    return os.environ.get(variables.RUN, f"process-{os.getpid()}")


def checksums() -> bool:
    return os.environ.get(variables.CHECKSUMS) == "true"
