"""Measures one folder from every node. It makes no folder, and removes the files that it writes.

The storage groups are the launchers' own answer, so they are what the guards will act on. In each
group one node writes, and the others time how soon they see that and try the writer's lock.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import storage
from launch_safe.coordination.job import Job
from launch_safe.coordination.waiting import poll
from launch_safe.doctor import scratch
from launch_safe.doctor.apart import within
from launch_safe.doctor.crew import Crew
from launch_safe.doctor.findings import Facts
from launch_safe.paths import absolute

LAG_LIMIT = 10.0
HELD, NOT_HELD, UNSUPPORTED = "held", "not held", "unsupported"
_TRIAL_BYTES = 1 << 20


def nearest(path: str) -> Path:
    """The folder or file that exists, at or above `path`."""
    return next(p for p in (Path(path), *Path(path).parents) if os.path.lexists(p))


def _roles(nodes: list[Facts]) -> list[Facts]:
    """Each node's group, named by its lowest node, and the node that writes for the group."""
    groups: dict[Any, list[int]] = {}
    for number, node in enumerate(nodes):
        known = node["group"] is not None
        groups.setdefault((node["path"], node["group"]) if known else number, []).append(number)
    roles = {}
    for members in groups.values():
        writer = next((n for n in members if not nodes[n]["error"]), None)
        for number in members:
            roles[number] = {
                "group": None if nodes[number]["group"] is None else members[0],
                "writer": writer if len(members) > 1 else None,
                "folder": nodes[writer or 0]["folder"],
            }
    return [roles[number] for number in range(len(nodes))]


class Probe:
    def __init__(self, crew: Crew, path: str, token: str) -> None:
        self.crew, self.path, self.name = crew, absolute(path), scratch.name(token)
        self.facts: Facts = {"host": socket.gethostname(), "path": self.path, "lag_exceeded": False}
        self.facts.update(dict.fromkeys("folder free error errno group lag locks".split()))
        self._written = contextlib.ExitStack()

    def run(self) -> list[Facts]:
        """Rank 0 gets each node's facts."""
        crew, facts = self.crew, self.facts
        try:
            self._try(self._write)
            own = facts if crew.leads_node else None
            if crew.agree(f"write in {self.path}", own, self._may_share):
                self._try(self._find_group, storage.LAG_ALLOWANCE)
                self._share(crew.assign(f"look at {self.path}", facts, _roles) or {})
            elif crew.team.nodes == 1:
                facts["group"] = 0
            return crew.collect(f"measure {self.path}", own)
        finally:
            with contextlib.suppress(OSError):
                within(5, f"clearing {self.path}", self._written.close)

    @staticmethod
    def _may_share(nodes: list[Facts]) -> bool:
        """A launcher that measured a stuck disk would be stuck too."""
        return len(nodes) > 1 and all(node["errno"] != errno.ETIMEDOUT for node in nodes)

    def _try(self, action: Callable[[], object], extra: float = 0) -> None:
        if self.crew.leads_node and self.facts["errno"] != errno.ETIMEDOUT:
            try:
                within(self.crew.timeout + extra, f"waiting for the disk at {self.path}", action)
            except OSError as error:
                if not self.facts["error"]:
                    self.facts.update(error=error.strerror or str(error), errno=error.errno)

    def _create(self, ending: str) -> int:
        path = Path(self.facts["folder"], f"{self.name}-{ending}")
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._written.callback(path.unlink)
        self._written.callback(os.close, file)
        return file

    def _write(self) -> None:
        folder = self.facts["folder"] = str(nearest(self.path))
        room = os.statvfs(folder)
        if room.f_blocks:  # An object store reports no size.
            self.facts["free"] = room.f_bavail * room.f_frsize
        # A quota shows only in a real write, and on NFS only once that is flushed.
        descriptor = self._create(str(self.crew.node))
        with open(descriptor, "wb", closefd=False) as file:
            file.write(os.urandom(_TRIAL_BYTES))
        os.fsync(descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.facts["locks"] = UNSUPPORTED

    def _find_group(self) -> None:
        assert self.crew.job
        # A connection of its own, since this thread may never return.
        groups = storage.ask(Job(self.crew.job.ticket, self.crew.rank), self.path)
        self.facts["group"] = groups and groups.of_node[self.crew.node]

    def _share(self, role: Facts) -> None:
        crew, writer = self.crew, role.get("writer")
        self.facts["group"] = role.get("group")
        reads = writer not in (None, crew.node)
        base = Path(role.get("folder") or "", self.name)
        late, locked = f"{base}-{writer}-late", f"{base}-{writer}"
        if reads:  # A network file system remembers that a name was missing.
            self._try(lambda: os.path.exists(late))
        crew.collect(f"look for a file in {self.path}")
        if writer == crew.node:
            self._try(lambda: self._create(f"{writer}-late"))
        crew.collect(f"write a file in {self.path}")
        if reads:
            self._try(lambda: self._time_lag(late))
            self._try(lambda: self._try_lock(locked))

    def _time_lag(self, path: str) -> None:
        start, limit = time.monotonic(), min(LAG_LIMIT, self.crew.timeout / 2)
        seen = poll(lambda: os.path.exists(path), timeout=limit)
        self.facts.update(lag=time.monotonic() - start, lag_exceeded=not seen)

    def _try_lock(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                self.facts["locks"] = self.facts["locks"] or NOT_HELD
            except (BlockingIOError, PermissionError):
                self.facts["locks"] = HELD
            except OSError:
                self.facts["locks"] = UNSUPPORTED
