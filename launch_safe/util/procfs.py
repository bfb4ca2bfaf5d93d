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


def having(name: str, value: str) -> list[int]:
    pids = (int(entry) for entry in os.listdir("/proc") if entry.isdecimal())
    return [pid for pid in pids if f"\0{name}={value}\0" in "\0" + read(pid, "environ")]


def field(pid: int, file: str, name: str) -> str:
    lines = (line.partition(":") for line in read(pid, file).splitlines())
    return next((value.strip() for key, _, value in lines if key == name), "")


def catches(pid: int, number: int) -> bool:
    return bool(int(field(pid, "status", "SigCgt") or "0", 16) >> (number - 1) & 1)
