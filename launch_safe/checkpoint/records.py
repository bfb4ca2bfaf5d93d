"""Reads and writes the JSON files of `protocol/training.py`."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

from launch_safe.checkpoint.layouts.records import position_file
from launch_safe.distributed.group import Group
from launch_safe.distributed.job import say_once
from launch_safe.protocol import codec, training
from launch_safe.protocol.training import Position
from launch_safe.util import fs

T = TypeVar("T")

VERSION = 1


def write(path: Path, record: object) -> None:
    """It does not flush: the commit does that for all of a checkpoint's files."""
    path.write_text(codec.dumps({"version": VERSION, **vars(record)}))


def read(kind: type[T], path: Path) -> T | None:
    """Return None if there is no such file, and with a warning if it cannot be used."""
    try:
        data = codec.loads(dict[str, object], fs.retried(path.read_bytes, path.parent))
        if data.get("version") != VERSION:
            raise ValueError("another release of launch-safe wrote it")
        return codec.decode(kind, data)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, RecursionError) as error:
        text = f"warning: {path} is not used, so this resume is upstream's own: {error}"
        say_once(text, topic=f"unreadable {path.parent} {kind.__name__}")
        return None


def read_position(group: Group, checkpoint: Path) -> tuple[Position | None, bool]:
    """Return this rank's position and True; or rank 0's and False, unless each rank has its own.

    All ranks call it.
    """
    own = read(Position, checkpoint / position_file(group.rank))
    is_lacking = not own or own.ranks != group.size
    is_own, first = group.agree(
        training.SHARE_POSITION,
        is_lacking or None,
        lambda lacking: (False, own) if lacking else (True, None),
    )
    return (own if is_own else first), is_own
