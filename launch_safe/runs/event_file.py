"""Reads and writes the event file: one JSON object per line. docs/reference.md gives the format."""

from __future__ import annotations

import contextlib
import json
import queue
import threading
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path

from launch_safe.protocol import codec, events
from launch_safe.protocol.events import Event
from launch_safe.util.messages import say_once
from launch_safe.util.threads import start_thread

VERSION = 1
FILE = "events.jsonl"
_LONGEST_LINE = 1 << 20
_LATEST_TIME = 1e11
_FLUSH_TIMEOUT = 5.0
# What a key that a line lacks is read as, by its type. The one boolean is `goes_on`.
_ABSENT: dict[object, object] = {"int": 0, "float": 0, "str": "", "list[str]": [], "bool": True}


@dataclass(frozen=True)
class Entry:
    """One line of the file."""

    time: float
    attempt: int
    event: Event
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


def read(path: Path) -> Iterator[dict[str, object]]:
    """Yield the lines that have the common keys. A line that a crash has cut is skipped."""
    with path.open("rb") as file:
        while line := file.readline(_LONGEST_LINE):
            with contextlib.suppress(ValueError, RecursionError):
                data = json.loads(line, parse_constant=int)  # That refuses NaN and Infinity.
                if 0 <= codec.decode(_Head, data).time < _LATEST_TIME:
                    yield data


def load(path: Path) -> list[Entry]:
    """Decode the file, from any release. A line with a value of the wrong type is skipped."""
    entries = []
    for data in read(path):
        head = codec.decode(_Head, data)
        kind = events.KINDS.get(head.event, Event)
        values = {field.name: _ABSENT.get(field.type) for field in fields(kind)}
        values.update((key, value) for key, value in data.items() if value is not None)
        with contextlib.suppress(codec.DecodeError):
            entries.append(Entry(head.time, head.attempt, codec.decode(kind, values), head.version))
    return entries


class Writer:
    """Appends on a thread of its own, so that a full or frozen file system holds nothing up."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._waiting: queue.SimpleQueue[Entry | threading.Event] = queue.SimpleQueue()
        start_thread("record.writer", self._run)

    def write(self, entry: Entry) -> None:
        self._waiting.put(entry)

    def flush(self) -> None:
        done = threading.Event()
        self._waiting.put(done)
        done.wait(_FLUSH_TIMEOUT)

    def _run(self) -> None:
        while True:
            item = self._waiting.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            try:
                self._append(json.dumps(item.to_json()).encode() + b"\n")
            except OSError as error:
                text = f"warning: cannot write {self._path}: {error.strerror}. The job goes on."
                say_once(text, topic=str(self._path))

    def _append(self, line: bytes) -> None:
        with self._path.open("a+b") as file:
            if file.tell():
                file.seek(-1, 2)
                line = line if file.read(1) == b"\n" else b"\n" + line
            file.write(line)
