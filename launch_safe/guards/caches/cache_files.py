"""Adds a file to a cache that other processes, on any node, fill and read at the same time.

It takes no lock, since on some cluster file systems a lock holds within one node only.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from launch_safe.checkpoint import disk


@contextlib.contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """A path to write to. What it holds after the block appears at `target`, whole."""
    draft = target.with_name(disk.scratch_name("draft"))
    try:
        yield draft
        if not _add(draft, target):
            disk.move_file(draft, target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _add(draft: Path, target: Path) -> bool:
    """An equal file is left in place: replacing it takes it from its readers on other nodes."""
    try:
        with contextlib.suppress(FileExistsError):
            os.link(draft, target)
            return True
    except OSError:  # This mount has no hard links.
        pass
    try:
        return target.read_bytes() == draft.read_bytes()
    except OSError:
        return False
