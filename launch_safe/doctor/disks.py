"""Measures one folder from every node. It makes no folder, and removes the files that it writes.

The storage groups are the launchers' own answer, so they are what the guards will act on. In each
group one node writes, and the others time how soon they see that and try the writer's lock.

Which folders matter, and what their measurements say.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import storage_groups
from launch_safe.distributed.job import Job
from launch_safe.doctor import result_file
from launch_safe.doctor.crew import Crew
from launch_safe.doctor.findings import NOTE, PROBLEM, WARNING, Facts, Finding, hosts_by
from launch_safe.doctor.isolate import within
from launch_safe.util.messages import byte_size, listed
from launch_safe.util.paths import absolute
from launch_safe.util.polling import poll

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
        self.crew, self.path, self.name = crew, absolute(path), result_file.scratch_name(token)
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
                self._try(self._find_group, storage_groups.LAG_ALLOWANCE)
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
        groups = storage_groups.measure(Job(self.crew.job.config, self.crew.rank), self.path)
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


OUTPUT, HOME, HUB, DATASETS = "output", "hf_home", "hub_cache", "datasets_cache"
TITLES = {
    OUTPUT: "the output folder",
    HOME: "the Hugging Face cache",
    HUB: "the Hub cache",
    DATASETS: "the datasets cache",
}
_SETTING = {
    OUTPUT: "--output-dir",
    HOME: "HF_HOME",
    HUB: "HF_HUB_CACHE",
    DATASETS: "HF_DATASETS_CACHE",
}
_NOTICEABLE_LAG = 1.0
_CACHE_ROOM = 1e9


def caches(env: Mapping[str, str]) -> dict[str, str]:
    """As huggingface_hub and datasets find them."""
    base = env.get("XDG_CACHE_HOME") or "~/.cache"
    home = env.get("HF_HOME") or os.path.join(base, "huggingface")
    paths = {
        HOME: home,
        HUB: env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub",
        DATASETS: env.get("HF_DATASETS_CACHE") or f"{home}/datasets",
    }
    return {role: os.path.expandvars(os.path.expanduser(path)) for role, path in paths.items()}


def worth_measuring(paths: Mapping[str, str], timeout: float) -> list[str]:
    """A cache within HF_HOME is measured with it, unless a link leads it elsewhere."""

    def outside() -> list[str]:
        home, real = os.path.realpath(paths[HOME]), os.path.realpath
        return [role for role in (HUB, DATASETS) if os.path.dirname(real(paths[role])) != home]

    try:
        return [OUTPUT, HOME, *within(timeout, "looking for the Hugging Face cache", outside)]
    except OSError:
        return list(paths)


def summarise(role: str, nodes: list[Facts]) -> Facts:
    known = all(node["group"] is not None for node in nodes)
    groups = (
        sorted(hosts_by((node["group"], node["host"]) for node in nodes).items()) if known else []
    )
    sharing = "private" if len(groups) == len(nodes) else "partly shared"
    return {
        "role": role,
        "path": nodes[0]["path"],
        "sharing": {0: "unknown", 1: "shared"}.get(len(groups), sharing),
        "groups": [hosts for _, hosts in groups],
        "nodes": nodes,
    }


def judge(disk: Facts, min_free: float) -> Iterator[Finding]:
    role, nodes = disk["role"], disk["nodes"]
    is_output, setting = role == OUTPUT, _SETTING[role]

    def finding(severity: str, text: str, fix: str, hosts: list[str]) -> Finding:
        path = next((node["path"] for node in nodes if node["host"] in hosts), disk["path"])
        return Finding(severity, "disks", f"{TITLES[role]} {path} {text}", fix, hosts)

    failed = hosts_by(((n["errno"], n["error"]), n["host"]) for n in nodes if n["error"])
    for (number, error), hosts in failed.items():
        where = f"on {listed(hosts)} ({error})"
        if number in (errno.ENOSPC, errno.EDQUOT):
            fix = f"Free space or quota there, or point {setting} at another disk."
            yield finding(PROBLEM, f"is full {where}", fix, hosts)
        elif number == errno.ETIMEDOUT:
            fix = "Have the mount checked. If the disk is only busy, raise --timeout."
            yield finding(PROBLEM, f"is stuck {where}", fix, hosts)
        else:
            fix = f"Point {setting} at a folder that you can write."
            fix += "" if is_output else " As it is, only what it holds already can be used."
            severity = PROBLEM if is_output else WARNING
            yield finding(severity, f"cannot be written {where}", fix, hosts)

    needed = min_free * 1e9 if is_output else _CACHE_ROOM
    if tight := [
        n for n in nodes if not n["error"] and n["free"] is not None and n["free"] < needed
    ]:
        hosts, free = [n["host"] for n in tight], min(n["free"] for n in tight)
        text = f"has {byte_size(free)} free on {listed(hosts)}, which is under {byte_size(needed)}"
        fix = f"Free space there, or point {setting} at another disk."
        fix += " It needs room for one checkpoint more than the job keeps." if is_output else ""
        yield finding(PROBLEM if is_output else WARNING, text, fix, hosts)

    if late := [n for n in nodes if n["lag_exceeded"] or (n["lag"] or 0) >= _NOTICEABLE_LAG]:
        hosts, exceeded = [n["host"] for n in late], any(n["lag_exceeded"] for n in late)
        lag = f"{'more than ' if exceeded else ''}{max(n['lag'] for n in late):.1f} s"
        fix = (
            "The guards wait up to 65 s for a file, and your own code must wait too before it "
            "reads another node's. On NFS, the mount option lookupcache=positive ends this lag."
        )
        text = f"shows a new file {lag} late on {listed(hosts)}"
        yield finding(WARNING if exceeded else NOTE, text, fix, hosts)

    for state, text in (
        (NOT_HELD, "has file locks that do not hold across nodes, as seen on"),
        (UNSUPPORTED, "has no file locks on"),
    ):
        if hosts := [node["host"] for node in nodes if node["locks"] == state]:
            fix = (
                "Checkpoints need none. Do not rely on a lock there in your own code."
                if is_output
                else f"Download and map inside main_process_first, or point {setting} at a disk "
                "of the node. Lustre needs the mount option flock, and NFS local_lock=none."
            )
            yield finding(NOTE if is_output else WARNING, f"{text} {listed(hosts)}", fix, hosts)

    if disk["sharing"] in ("private", "partly shared"):
        fix = (
            "Checkpoints are copied between the disks. If the next job may get other nodes, or "
            "these are wiped, use a shared folder."
            if is_output
            else f"Each disk downloads its own copy. For one copy, point {setting} at a shared one."
        )
        yield finding(NOTE, f"is {disk['sharing']}: {len(disk['groups'])} disks", fix, [])
