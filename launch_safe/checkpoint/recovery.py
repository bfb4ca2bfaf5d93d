"""Finishes or clears what dead jobs left in a folder.

An evaluation may poll the folder of a job that is saving, and a job that is silent may be alive.
So `recover`, which readers call too, deletes a save in progress only if its owner is provably gone.
`clear_old`, for writers, also deletes one that nobody has touched for a long time.
"""

from __future__ import annotations

import contextlib
import shutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from launch_safe.checkpoint import dir_lock, files, staging
from launch_safe.checkpoint.staging import PrepareRecord, Staging
from launch_safe.util import fs
from launch_safe.util.messages import say, warn
from launch_safe.util.paths import absolute

OLD = 15 * 60.0


def leftovers(folder: Path, purpose: str = staging.PURPOSE) -> list[Path]:
    prefix = f"{files.OURS}{purpose}-"
    found = [folder / name for name in fs.listing(folder) if name.startswith(prefix)]
    return [path for path in found if not path.is_symlink()]


def recover(folder: Path, committed: Collection[str] | None = None) -> None:
    """Finish interrupted commits, and delete what is provably abandoned.

    `committed`: the ids of the saves that some storage group has committed. Without it, a staging
    that is prepared but undecided is left for a caller that has asked the other groups.
    """
    owner_is_gone = dir_lock.has_ended(folder)
    is_ours = owner_is_gone or dir_lock.is_own(folder)
    for root in leftovers(folder):
        with _warning_of_errors(folder):
            if record := fs.retried(Staging(root).record, root):
                _settle(Staging(root), record, committed)
            elif dir_lock.has_ended(root) or (is_ours and _is_unlocked(root)):
                Staging(root).discard()
    # A folder that is only read from may be somebody else's, or on a read-only mount.
    with contextlib.suppress(OSError):
        if is_ours:
            _empty_trash(folder)
        if owner_is_gone and dir_lock.has_ended(folder):
            (folder / dir_lock.FILE).unlink()


def clear_old(folder: Path) -> None:
    """Delete the unfinished saves, and the lock file, that have not changed for `OLD` seconds."""
    with _warning_of_errors(folder):
        old = [root for root in leftovers(folder) if not Staging(root).record() and _is_old(root)]
        if _idle_time([folder / dir_lock.FILE]) > OLD:
            old.append(folder)
        living = dir_lock.alive(old)  # The clocks may differ by more than that.
        for path in old:
            if path == folder and path not in living:
                _empty_trash(folder)
                (folder / dir_lock.FILE).unlink(missing_ok=True)
            elif path not in living:
                Staging(path).discard()


def _settle(stage: Staging, record: PrepareRecord, committed: Collection[str] | None) -> None:
    """Commit or discard a prepared staging, unless its owner is alive and only waiting."""
    folder = stage.root.parent
    finishes = stage.decided or record.id in (committed or ()) or stage.can_commit_alone(record)
    if not finishes and record.id and committed is None:
        return
    # A FUSE mount may hide the heartbeat for as long as it caches a file. NFS asks at each `open`.
    file, watch = stage.root / dir_lock.FILE, 0.0
    may_hide = fs.mount_of(str(folder)).may_hide_files
    if may_hide and file.exists() and not dir_lock.has_ended(stage.root):
        watch = fs.LONGEST_LAG - max(_idle_time([file]), 0)
    if watch > dir_lock.WATCH:
        say(f"{stage.root} is being committed: waiting up to {watch:.0f} s for a sign of its job")
    # Another job that has locked the folder does this itself.
    owners = (
        [stage.root] if dir_lock.is_own(folder) or committed is not None else [stage.root, folder]
    )
    if dir_lock.alive(owners, watch) or not stage.record():
        return
    if finishes:
        stage.commit(record)
        say(f"finished the interrupted commit of {absolute(folder / record.target)}")
    else:
        stage.discard()


def _is_unlocked(root: Path) -> bool:
    """Return whether its lock file is missing, or empty since its job died before `write`."""
    return not fs.size(root / dir_lock.FILE, strict=True)


def _is_old(root: Path) -> bool:
    """Check its files' times too: they grow while a writer holds the GIL."""
    return _idle_time([root]) > OLD and _idle_time([root, *root.rglob("*")]) > OLD


def _idle_time(paths: list[Path]) -> float:
    """Return the seconds since the last of them changed; 0 if none exists."""
    times = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            fs.refresh(path)
            times.append(path.lstat().st_mtime)
    return time.time() - max(times) if times else 0


def _empty_trash(folder: Path) -> None:
    for path in leftovers(folder, files.TRASH):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


@contextlib.contextmanager
def _warning_of_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        warn(f"cannot clear what an earlier job left in {folder}: {error}")
