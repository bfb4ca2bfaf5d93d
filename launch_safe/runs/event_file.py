"""The event file: one JSON object per line. docs/reference.md gives the format."""

from __future__ import annotations

import json
import queue
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launch_safe.util.messages import warn
from launch_safe.util.threads import start_thread

VERSION = 1
FILE = "events.jsonl"
_LONGEST_LINE = 1 << 20
_FLUSH_PATIENCE = 5.0

Event = dict[str, Any]
_NUMBER, _COUNT = (int, float), (int, type(None))
_COMMON: dict[str, Any] = {"version": int, "time": _NUMBER, "event": str, "attempt": int}
_KINDS: dict[str, Any] = {
    **dict.fromkeys(("step", "steps", "call", "code", "requeues", "rank", "ranks"), _COUNT),
    **dict.fromkeys(("folder", "path", "reason", "cause", "run", "training"), str),
    "seconds": _NUMBER,
    "hosts": list,
    "guards": list,
}


def _is_sound(event: object) -> bool:
    return (
        isinstance(event, dict)
        and all(isinstance(event.get(key), kind) for key, kind in _COMMON.items())
        and all(isinstance(event[key], kind) for key, kind in _KINDS.items() if key in event)
        and 0 <= event["time"] < 1e11
    )


def read(path: Path) -> Iterator[Event]:
    """A line that a crash has torn is passed over."""
    with path.open("rb") as file:
        while line := file.readline(_LONGEST_LINE):
            try:
                event = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if _is_sound(event):
                yield event


class Writer:
    """Appends on a thread of its own, so that a full or frozen disk holds nothing up."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._waiting: queue.SimpleQueue[Event | threading.Event] = queue.SimpleQueue()
        start_thread("record.writer", self._run)

    def write(self, event: Event) -> None:
        self._waiting.put(event)

    def flush(self) -> None:
        done = threading.Event()
        self._waiting.put(done)
        done.wait(_FLUSH_PATIENCE)

    def _run(self) -> None:
        warned = False
        while True:
            item = self._waiting.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            try:
                self._append(json.dumps(item).encode() + b"\n")
            except OSError as error:
                if not warned:
                    warn(f"cannot write {self._path}: {error.strerror}. The job goes on.")
                warned = True

    def _append(self, line: bytes) -> None:
        with self._path.open("a+b") as file:
            if file.tell():
                file.seek(-1, 2)
                line = line if file.read(1) == b"\n" else b"\n" + line
            file.write(line)


def new(name: str, attempt: int, **fields: object) -> Event:
    event = {"version": VERSION, "time": time.time(), "event": name, "attempt": attempt, **fields}
    return {**event, "time": round(event["time"], 3)}  # type: ignore[call-overload]
