"""Finds the checkpoints of a hand-written loop, whose folders may have any name."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from launch_safe.checkpoint import files, layouts, manifest, staging
from launch_safe.protocol.checkpoint import Manifest
from launch_safe.util import fs

# With its own name after it: a checkpoint that the script has deleted, until the next commit.
KEPT = files.OURS + "deleted-"
_MOST_ENTRIES = 10_000  # A script's argument may name a folder of a million images.


def kept_name(checkpoint: Path) -> Path:
    return checkpoint.with_name(KEPT + checkpoint.name)


def put_back(checkpoint: Path) -> bool:
    """Give a kept checkpoint its name again, unless a later one has that."""
    with contextlib.suppress(OSError):
        if kept_name(checkpoint).exists() and fs.listing(checkpoint):
            staging.recover(checkpoint)
            if not is_state(checkpoint):  # It was made again, for a save that never came.
                fs.try_rename(checkpoint, checkpoint.with_name(files.broken_name(checkpoint.name)))
        return fs.try_rename(kept_name(checkpoint), checkpoint)
    return False


def is_state(folder: Path) -> bool:
    """Return whether `save_state` wrote it, with or without launch-safe."""
    record = manifest.peek(folder)
    if record:
        return record.kind == layouts.STATE.kind
    return os.path.isfile(folder / layouts.accelerate.STATE_FILE)


def saved_at(checkpoint: Path, record: Manifest | None) -> float:
    return record.time if record else checkpoint.stat().st_mtime


def _subfolders(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return [Path(each) for each in itertools.islice(entries, _MOST_ENTRIES) if each.is_dir()]
    return []


def around(folder: Path) -> list[Path]:
    """List the checkpoints in `folder`, where automatic naming puts them, and itself."""
    found = [folder, *_subfolders(folder), *_subfolders(folder / "checkpoints")]
    return [path for path in found if not files.is_ours(path.name) and is_state(path)]


def recover(folders: Iterable[Path]) -> None:
    """Finish what a killed job has left in these folders: commits, and deletions before a save."""
    for folder in folders:
        inside = _subfolders(folder)
        if any(files.is_ours(path.name) for path in inside):
            staging.recover(folder)
        for path in inside:
            if path.name.startswith(KEPT):
                put_back(path.with_name(path.name.removeprefix(KEPT)))
            elif os.path.exists(path / files.INCOMPLETE):
                staging.recover(path)
