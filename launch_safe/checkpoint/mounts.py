"""Whether a path is on a disk that can show a stale view. It sets only how long we look."""

from __future__ import annotations

import functools
import os

import psutil

_LOCAL = frozenset(
    "ext2 ext3 ext4 xfs btrfs zfs f2fs tmpfs ramfs overlay squashfs rootfs apfs hfs "
    "proc sysfs devtmpfs devpts".split()
)


@functools.cache
def _mounts() -> dict[str, str]:
    return {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}


def may_lag(path: str) -> bool:
    path, mounts = os.path.realpath(path), _mounts()
    while path not in mounts and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return mounts.get(path, "rootfs") not in _LOCAL
