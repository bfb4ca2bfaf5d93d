"""File operations that last through a crash, on mounts that may lack some of them."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launch_safe.checkpoint import names

# NFS can show a stale view for a minute.
LONGEST_LAG = 65.0
CHUNK = 8 << 20
# What object-store and other FUSE mounts answer to a rename or a flush that they do not have.
_UNSUPPORTED = (errno.EXDEV, errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)


def listing(folder: Path) -> list[str]:
    """Sorted, and empty if there is no such folder."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def walk(folder: Path, links: bool = False, within: str = "") -> Iterator[str]:
    """The relative names of the regular files below `folder`, without our own.

    `links`: also those of links to files. Most disks give each kind with the listing.
    """
    try:
        with os.scandir(folder / within) as found:
            entries = sorted(found, key=lambda entry: entry.name)
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        if not within and names.is_ours(entry.name):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from walk(folder, links, f"{within}{entry.name}/")
        elif entry.is_file(follow_symlinks=False) or (links and os.path.isfile(entry)):
            yield within + entry.name


def size(path: Path) -> int | None:
    """None unless it is a regular file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def refresh(folder: Path) -> None:
    """Opening a folder makes NFS check what it has cached of it."""
    with contextlib.suppress(OSError):
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EBADF):
            raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        os.close(descriptor)


def flush_all(folder: Path, files: Iterable[str]) -> None:
    """The files, and the folders that name them."""
    paths = [folder / name for name in files]
    parents = {folder, *(p for path in paths for p in path.parents if folder in p.parents)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(flush, [*paths, *parents]))


def flush_mount(folder: Path) -> None:
    """All that this node has written to the disk that holds `folder`, whoever wrote it."""
    import ctypes

    syncfs = getattr(ctypes.CDLL(None, use_errno=True), "syncfs", None)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if not syncfs:
            os.sync()
        elif syncfs(descriptor) and (code := ctypes.get_errno()) not in _UNSUPPORTED:
            raise OSError(code, os.strerror(code), str(folder))
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def write(path: Path, text: str) -> None:
    path.write_text(text)
    flush(path)


def try_rename(source: Path, target: Path) -> bool:
    """False if this mount cannot do it."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def try_exchange(one: Path, other: Path) -> bool:
    """Swap two names in one step. Linux can on local disks; NFS cannot."""
    import ctypes

    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    at_cwd, exchange = -100, 2
    if not renameat2:
        return False
    return renameat2(at_cwd, os.fsencode(one), at_cwd, os.fsencode(other), exchange) == 0


def move_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if not try_rename(source, target):
        shutil.copyfile(source, target, follow_symlinks=False)
        flush(target)
        source.unlink()


def move_contents(source: Path, target: Path, overwrite: bool) -> None:
    """Move all but our own files, one by one. An index goes after the shards that it names."""
    target.mkdir(parents=True, exist_ok=True)
    for name in sorted(listing(source), key=lambda name: name.endswith(".index.json")):
        if names.is_ours(name):
            continue
        if (source / name).is_dir() and not (source / name).is_symlink():
            move_contents(source / name, target / name, overwrite)
        elif overwrite or not os.path.lexists(target / name):
            move_file(source / name, target / name)
    flush(target)


def scratch_name(purpose: str) -> str:
    return f"{names.OURS}{purpose}-{secrets.token_hex(6)}"


TRASH = "trash"


def delete(checkpoint: Path, scratch: Path) -> None:
    """Take it from under its name first, so that no half of it is ever taken for a checkpoint."""
    trash = scratch / scratch_name(TRASH)
    if try_rename(checkpoint, trash):
        flush(checkpoint.parent)
        shutil.rmtree(trash, ignore_errors=True)
        return
    write(checkpoint / names.INCOMPLETE, "")
    for name in walk(checkpoint):
        (checkpoint / name).unlink()
    shutil.rmtree(checkpoint, ignore_errors=True)


def amount(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
