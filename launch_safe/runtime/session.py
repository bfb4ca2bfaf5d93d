"""What the checkpoint guards of Trainer, Accelerate and DeepSpeed share."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from launch_safe.checkpoint.save import Save, SaveMetadata
from launch_safe.distributed.group import Group, StoreGroup
from launch_safe.distributed.job import say_once
from launch_safe.protocol import events, reports, shm, variables
from launch_safe.protocol.shm import Phase
from launch_safe.runtime import collectives, context
from launch_safe.util.paths import absolute

_thread = threading.local()
_calls: dict[int, int] = {}  # by the id of each Trainer that is in `train()`
_longest = 0.0
# By the number of each running `train()` call: makes the `training` object of its next manifest.
describers: dict[int, Callable[[], dict[str, Any]]] = {}
# The paths of checkpoints that rotation must spare, since another launch may resume them.
spared: set[str] = set()


def alone() -> Group:
    return Group()


def group_for(world_size: int, title: str) -> Group | None:
    """For a call that all of `world_size` ranks make. None if they are not the launcher's."""
    if world_size == 1:
        return alone()
    job = context.joined_job()
    if not job:
        say_once(
            "warning: checkpoints are not guarded, since launch-safe did not start the ranks",
            topic="own ranks",
        )
        return None
    collectives.carry_on()
    return StoreGroup(job, title)


def run_id() -> str:
    return os.environ.get(variables.RUN, f"process-{os.getpid()}")


def checksums() -> bool:
    return os.environ.get(variables.CHECKSUMS) == "true"


def metadata(kind: str, step: int | None, ranks: int, call: int = 0) -> SaveMetadata:
    training = describers.get(call, dict)()
    return SaveMetadata(kind, step, ranks, run_id(), call, checksums(), training=training)


def spared_in(folder: Path) -> list[str]:
    return [path.name for path in map(Path, spared) if str(path.parent) == absolute(folder)]


def current_save() -> Save | None:
    """The save whose staging this thread is writing into."""
    return getattr(_thread, "save", None)


@contextlib.contextmanager
def numbered(trainer: Any) -> Iterator[int]:
    """Which `train()` call of this attempt it is, the same for each guard that asks."""
    if id(trainer) in _calls:
        yield _calls[id(trainer)]
        return
    own = shm.own()  # It keeps the count when one rank is several scripts in a row.
    own.call, own.step = own.call + 1, 0
    _calls[id(trainer)] = own.call
    try:
        yield own.call
    finally:
        del _calls[id(trainer)]


def renumber(trainer: Any, number: int) -> None:
    _calls[id(trainer)] = shm.own().call = number


@contextlib.contextmanager
def staged(save: Save) -> Iterator[Path]:
    global _longest
    began = time.monotonic()
    with shm.phase(Phase.SAVING), save.staged() as folder:
        _thread.save = save
        try:
            yield folder
        finally:
            _thread.save = None
    seconds, about = time.monotonic() - began, save.label
    _longest = max(_longest, seconds)
    path = absolute(save.target)
    reports.event(events.Commit(path, about.step, about.call, round(seconds, 3)))


def longest() -> float:
    """The seconds that this process's longest save took."""
    return _longest


def as_given(path: Path, given: str | os.PathLike[str]) -> str:
    """`path`, which lies in `given` unless the ranks disagreed, as upstream would spell it."""
    same = absolute(path.parent) == absolute(given)
    return os.path.join(given, path.name) if same else str(path)
