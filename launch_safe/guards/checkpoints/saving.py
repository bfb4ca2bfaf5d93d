"""What the checkpoint guards of Trainer, Accelerate and DeepSpeed share."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from launch_safe import variables
from launch_safe.checkpoint.commit import Label, Save
from launch_safe.checkpoint.resume import Needs
from launch_safe.coordination import board, reports
from launch_safe.coordination.team import JobTeam, Team
from launch_safe.guards import rank
from launch_safe.guards.ordering import blocks
from launch_safe.paths import absolute

_thread = threading.local()
_calls: dict[int, int] = {}  # by the id of each Trainer that is in `train()`
_longest = 0.0
# By the number of each running `train()` call: makes the `training` object of its next manifest.
describers: dict[int, Callable[[], dict[str, Any]]] = {}
# The paths of checkpoints that rotation must spare, since another launch may resume them.
spared: set[str] = set()


def alone() -> Team:
    return Team(rank.say_once)


def team_for(world_size: int, title: str) -> Team | None:
    """For a call that all of `world_size` ranks make. None if they are not the launcher's."""
    if world_size == 1:
        return alone()
    job = rank.member()
    if not job:
        rank.say_once(
            "warning: checkpoints are not guarded, since launch-safe did not start the ranks",
            topic="own ranks",
        )
        return None
    blocks.carry_on()
    return JobTeam(job, title)


def run_id() -> str:
    return os.environ.get(variables.RUN, f"process-{os.getpid()}")


def _checksums() -> bool:
    return os.environ.get(variables.CHECKSUMS) == "true"


def label(kind: str, step: int | None, ranks: int, call: int = 0) -> Label:
    training = describers.get(call, dict)()
    return Label(kind, step, ranks, run_id(), call, _checksums(), training=training)


def needs(kind: str, ranks: int, accelerator: Any, with_optimizer: bool = True) -> Needs:
    plugin = getattr(accelerator.state, "deepspeed_plugin", None)
    config = plugin.deepspeed_config if plugin else {}
    zero = config.get("zero_optimization", {})
    resizes = config.get("checkpoint", {}).get("load_universal") or zero.get("elastic_checkpoint")
    split_model = config.get("tensor_parallel", {}).get("autotp_size", 0) > 1
    fixed = bool(zero.get("stage") and with_optimizer and not resizes and not split_model)
    return Needs(kind, ranks, run_id(), fixed, bool(plugin), _checksums())


def spared_in(folder: Path) -> list[str]:
    return [path.name for path in map(Path, spared) if str(path.parent) == absolute(folder)]


def current() -> Save | None:
    """The save whose staging this thread is writing into."""
    return getattr(_thread, "save", None)


@contextlib.contextmanager
def numbered(trainer: Any) -> Iterator[int]:
    """Which `train()` call of this attempt it is, the same for each guard that asks."""
    if id(trainer) in _calls:
        yield _calls[id(trainer)]
        return
    own = board.own()  # It keeps the count when one rank is several scripts in a row.
    own.call, own.step = own.call + 1, 0
    _calls[id(trainer)] = own.call
    try:
        yield own.call
    finally:
        del _calls[id(trainer)]


def renumber(trainer: Any, number: int) -> None:
    _calls[id(trainer)] = board.own().call = number


@contextlib.contextmanager
def staged(save: Save) -> Iterator[Path]:
    global _longest
    began = time.monotonic()
    with board.phase(board.SAVING), save.staged() as folder:
        _thread.save = save
        try:
            yield folder
        finally:
            _thread.save = None
    seconds, about = time.monotonic() - began, save.label
    _longest = max(_longest, seconds)
    path = absolute(save.target)
    reports.event("commit", path=path, step=about.step, call=about.call, seconds=round(seconds, 3))


def longest() -> float:
    """The seconds that this process's longest save took."""
    return _longest


def as_given(path: Path, given: str | os.PathLike[str]) -> str:
    """`path`, which lies in `given` unless the ranks disagreed, as upstream would spell it."""
    same = absolute(path.parent) == absolute(given)
    return os.path.join(given, path.name) if same else str(path)
