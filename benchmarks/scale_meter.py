"""Counts what each simulated rank and launcher asks of the store and of the disk.

It patches the process for good, so it is for a fork.
"""

from __future__ import annotations

import contextlib
import io
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed

_DISK_CALLS = "stat lstat open mkdir link replace fsync unlink rmdir utime".split()
_TCPStore = torch.distributed.TCPStore


class Tally:
    """One rank's or launcher's counts, with those of the threads that it starts."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.answers: dict[str, Any] = {}

    def take(self) -> Counter[str]:
        counts, self.counts, self.answers = self.counts, Counter(), {}
        return counts


_tallies: dict[threading.Thread, Tally] = {}
_nobody = Tally()


def own() -> Tally:
    return _tallies.get(threading.current_thread(), _nobody)


@contextlib.contextmanager
def counting(tally: Tally) -> Iterator[Tally]:
    before, _tallies[threading.current_thread()] = own(), tally
    try:
        yield tally
    finally:
        _tallies[threading.current_thread()] = before


def _size(*items: Any) -> int:
    return sum(len(item) if isinstance(item, (str, bytes)) else 8 for item in items)


class Client:
    """A real `TCPStore`. A poll is a read of a key that its caller has read before."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.real = _TCPStore(*args, **kwargs)
        self.set_timeout = self.real.set_timeout

    def _write(self, call: str, *args: Any) -> Any:
        answer = getattr(self.real, call)(*args)
        own().counts.update(operations=1, bytes=_size(*args, answer))
        return answer

    def _read(self, key: str, answer: Any) -> Any:
        tally = own()
        tally.counts["polls" if key in tally.answers else "operations"] += 1
        if tally.answers.get(key) != hash(answer):
            tally.counts["bytes"] += _size(key, answer)
        tally.answers[key] = hash(answer)
        return answer

    def set(self, key: str, value: str) -> Any:
        return self._write("set", key, value)

    def delete_key(self, key: str) -> Any:
        return self._write("delete_key", key)

    def add(self, key: str, amount: int) -> Any:
        return self._write("add", key, amount) if amount else self._read(key, self.real.add(key, 0))

    def compare_set(self, key: str, expected: str, value: str) -> Any:
        if expected != value:
            return self._write("compare_set", key, expected, value)
        return self._read(key, self.real.compare_set(key, expected, value))

    def get(self, key: str) -> Any:
        return self._read(key, self.real.get(key))

    def multi_get(self, keys: list[str]) -> Any:
        values = self.real.multi_get(keys)
        own().counts.update(operations=len(keys), bytes=_size(*keys, *values))
        return values


class _Entries:
    """`os.scandir`, counting the names that are taken from it."""

    def __init__(self, real: Any) -> None:
        self._real = real
        own().counts["disk calls"] += 1

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None:
        self._real.close()

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> Any:
        entry = next(self._real)
        own().counts["names listed"] += 1
        return entry


def _counted(function: Callable[..., Any], call: int = 1, length: str = "") -> Callable[..., Any]:
    def counted(*args: Any, **kwargs: Any) -> Any:
        own().counts["disk calls"] += call
        result = function(*args, **kwargs)
        if length:
            own().counts[length] += len(result)
        return result

    return counted


def install() -> None:
    start, scandir, prefixed = threading.Thread.start, os.scandir, torch.distributed.PrefixStore

    def inherit(thread: threading.Thread) -> None:
        _tallies[thread] = own()
        start(thread)

    patches: list[tuple[Any, str, Any]] = [
        (threading.Thread, "start", inherit),
        (torch.distributed, "TCPStore", Client),
        (torch.distributed, "PrefixStore", lambda prefix, client: prefixed(prefix, client.real)),
        (io, "open", _counted(io.open)),
        (os, "listdir", _counted(os.listdir, length="names listed")),
        (os, "scandir", lambda path: _Entries(scandir(path))),
        (Path, "read_bytes", _counted(Path.read_bytes, 0, "manifest bytes")),
        *((os, name, _counted(getattr(os, name))) for name in _DISK_CALLS),
    ]
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)
