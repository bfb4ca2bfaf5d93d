"""Tells a rank from the processes that it starts, which inherit its variables."""

from __future__ import annotations

import os
import sys

from launch_safe.distributed.job import Job, current_job

_forked_from_rank = False


def _has_group() -> bool:
    dist = sys.modules.get("torch.distributed")
    return bool(dist and dist.is_available() and dist.is_initialized())


def _after_fork() -> None:
    global _forked_from_rank
    _forked_from_rank = _has_group()


os.register_at_fork(after_in_child=_after_fork)


def is_worker() -> bool:
    """A fork of a rank, such as a data loader's worker. It holds a dead copy of the group."""
    return _forked_from_rank


def joined_job() -> Job | None:
    """The job, if this process is one of its ranks and has joined the job's process group."""
    if is_worker() or not _has_group() or not (job := current_job()):
        return None
    dist = sys.modules["torch.distributed"]
    return job if (dist.get_rank(), dist.get_world_size()) == (job.rank, job.world_size) else None
