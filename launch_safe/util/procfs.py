"""Reads this user's processes on this host from /proc. psutil takes too long to import."""

import os
from pathlib import Path


def read(pid: int, name: str) -> str:
    """Return a file's text, or nothing if the process has ended or is not ours."""
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes())
    except OSError:
        return ""


def environment(pid: int) -> dict[str, str]:
    """Return the variables as they were when the process started its program."""
    entries = (entry.partition("=") for entry in read(pid, "environ").split("\0"))
    return {name: value for name, _, value in entries if name}


def _numbers(folder: str) -> list[int]:
    try:
        return [int(entry) for entry in os.listdir(folder) if entry.isdecimal()]
    except OSError:
        return []


def pids() -> list[int]:
    return _numbers("/proc")


def parent(pid: int) -> int:
    return int(field(pid, "status", "PPid") or 0)


def link(pid: int, fd: int) -> str:
    """Return what a descriptor is open on: a path, `pipe:[123]` or the like, or nothing."""
    try:
        return os.readlink(f"/proc/{pid}/fd/{fd}")
    except OSError:
        return ""


def links(pid: int) -> dict[int, str]:
    return {fd: link(pid, fd) for fd in _numbers(f"/proc/{pid}/fd")}


def listens(pid: int, port: int) -> bool:
    """Return whether a process listens on a TCP port of our own network namespace."""
    rows = map(
        str.split, (read(os.getpid(), "net/tcp") + read(os.getpid(), "net/tcp6")).splitlines()
    )
    sockets = {f"socket:[{r[9]}]" for r in rows if r[1].endswith(f":{port:04X}") and r[3] == "0A"}
    return not sockets.isdisjoint(links(pid).values())


def having(name: str, value: str) -> list[int]:
    return [pid for pid in pids() if f"\0{name}={value}\0" in "\0" + read(pid, "environ")]


def field(pid: int, file: str, name: str) -> str:
    lines = (line.partition(":") for line in read(pid, file).splitlines())
    return next((value.strip() for key, _, value in lines if key == name), "")


def catches(pid: int, number: int) -> bool:
    return bool(int(field(pid, "status", "SigCgt") or "0", 16) >> (number - 1) & 1)
