"""Reads the memory control group of this process, under cgroup v1 or v2."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/sys/fs/cgroup")
# A group's limit, its use, and the prefix of its lines in `memory.stat`.
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_V2 = "memory.max", "memory.current", ""


def _groups() -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """Yield our group and all above it: Slurm sets the limit on the job's, and not the task's."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                yield _ROOT / controllers / group, _V1 if controllers else _V2


def memory() -> list[tuple[int, int]]:
    """Return each limit on our memory, the machine's too, with the bytes still free under it.

    The page cache counts as free, since the kernel gives that up before it kills.
    """
    machine = psutil.virtual_memory()
    found = [(machine.total, machine.available)]
    with contextlib.suppress(OSError):
        for group, (limit_file, use_file, prefix) in _groups():
            with contextlib.suppress(OSError, ValueError):  # It has no limit.
                limit, used = (int((group / name).read_text()) for name in (limit_file, use_file))
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cache = sum(int(stat[f"{prefix}{kind}_file"]) for kind in ("active", "inactive"))
                if limit < machine.total:
                    found.append((limit, limit - used + cache))
    return found


def oom_kills() -> int:
    """Count the processes killed for memory: in the nearest group that counts, or on this node."""
    files: list[Path] = []
    with contextlib.suppress(OSError):
        files += (
            group / ("memory.oom_control" if version is _V1 else "memory.events")
            for group, version in _groups()
        )
    for file in (*files, Path("/proc/vmstat")):
        with contextlib.suppress(OSError):
            if count := re.search(r"(?m)^oom_kill ([0-9]+)", file.read_text()):
                return int(count[1])
    return 0
