"""Keeps an attempt that was only cut off from committing over, or deleting, its successor's work.

After a lost launcher or node, nobody knows that the earlier attempt's ranks have ended. So later
attempts leave a fence in each folder that they write to: a file that names the attempt. It stays,
since the cut-off node may come back after the training is over.

A writer checks the fence just before it commits, and a successor clears the stagings of earlier
attempts after it has written the fence. So either the check fails, or the staging is gone.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from launch_safe.checkpoint import files
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.protocol import codec, config, variables
from launch_safe.util import fs
from launch_safe.util.atomic import AtomicWrite

FILE = files.OURS + "fence"
_CLOCK_SKEW = 60.0


@dataclass(frozen=True)
class Fence:
    run: str
    requeues: int
    launch: str
    attempt: int
    time: float  # when it was written

    def stops(self, other: Fence) -> bool:
        """Return whether it keeps out an attempt whose launcher began at `other.time`."""
        if self.launch == other.launch:
            return self.run == other.run and self.attempt > other.attempt
        # A cluster that is set up anew gives its jobs, and so their runs, the same ids again.
        is_later = self.requeues > other.requeues and self.time > other.time - _CLOCK_SKEW
        return self.run == other.run and is_later


def _own() -> Fence | None:
    told, env = config.current(), os.environ
    if variables.RUN not in env:
        return None
    attempt = int(env.get(variables.ATTEMPT, 0))
    return Fence(env[variables.RUN], told.launch.requeues, told.launch.id, attempt, told.started)


def _read(folder: Path) -> Fence | None:
    fs.refresh(folder)
    try:
        return codec.loads(Fence, fs.retried(lambda: fs.read_head(folder / FILE), folder))
    except (FileNotFoundError, NotADirectoryError, PermissionError, ValueError, RecursionError):
        return None


def is_superseded(folder: Path) -> bool:
    """Return whether a later attempt of this run writes to the folder, or has done so."""
    return bool((own := _own()) and (found := _read(folder)) and found.stops(own))


def check(folder: Path, discard: Callable[[], None] = lambda: None) -> None:
    """Raise if it is superseded. `discard` removes a staging, which a recovery might commit."""
    if is_superseded(folder):
        discard()
        raise CheckpointError(
            f"a later attempt of this run has taken over {folder}, so this one changes nothing "
            "there. This node was probably cut off from its job."
        )


def put_up(folder: Path) -> None:
    """Check the fence, and keep earlier attempts out if one of them may still run."""
    check(folder)
    if not (own := _own()) or not config.current().launch.follows_loss:
        return
    if not (found := _read(folder)) or replace(found, time=own.time) != own:
        with AtomicWrite(folder / FILE, fs.move_file) as temporary:
            fs.write(Path(temporary), codec.dumps(replace(own, time=time.time())))
        fs.fsync(folder)


def remove_if_alone(folder: Path) -> None:
    """Remove a fence that guards nothing: scripts may refuse a folder that is not empty."""
    with contextlib.suppress(OSError):
        if fs.listing(folder) == [FILE]:
            (folder / FILE).unlink()
