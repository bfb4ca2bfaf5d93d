"""File operations that survive a crash and stale caches, on mounts that may lack some calls."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import os
import shutil
import stat
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from launch_safe.util.log import debug
from launch_safe.util.polling import poll

T = TypeVar("T")

# NFS can show a stale view for a minute.
LONGEST_LAG = 65.0
CHUNK = 8 << 20
# What object-store and other FUSE mounts answer to a rename or an fsync that they do not have.
_UNSUPPORTED = (errno.EXDEV, errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)
# What network file systems answer while a server or a connection recovers.
_TRANSIENT = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN)
_RETRY_FOR, _RETRY_EVERY = 10.0, 0.5
_LOCAL = frozenset(
    "ext2 ext3 ext4 xfs btrfs bcachefs zfs f2fs tmpfs ramfs overlay squashfs erofs rootfs apfs hfs "
    "vfat exfat ntfs3 fuseblk fuse.fuse-overlayfs proc sysfs devtmpfs devpts".split()
)
# Network file systems that ask their server for a name that the client has not looked up before.
_ASK_THE_SERVER = frozenset("nfs nfs4 lustre gpfs ceph beegfs wekafs panfs".split())


def is_transient(error: OSError) -> bool:
    return error.errno in _TRANSIENT


def retried(read: Callable[[], T], folder: Path) -> T:
    """Repeat a read below `folder` for a while if it fails with an error that may pass."""
    deadline = time.monotonic() + _RETRY_FOR
    while True:
        try:
            return read()
        except OSError as error:
            if not is_transient(error) or time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_EVERY)
        refresh(folder.parent)
        refresh(folder)


def listing(folder: Path) -> list[str]:
    """List a folder, sorted; empty if there is no such folder."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def size(path: Path, strict: bool = False) -> int | None:
    """Return the size of a regular file, or else None. `strict`: raise a transient error."""
    try:
        status = path.stat()
    except OSError as error:
        if strict and is_transient(error):
            raise
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def refresh(path: Path) -> None:
    """Make NFS ask the server about a file or folder, which it does when one is opened.

    A name that is cached as missing stays so until its parent is refreshed, and that parent may
    be cached as missing too.
    """
    if not _open_and_close(path):
        real = Path(os.path.realpath(path))
        all(map(_open_and_close, [*reversed(real.parents), real]))


def _open_and_close(path: Path) -> bool:
    """Return False if it seems not to exist."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ESTALE)
    return True


def refresh_names(path: Path) -> None:
    """Make NFS ask the server what each part of `path` names now.

    `refresh` is not enough on NFS 3, which keeps a folder's names while its change time is the
    same, as after two changes in one tick of the server's clock. Linux looks up a name that is to
    be created whatever it has cached, and a hard link to a folder always fails after that.
    """
    for part in (*reversed(path.parents), path)[1:]:
        refresh(part.parent)
        with contextlib.suppress(OSError):
            os.link("/", part)


def wait_for(path: Path, is_visible: Callable[[], bool], refreshed: Collection[Path] = ()) -> bool:
    """Wait until this node sees what another has written at `path`. Return False after a minute."""

    def check() -> bool:
        for folder in refreshed:
            refresh(folder)
        return is_visible()

    debug("wait: %s to show on this node", path)
    is_seen = bool(poll(check, timeout=LONGEST_LAG))
    debug("done: %s %s", path, "shows" if is_seen else "does not show")
    return is_seen


def has_size(path: Path, expected: int) -> bool:
    """Compare the size, and ask the server if the cached one differs."""
    return size(path) == expected or fresh_size(path) == expected


def fresh_size(path: Path, strict: bool = False) -> int | None:
    """Return `size`, after dropping what this node has cached of it.

    Opening the file does that on NFS and in sshfs and s3fs. Under FUSE, the kernel has a copy too.
    """
    import ctypes

    refresh(path)
    if statx := getattr(ctypes.CDLL(None), "statx", None):
        at_cwd, force_sync, basic_stats = -100, 0x2000, 0x7FF
        statx(at_cwd, os.fsencode(path), force_sync, basic_stats, ctypes.create_string_buffer(256))
    return size(path, strict)


def drop_cache(path: Path) -> None:
    """Have the next read of an fsynced file come from the server, not from this node's memory."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EBADF):
            raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        os.close(descriptor)


def fsync_all(folder: Path, files: Iterable[str]) -> None:
    """Fsync the files, and the folders that name them."""
    paths = [folder / name for name in files]
    parents = {folder, *(p for path in paths for p in path.parents if folder in p.parents)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fsync, [*paths, *parents]))


def sync_mount(folder: Path) -> None:
    """Write out all that this node has written to the mount that holds `folder`."""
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
    fsync(path)


def try_rename(source: Path, target: Path) -> bool:
    """Rename, or return False if this mount cannot."""
    try:
        os.replace(source, target)
    except OSError as error:
        # EMFILE is gcsfuse's answer for a folder with more files than --rename-dir-limit.
        if error.errno not in (*_UNSUPPORTED, errno.EMFILE):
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


def move_file(source: Path | str, target: Path | str) -> None:
    source, target = Path(source), Path(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    if not try_rename(source, target):
        shutil.copyfile(source, target, follow_symlinks=False)
        fsync(target)
        source.unlink()


class Mount(NamedTuple):
    point: str
    type: str

    @property
    def is_local(self) -> bool:
        return self.type in _LOCAL

    @property
    def may_hide_files(self) -> bool:
        """Whether a file that is missing here may exist, as behind rclone's cached listings."""
        return not self.is_local and self.type not in _ASK_THE_SERVER


def _table() -> dict[str, str]:
    import psutil  # `launch-safe checkpoints` imports this module, and needs no dependency.

    return {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}


_first_table = functools.cache(_table)


def _find(path: str, table: dict[str, str]) -> Mount:
    path = os.path.realpath(path)
    while path not in table and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return Mount(path, table.get(path, "rootfs"))


def mount_of(path: str) -> Mount:
    """Return the mount that holds `path` now. A script or an automounter may have just made it."""
    return _find(path, _table())


def may_lag(path: str) -> bool:
    """Return whether `path` can show a stale view. It reads the mount table only once."""
    return not _find(path, _first_table()).is_local


def read_head(path: os.PathLike[str], limit: int = 1 << 16) -> bytes:
    """Read at most `limit` bytes. A larger file is cut, and so fails to parse."""
    with open(path, "rb") as file:
        return file.read(limit)
