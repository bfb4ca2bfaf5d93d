"""Lets a node on a lagging disk wait until it sees the files that rank 0 has just written.

A network file system remembers for up to a minute that a file was missing. A script that looked
for its cache before the block would miss it again inside, and build it a second time.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from launch_safe.checkpoint import disk, mounts, storage
from launch_safe.checkpoint.disk import LONGEST_LAG
from launch_safe.coordination.job import Job
from launch_safe.coordination.waiting import poll
from launch_safe.paths import absolute

_MAX_PATHS = 256
_WRITING = os.O_WRONLY | os.O_RDWR
_TARGET_OF = {"os.mkdir": 0, "os.rename": 1, "os.link": 1, "os.symlink": 1}

# A file, so that forked workers add to it too.
_journal: int | None = None


def _note(path: Any) -> None:
    if _journal is not None and isinstance(path, (str, bytes, os.PathLike)):
        with contextlib.suppress(OSError):
            os.write(_journal, os.fsencode(absolute(os.fsdecode(path))) + b"\0")


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if _journal is None:
        return
    if event == "open" and args[2] & _WRITING:
        _note(args[0])
    elif event in _TARGET_OF:
        _note(args[_TARGET_OF[event]])


@functools.cache
def _listen() -> None:
    sys.addaudithook(_audit)


@contextlib.contextmanager
def record() -> Iterator[dict[str, int]]:
    """Fills the map with what was written to disks that may lag: path to size."""
    global _journal
    _listen()
    save = torch.save

    @functools.wraps(save)
    def noted_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        _note(f)  # torch opens the file in C++, out of the audit hook's sight.
        return save(obj, f, *args, **kwargs)

    written: dict[str, int] = {}
    with tempfile.TemporaryFile("a+b", buffering=0) as journal:
        _journal, torch.save = journal.fileno(), noted_save
        try:
            yield written
        finally:
            _journal = None
            if torch.save is noted_save:
                torch.save = save
        journal.seek(0)
        paths = dict.fromkeys(map(os.fsdecode, reversed(journal.read().split(b"\0")[:-1])))
    for path in paths:
        if (size := _size(path)) is not None and mounts.may_lag(path):
            written[path] = size
            if len(written) == _MAX_PATHS:
                break


def _size(path: str) -> int | None:
    try:
        return 0 if os.path.isdir(path) else os.path.getsize(path)
    except OSError:
        return None


def _visible(path: str, size: int) -> bool:
    seen = _size(path)
    return seen is not None and seen >= size


def await_visible(job: Job, written: dict[str, int]) -> None:
    hidden = {path: size for path, size in written.items() if not _visible(path, size)}
    hidden = {path: size for path, size in hidden.items() if _shared_with_rank_0(job, path)}

    def appeared() -> bool:
        for folder in {os.path.dirname(path) for path in hidden}:
            disk.refresh(Path(folder))
        return all(_visible(path, size) for path, size in hidden.items())

    if not poll(appeared, timeout=LONGEST_LAG):
        job.say_once(
            f"warning: {job.describe([job.rank])} still does not see all that rank 0 wrote in "
            f"{os.path.commonpath(list(hidden))} after {LONGEST_LAG:.0f} s. Going on.",
            topic="lag",
        )


def _shared_with_rank_0(job: Job, path: str) -> bool:
    while not os.path.isdir(path := os.path.dirname(path)):
        pass
    groups = storage.ask(job, path, warn=False) if mounts.may_lag(path) else None
    return bool(groups and groups.of_node[job.ticket.node] == 0)
