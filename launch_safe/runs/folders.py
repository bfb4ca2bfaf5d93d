"""Where runs are recorded: one small folder each, in the user's state folder."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from launch_safe import textfile, variables
from launch_safe.messages import LaunchError, listed
from launch_safe.paths import absolute
from launch_safe.runs import events

# Made by the launch that takes the run up, and followed by the job's count of requeues. It holds
# the names by which the scheduler knows that job.
LAUNCH = "launch-"


def roots(chosen: str | None) -> list[Path]:
    """The one that the user chose, or those to try in turn."""
    if chosen := chosen or os.environ.get(variables.STATE_DIR):
        return [Path(absolute(os.path.expanduser(chosen)))]
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    in_home = [Path(state, "launch-safe")] if os.path.isabs(state) else []
    return [*in_home, Path(absolute(".launch-safe"))]


def changed(folder: Path) -> float:
    with contextlib.suppress(OSError):
        return (folder / events.FILE).stat().st_mtime
    return 0


def newest_first(places: list[Path], pattern: str = "*") -> list[Path]:
    found = {folder: changed(folder) for root in places for folder in root.glob(pattern)}
    return sorted(filter(found.get, found), key=found.__getitem__, reverse=True)


def _names(folder: Path) -> Iterator[str]:
    yield folder.name
    for launch in folder.glob(LAUNCH + "*"):
        with contextlib.suppress(OSError, ValueError):
            yield from textfile.head(launch).decode().split()


def find(name: str | None, chosen: str | None) -> list[Path]:
    """The runs of a job, the latest first. `name` may also be a run's id, or None for the last."""
    places = roots(chosen)
    runs = newest_first(places)
    runs = [run for run in runs if name in _names(run)] if name else runs[:1]
    if not runs:
        raise LaunchError(
            f"there is no record of {f'job {name}' if name else 'any run'} in {listed(places)}. "
            "A job has one once launch-safe has started its ranks. If it was given --state-dir, "
            "name the same folder here.",
            1,
        )
    return runs
