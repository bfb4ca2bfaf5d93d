"""Follows a process's output through /proc, and along pipes such as one to `tee`.

The wrappers import this: keep it light.
"""

from __future__ import annotations

import contextlib
import os
import stat
from typing import NamedTuple

from launch_safe.util import procfs

FILE, TERMINAL, NOWHERE, UNKNOWN = "file", "terminal", "nowhere", "unknown"
_LONGEST_PIPELINE = 8


class Destination(NamedTuple):
    """It has the fields of `events.Output`."""

    to: str
    host: str = os.uname().nodename
    path: str | None = None
    inode: int | None = None
    appends: bool | None = None


def of_file(path: str, appends: bool = True) -> list[Destination]:
    """Describe the file that a path or a link in /proc leads to, if that is a plain one."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((found := os.stat(path)).st_mode) and found.st_nlink:
            real = os.path.realpath(path)
            return [Destination(FILE, path=real, inode=found.st_ino, appends=appends)]
    return []


def _flags(pid: int, fd: int) -> int:
    return int(procfs.field(pid, f"fdinfo/{fd}", "flags") or "0", 8)


def _follow(pid: int, fd: int, depth: int = 0) -> list[Destination]:
    link = procfs.link(pid, fd)
    if found := of_file(f"/proc/{pid}/fd/{fd}", bool(_flags(pid, fd) & os.O_APPEND)):
        return found
    if link.startswith(("/dev/pts/", "/dev/tty")):
        return [Destination(TERMINAL)]
    if link == os.devnull:
        return [Destination(NOWHERE)]
    if link.startswith("pipe:") and depth < _LONGEST_PIPELINE:
        for reader in procfs.pids():
            if procfs.link(reader, 0) == link:
                copies = opened_by(reader) if procfs.read(reader, "comm") == "tee\n" else []
                return copies[:1] or _follow(reader, 1, depth + 1)  # One copy has all lines.
    return [Destination(UNKNOWN)]


def of_process(pid: int) -> list[Destination]:
    """Return where its stdout and its stderr lead."""
    return list(dict.fromkeys(_follow(pid, 1) + _follow(pid, 2)))


def opened_by(pid: int) -> list[Destination]:
    """Return the files that a process has itself opened for writing."""
    inherited = set(procfs.links(procfs.parent(pid)).values())
    own = [
        fd for fd, link in procfs.links(pid).items() if link[:1] == "/" and link not in inherited
    ]
    written = [fd for fd in own if fd > 2 and _flags(pid, fd) & os.O_WRONLY]
    return [each for fd in written for each in _follow(pid, fd) if each.path]
