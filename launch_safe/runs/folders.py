"""Finds the records of runs: one small folder each, in the user's state folder.

Beside them, an index folder has an empty file for each launch. Its name holds the time, the run and
the job's ids, so a look-up lists two folders and opens only the runs that it has found.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote, unquote

from launch_safe.protocol import variables
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.runs import event_file
from launch_safe.util import fs
from launch_safe.util.messages import listed
from launch_safe.util.paths import absolute

# Made by the launch that claims the run, and followed by the job's count of requeues. It holds
# the names by which the scheduler knows that job.
LAUNCH = "launch-"
_INDEX = "_index"
_MOST_RECENT = 32  # The last run is the one that changed last, among this many latest launches.


def roots(chosen: str | None) -> list[Path]:
    """Return the state folder that the user chose, or those to try in turn."""
    if chosen := chosen or os.environ.get(variables.STATE_DIR):
        return [Path(absolute(os.path.expanduser(chosen)))]
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    in_home = [Path(state, "launch-safe")] if os.path.isabs(state) else []
    return [*in_home, Path(absolute(".launch-safe"))]


def changed(folder: Path) -> float:
    with contextlib.suppress(OSError):
        return (folder / event_file.FILE).stat().st_mtime
    return 0


def newest_first(runs: Iterable[Path]) -> list[Path]:
    found = {folder: changed(folder) for folder in runs}
    return sorted(filter(found.get, found), key=found.__getitem__, reverse=True)


def index(folder: Path, aliases: Iterable[str], when: float | None = None) -> None:
    """Add a launch to the index. If that fails, a look-up reads the run's folder instead."""
    words = (f"{when or time.time():.3f}", folder.name, *dict.fromkeys(filter(None, aliases)))
    with contextlib.suppress(OSError, UnicodeError):
        (folder.parent / _INDEX).mkdir(exist_ok=True)
        (folder.parent / _INDEX / ",".join(quote(word, safe="") for word in words)).touch()


def listing(folder: str | Path) -> list[str]:
    with contextlib.suppress(OSError):
        return os.listdir(folder)
    return []


def _aliases(folder: Path) -> Iterator[list[str]]:
    for launch in folder.glob(LAUNCH + "*"):
        with contextlib.suppress(OSError, ValueError):
            yield fs.read_head(launch).decode().split()


def _launches(root: Path) -> Iterator[tuple[float, str, list[str]]]:
    """Yield each launch's time, run and job ids. Runs that the index lacks are added to it."""
    present, indexed = set(listing(root)) - {_INDEX}, set()
    for entry in listing(root / _INDEX):
        with contextlib.suppress(ValueError):
            when, run, *aliases = map(unquote, entry.split(","))
            if run in present:
                yield float(when), run, aliases
                indexed.add(run)
    for run in present - indexed:
        if last := changed(root / run):
            for aliases in list(_aliases(root / run)) or [[]]:
                index(root / run, aliases, last)
                yield last, run, aliases


def find(name: str | None, chosen: str | None) -> list[Path]:
    """Return a job's runs, the latest first. `name` may be a run's id, or None for the last."""
    places = roots(chosen)
    launches = [
        (when, root, run)
        for root in places
        for when, run, aliases in _launches(root)
        if not name or name == run or name in aliases
    ]
    latest = list(dict.fromkeys((root, run) for _, root, run in sorted(launches, reverse=True)))
    runs = newest_first(root / run for root, run in (latest if name else latest[:_MOST_RECENT]))
    runs = runs if name else runs[:1]
    if not runs:
        raise LaunchError(
            f"there is no record of {f'job {name}' if name else 'any run'} in {listed(places)}. "
            "A job has one once launch-safe has started its ranks. If it was given --state-dir, "
            "name the same folder here.",
            1,
        )
    return runs
