"""The names that launch-safe uses in a checkpoint folder, and operations that respect them."""

from __future__ import annotations

import functools
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from launch_safe.util.fs import fsync, listing, move_file, try_rename, write

# Ours. A leading `_` keeps them out of Hub uploads, and upstream's `checkpoint-*` misses them.
MANIFEST = "launch-safe.json"
OURS = "_launch-safe-"
INCOMPLETE = OURS + "incomplete"
TRASH = "trash"
_UNLINKED = re.compile(r"\.(?:nfs|fuse_hidden)[0-9a-f]{16,}")


def walk(folder: Path, links: bool = False, within: str = "") -> Iterator[str]:
    """Yield the relative names of the regular files below `folder`, without our own.

    `links`: also those of links to files. Most file systems give each kind with the listing.
    """
    try:
        with os.scandir(folder / within) as found:
            entries = sorted(found, key=lambda entry: entry.name)
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        if is_unlinked(entry.name) or (not within and is_ours(entry.name)):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from walk(folder, links, f"{within}{entry.name}/")
        elif entry.is_file(follow_symlinks=False) or (links and os.path.isfile(entry)):
            yield within + entry.name


def move_contents(
    source: Path, target: Path, overwrite: bool, skip: Callable[[Path], bool] | None = None
) -> None:
    """Move all but our own files, one by one. An index goes after the shards that it names."""
    entries = listing(source)
    if not entries:
        target.mkdir(parents=True, exist_ok=True)
    for name in sorted(entries, key=lambda name: name.endswith(".index.json")):
        if is_ours(name) or is_unlinked(name) or (skip and skip(source / name)):
            continue
        if (source / name).is_dir() and not (source / name).is_symlink():
            move_contents(source / name, target / name, overwrite, skip)
        elif overwrite or not os.path.lexists(target / name):
            move_file(source / name, target / name)
    if target.exists():
        fsync(target)


def scratch_name(purpose: str) -> str:
    return f"{OURS}{purpose}-{secrets.token_hex(6)}"


def broken_name(name: str) -> str:
    return f"_broken-{name}-{secrets.token_hex(3)}"


@functools.cache
def can_delete(folder: Path) -> bool:
    """Return False on a mount that takes new files and refuses to remove them."""
    probe = folder / scratch_name(TRASH)
    probe.touch()
    try:
        probe.unlink(missing_ok=True)
    except PermissionError:
        return False
    return True


def delete(checkpoint: Path, scratch: Path) -> None:
    """Rename a checkpoint and then delete it, so that no half of it stays under its name."""
    trash = scratch / scratch_name(TRASH)
    if try_rename(checkpoint, trash):
        fsync(checkpoint.parent)
        shutil.rmtree(trash, ignore_errors=True)
        return
    write(checkpoint / INCOMPLETE, "")
    for name in walk(checkpoint):
        (checkpoint / name).unlink()
    shutil.rmtree(checkpoint, ignore_errors=True)


def is_ours(name: str) -> bool:
    return name == MANIFEST or name.startswith(OURS)


def is_unlinked(name: str) -> bool:
    """Recognize the name under which NFS and FUSE keep a deleted file while it is open."""
    return bool(_UNLINKED.fullmatch(name))
