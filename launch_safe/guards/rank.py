"""Tells a rank from the processes that it starts, which inherit its variables."""

from __future__ import annotations

import os
import sys

from launch_safe.coordination import job as jobs
from launch_safe.coordination.job import Job
from launch_safe.messages import say

_forked_from_rank = False
_said: set[str] = set()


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


def member() -> Job | None:
    """The job, if this process is one of its ranks and has joined the job's process group."""
    if is_worker() or not _has_group() or not (job := jobs.current()):
        return None
    dist = sys.modules["torch.distributed"]
    return job if (dist.get_rank(), dist.get_world_size()) == (job.rank, job.world_size) else None


def say_once(text: str, topic: str | None = None) -> None:
    if (topic or text) not in _said:
        _said.add(topic or text)
        if job := jobs.current():
            job.say_once(text, topic)
        else:
            say(text)
