"""Measures the file systems of the output folder and the caches from every node, and judges them.

It makes no folder, and removes the files that it writes. The storage groups come from the
launchers, so they are what the guards will act on. In each group one node writes a file, and the
others time how soon they see it, and try the writer's lock.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from launch_safe.checkpoint import storage_groups
from launch_safe.distributed.group import Group
from launch_safe.distributed.job import Job
from launch_safe.doctor.findings import NOTE, PROBLEM, WARNING, Finding, Severity, hosts_by
from launch_safe.doctor.isolate import gather, within
from launch_safe.doctor.result_file import scratch_path
from launch_safe.protocol import doctor as keys
from launch_safe.protocol.doctor import Disk, Locks, NodeDisk, Role, Sharing, StorageGroup
from launch_safe.util.messages import byte_size, listed
from launch_safe.util.paths import absolute
from launch_safe.util.polling import poll

FOLDERS = {  # What messages call each, and the setting that moves it.
    Role.OUTPUT: ("the output folder", "--output-dir"),
    Role.HF_HOME: ("the Hugging Face cache", "HF_HOME"),
    Role.HUB_CACHE: ("the Hub cache", "HF_HUB_CACHE"),
    Role.DATASETS_CACHE: ("the datasets cache", "HF_DATASETS_CACHE"),
}
_NOTICEABLE_LAG, _LAG_LIMIT = 1.0, 10.0
_TRIAL_BYTES = 1 << 20
_CACHE_ROOM = 1e9


def caches(env: Mapping[str, str]) -> dict[Role, str]:
    """Return the caches' paths, as huggingface_hub and datasets find them."""
    base = env.get("XDG_CACHE_HOME") or "~/.cache"
    home = env.get("HF_HOME") or os.path.join(base, "huggingface")
    hub = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE")
    paths = {
        Role.HF_HOME: home,
        Role.HUB_CACHE: hub or f"{home}/hub",
        Role.DATASETS_CACHE: env.get("HF_DATASETS_CACHE") or f"{home}/datasets",
    }
    return {role: os.path.expandvars(os.path.expanduser(path)) for role, path in paths.items()}


def worth_measuring(paths: Mapping[Role, str], timeout: float) -> list[Role]:
    """Return all roles but the caches within HF_HOME, unless a link leads those elsewhere."""

    def choose() -> list[Role]:
        home, real = os.path.realpath(paths[Role.HF_HOME]), os.path.realpath
        inner = (Role.HUB_CACHE, Role.DATASETS_CACHE)
        return [r for r in paths if r not in inner or os.path.dirname(real(paths[r])) != home]

    try:
        return within(timeout, "looking for the Hugging Face cache", choose)
    except OSError:
        return list(paths)


def nearest(path: str) -> Path:
    """Return the folder or file that exists, at or above `path`."""
    return next(p for p in (Path(path), *Path(path).parents) if os.path.lexists(p))


def choose_writers(nodes: Mapping[int, NodeDisk]) -> dict[int, StorageGroup]:
    """Return each node's storage group. Nodes whose paths differ are never in one."""
    members: dict[object, list[int]] = {}
    for number, node in sorted(nodes.items()):
        key = number if node.group is None else (node.path, node.group)
        members.setdefault(key, []).append(number)
    groups = {}
    for numbers in members.values():
        lowest = None if nodes[numbers[0]].group is None else numbers[0]
        writers = [n for n in numbers if not nodes[n].error] if len(numbers) > 1 else []
        chosen = (StorageGroup(lowest, n, nodes[n].folder) for n in writers)
        groups.update(dict.fromkeys(numbers, next(chosen, StorageGroup(lowest))))
    return groups


class Probe:
    """Measures one folder. All ranks run it, and only the nodes' leaders touch the file system."""

    def __init__(self, group: Group, path: str, token: str, timeout: float) -> None:
        self._group, self._path, self._token, self._timeout = group, absolute(path), token, timeout
        # A call may go on after its timeout. So none may block between reading and setting this.
        self._own = NodeDisk(socket.gethostname(), self._path)
        self._cleanup = contextlib.ExitStack()

    def run(self) -> list[NodeDisk]:
        """Return each node's measurements on rank 0, and none on the others."""
        group, path = self._group, self._path

        def may_share(nodes: dict[int, NodeDisk]) -> bool:
            # A launcher that measured a stuck file system would be stuck too.
            return len(nodes) > 1 and all(n.errno != errno.ETIMEDOUT for n in nodes.values())

        try:
            self._try(self._write)
            if group.agree(keys.MAY_SHARE.to(f"write in {path}"), self._to_send, may_share):
                self._try(self._find_group, storage_groups.LAG_ALLOWANCE)
                self._test_sharing()
            elif group.nodes == 1:
                self._own = replace(self._own, group=0)
            return gather(group, keys.NODE_DISKS.to(f"measure {path}"), self._to_send)
        finally:
            with contextlib.suppress(OSError):
                within(5, f"clearing {path}", self._cleanup.close)

    @property
    def _to_send(self) -> NodeDisk | None:
        return self._own if self._group.leads_node else None

    def _try(self, action: Callable[[], object], extra: float = 0) -> None:
        """Call `action` on a leader whose file system is not stuck, and keep the first error."""
        if self._group.leads_node and self._own.errno != errno.ETIMEDOUT:
            try:
                within(
                    self._timeout + extra, f"waiting for the file system at {self._path}", action
                )
            except OSError as error:
                if not self._own.error:
                    text = error.strerror or str(error)
                    self._own = replace(self._own, error=text, errno=error.errno)

    def _create(self, path: str) -> int:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._cleanup.callback(os.unlink, path)
        self._cleanup.callback(os.close, descriptor)
        return descriptor

    def _write(self) -> None:
        folder = str(nearest(self._path))
        self._own = replace(self._own, folder=folder)
        room = os.statvfs(folder)
        if room.f_blocks:  # An object store reports no size.
            self._own = replace(self._own, free=room.f_bavail * room.f_frsize)
        # A quota shows only in a real write, and on NFS only at the fsync.
        descriptor = self._create(f"{scratch_path(folder, self._token)}-{self._group.node}")
        with open(descriptor, "wb", closefd=False) as file:
            file.write(os.urandom(_TRIAL_BYTES))
        os.fsync(descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self._own = replace(self._own, locks=Locks.UNSUPPORTED)

    def _find_group(self) -> None:
        assert self._group.job
        # A connection of its own, since this thread may never return.
        groups = storage_groups.measure(Job(self._group.job.config, self._group.rank), self._path)
        self._own = replace(self._own, group=groups.of_node[self._group.node] if groups else None)

    def _test_sharing(self) -> None:
        group = self._group

        def choose(by_rank: dict[int, NodeDisk]) -> dict[int, StorageGroup]:
            return choose_writers({group.node_of(rank): node for rank, node in by_rank.items()})

        step = keys.STORAGE_GROUPS.to(f"look at {self._path}")
        ours = group.gather_scatter(step, self._to_send, choose, leaders_only=True)
        ours = ours or StorageGroup()  # The other ranks only pass the barriers.
        self._own = replace(self._own, group=ours.lowest)
        reads = ours.writer not in (None, group.node)
        locked = f"{scratch_path(ours.folder or '', self._token)}-{ours.writer}"
        late = f"{locked}-late"
        if reads:  # A network file system remembers that a name was missing.
            self._try(lambda: os.path.exists(late))
        group.barrier(f"look for a file in {self._path}")
        if ours.writer == group.node:
            self._try(lambda: self._create(late))
        group.barrier(f"write a file in {self._path}")
        if reads:
            self._try(lambda: self._time_lag(late))
            self._try(lambda: self._try_lock(locked))

    def _time_lag(self, path: str) -> None:
        start = time.monotonic()
        seen = poll(lambda: os.path.exists(path), timeout=min(_LAG_LIMIT, self._timeout / 2))
        self._own = replace(self._own, lag=time.monotonic() - start, lag_exceeded=not seen)

    def _try_lock(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                locks = self._own.locks or Locks.NOT_HELD
            except (BlockingIOError, PermissionError):
                locks = Locks.HELD
            except OSError:
                locks = Locks.UNSUPPORTED
            self._own = replace(self._own, locks=locks)


def summarise(role: Role, nodes: list[NodeDisk]) -> Disk:
    known = [(node.group, node.host) for node in nodes if node.group is not None]
    if len(known) < len(nodes):
        return Disk(role, nodes[0].path, Sharing.UNKNOWN, [], nodes)
    groups = [hosts for _, hosts in sorted(hosts_by(known).items())]
    apart = Sharing.PRIVATE if len(groups) == len(nodes) else Sharing.PARTLY_SHARED
    return Disk(role, nodes[0].path, Sharing.SHARED if len(groups) == 1 else apart, groups, nodes)


def judge(disk: Disk, min_free: float) -> Iterator[Finding]:
    nodes, is_output, (title, setting) = disk.nodes, disk.role == Role.OUTPUT, FOLDERS[disk.role]

    def finding(severity: Severity, text: str, fix: str, hosts: list[str]) -> Finding:
        path = next((node.path for node in nodes if node.host in hosts), disk.path)
        return Finding(severity, "disks", f"{title} {path} {text}", fix, hosts)

    failed = hosts_by(((n.errno, n.error), n.host) for n in nodes if n.error)
    for (number, error), hosts in failed.items():
        where = f"on {listed(hosts)} ({error})"
        if number in (errno.ENOSPC, errno.EDQUOT):
            fix = f"Free space or quota there, or point {setting} at another file system."
            yield finding(PROBLEM, f"is full {where}", fix, hosts)
        elif number == errno.ETIMEDOUT:
            fix = "Have the mount checked. If it is only busy, raise --timeout."
            yield finding(PROBLEM, f"is stuck {where}", fix, hosts)
        else:
            fix = f"Point {setting} at a folder that you can write."
            fix += "" if is_output else " As it is, only what it holds already can be used."
            severity = PROBLEM if is_output else WARNING
            yield finding(severity, f"cannot be written {where}", fix, hosts)

    needed = min_free * 1e9 if is_output else _CACHE_ROOM
    known = ((n.host, n.free) for n in nodes if not n.error and n.free is not None)
    if tight := [(host, free) for host, free in known if free < needed]:
        hosts, free = [host for host, _ in tight], min(free for _, free in tight)
        text = f"has {byte_size(free)} free on {listed(hosts)}, which is under {byte_size(needed)}"
        fix = f"Free space there, or point {setting} at another file system."
        fix += " It needs room for one checkpoint more than the job keeps." if is_output else ""
        yield finding(PROBLEM if is_output else WARNING, text, fix, hosts)

    if late := [n for n in nodes if n.lag_exceeded or (n.lag or 0) >= _NOTICEABLE_LAG]:
        hosts, exceeded = [n.host for n in late], any(n.lag_exceeded for n in late)
        lag = f"{'more than ' if exceeded else ''}{max(n.lag or 0 for n in late):.1f} s"
        fix = (
            "The guards wait up to 65 s for a file, and your own code must wait too before it "
            "reads another node's. On NFS, the mount option lookupcache=positive ends this lag."
        )
        text = f"shows a new file {lag} late on {listed(hosts)}"
        yield finding(WARNING if exceeded else NOTE, text, fix, hosts)

    for state, text in (
        (Locks.NOT_HELD, "has file locks that do not hold across nodes, as seen on"),
        (Locks.UNSUPPORTED, "has no file locks on"),
    ):
        if hosts := [node.host for node in nodes if node.locks == state]:
            fix = (
                "Checkpoints need none. Do not rely on a lock there in your own code."
                if is_output
                else f"Download and map inside main_process_first, or point {setting} at a disk "
                "of the node. Lustre needs the mount option flock, and NFS local_lock=none."
            )
            yield finding(NOTE if is_output else WARNING, f"{text} {listed(hosts)}", fix, hosts)

    if disk.sharing in (Sharing.PRIVATE, Sharing.PARTLY_SHARED):
        fix = (
            "Checkpoints are copied between the file systems. If the next job may get other "
            "nodes, or these are wiped, use a shared folder."
            if is_output
            else f"Each downloads its own copy. For one copy, point {setting} at a shared one."
        )
        yield finding(NOTE, f"is {disk.sharing}: {len(disk.groups)} disks", fix, [])
