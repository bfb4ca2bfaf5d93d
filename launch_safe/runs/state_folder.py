"""Finds, reads and writes the records of runs: one small folder each, in the user's state folder.

Its event file has one JSON object per line, in the format that docs/reference.md gives. Beside the
runs, an index folder has an empty file for each launch. Its name holds the time, the run and the
job's ids, so a look-up lists two folders and opens only the runs that it has found.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from urllib.parse import quote, unquote

from launch_safe.protocol import codec, events, variables
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.util import fs
from launch_safe.util.messages import listed, say_once
from launch_safe.util.paths import absolute
from launch_safe.util.threads import start_thread

# Made by the launch that claims the run, and followed by the job's count of requeues. It holds
# the names by which the scheduler knows that job.
LAUNCH = "launch-"
_INDEX = "_index"
_MOST_RECENT = 32  # The last run is the one that changed last, among this many latest launches.
VERSION = 1
FILE = "events.jsonl"
_LONGEST_LINE = 1 << 20
_LATEST_TIME = 1e11
_FLUSH_TIMEOUT = 5.0
# What a key that a line lacks is read as, by its type. The one boolean is `goes_on`.
_ABSENT: dict[object, object] = {"int": 0, "float": 0, "str": "", "list[str]": [], "bool": True}


def roots(chosen: str | None) -> list[Path]:
    """Return the state folder that the user chose, or those to try in turn."""
    if chosen := chosen or os.environ.get(variables.STATE_DIR):
        return [Path(absolute(os.path.expanduser(chosen)))]
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    in_home = [Path(state, "launch-safe")] if os.path.isabs(state) else []
    return [*in_home, Path(absolute(".launch-safe"))]


def changed(folder: Path) -> float:
    with contextlib.suppress(OSError):
        return (folder / FILE).stat().st_mtime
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


def launched(name: str | None, chosen: str | None) -> list[Path]:
    """Return a job's runs, or with None all, the one that was launched last first."""
    launches = [
        (when, root, run)
        for root in roots(chosen)
        for when, run, aliases in _launches(root)
        if not name or name == run or name in aliases
    ]
    return list(dict.fromkeys(root / run for _, root, run in sorted(launches, reverse=True)))


def find(name: str | None, chosen: str | None) -> list[Path]:
    """Return a job's runs, the latest first. `name` may be a run's id, or None for the last."""
    latest, places = launched(name, chosen), roots(chosen)
    runs = newest_first(latest if name else latest[:_MOST_RECENT])
    runs = runs if name else runs[:1]
    if not runs:
        raise LaunchError(
            f"there is no record of {f'job {name}' if name else 'any run'} in {listed(places)}. "
            "A job has one once launch-safe has started its ranks. If it was given --state-dir, "
            "name the same folder here.",
            1,
        )
    return runs


@dataclass(frozen=True)
class Entry:
    """One line of the file."""

    time: float
    attempt: int
    event: events.Event
    version: int = VERSION

    def to_json(self) -> dict[str, object]:
        head = {"version": self.version, "time": self.time, "event": self.event.name}
        return {**head, "attempt": self.attempt, **self.event.to_json()}


@dataclass(frozen=True)
class _Head:
    version: int
    time: float
    event: str
    attempt: int


def load(path: Path) -> list[Entry]:
    """Decode the file, from any release. A line that is cut or has a wrong type is skipped."""
    entries = []
    with path.open("rb") as file:
        while line := file.readline(_LONGEST_LINE):
            with contextlib.suppress(ValueError, RecursionError):
                data = json.loads(line, parse_constant=int)  # That refuses NaN and Infinity.
                head = codec.decode(_Head, data)
                kind = events.KINDS.get(head.event, events.Event)
                values = {field.name: _ABSENT.get(field.type) for field in fields(kind)}
                values.update((key, value) for key, value in data.items() if value is not None)
                event = codec.decode(kind, values)
                if 0 <= head.time < _LATEST_TIME:
                    entries.append(Entry(head.time, head.attempt, event, head.version))
    return entries


class Writer:
    """Appends on a thread of its own, so that a full or frozen file system holds nothing up."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._waiting: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        start_thread("record.writer", self._run)

    def write(self, entry: Entry) -> None:
        self._waiting.put(lambda: self._append(entry))

    def flush(self) -> None:
        done = threading.Event()
        self._waiting.put(done.set)
        done.wait(_FLUSH_TIMEOUT)

    def _run(self) -> None:
        while True:
            work = self._waiting.get()
            try:
                work()
            except OSError as error:
                text = f"warning: cannot write {self._path}: {error.strerror}. The job continues."
                say_once(text, topic=str(self._path))

    def _append(self, entry: Entry) -> None:
        line = json.dumps(entry.to_json()).encode() + b"\n"
        with self._path.open("a+b") as file:
            if file.tell():
                file.seek(-1, 2)
                line = line if file.read(1) == b"\n" else b"\n" + line
            file.write(line)
