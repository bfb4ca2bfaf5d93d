"""What the type of a mount says about how far a measurement on it can be trusted."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

_LOCAL = frozenset(
    "ext2 ext3 ext4 xfs btrfs bcachefs zfs f2fs tmpfs ramfs overlay squashfs erofs rootfs apfs hfs "
    "vfat exfat ntfs3 fuseblk fuse.fuse-overlayfs proc sysfs devtmpfs devpts".split()
)
# Network file systems that ask their server for a name that the client has not looked up before.
_ASK_THE_SERVER = frozenset("nfs nfs4 lustre gpfs ceph beegfs wekafs panfs".split())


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


def holding(path: str) -> Mount:
    """The mount that holds `path` now. A script or an automounter may have just made it."""
    return _find(path, _table())


def may_lag(path: str) -> bool:
    """Whether `path` can show a stale view. It reads the mount table once, so it is cheap."""
    return not _find(path, _first_table()).is_local
