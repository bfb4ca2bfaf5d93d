"""Storage groups: which nodes see the same files at a path.

Any one rank may ask, and the launchers answer, so asking is never a collective. Each node
writes an empty file with a fresh name, looks for the others' once all are written, and removes
its own before the answer is given. A name that was never looked up cannot be in a network file
system's cache of missing files. No folder is made: the nearest one that exists is measured.

Seeing another node's file proves that the path is shared. Not seeing one proves nothing on a mount
that answers from a cached listing or uploads late, so there the groups are unknown.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from launch_safe.checkpoint import disk, mounts
from launch_safe.coordination.job import Job
from launch_safe.coordination.store import Store
from launch_safe.coordination.waiting import poll
from launch_safe.messages import say
from launch_safe.paths import absolute

# How long a node on a network file system goes on looking for the first node's file.
LAG_ALLOWANCE = 10.0
# The same on a mount that may hide files. Giving up early there cannot give a wrong answer.
_SHORT_ALLOWANCE = 2.0
_PREFIX = ".launch-safe-probe-"
_FEW = 8


@dataclass(frozen=True)
class Groups:
    count: int
    kind: str  # shared, private or partly shared
    # The lowest node that shares the path with a node: for the asker's, and on rank 0 for all.
    of_node: dict[int, int]


def _key(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()


def ask(job: Job, path: str | os.PathLike[str], warn: bool = True) -> Groups | None:
    """The groups at `path`; None if they are unknown, or no node can write there.

    Each path is measured once. `warn`: say what unknown groups mean for saves to `path`.
    """
    if job.ticket.nodes == 1:
        return Groups(1, "shared", {0: 0})
    path = absolute(path)
    storage = job.root.under("storage")
    probe = storage.under(_key(path))
    if probe.first_to("ask"):
        storage.set(f"request/{storage.add('requests')}", [path, secrets.token_hex(8)])

    def remind(waited: float) -> None:
        if probe.first_to_remind():
            silent = (r for node, r in enumerate(job.leaders()) if not probe.has(f"saw/{node}"))
            say(f"the disk at {path} has not answered on {job.describe(silent)} for {waited:.0f} s")

    job.wait(
        lambda: probe.has("answer"),
        lambda: job.check_alive(f"measuring the disk at {path}"),
        remind,
    )
    if not (count := probe.fetch("answer")):
        if warn and (doubt := probe.get("doubt")):
            node, mount = doubt[0], mounts.Mount(*doubt[1])
            job.say_once(_unknown(path, job.host_of(node), mount), f"unknown disk {mount.point}")
        return None
    kind = "shared" if count == 1 else "private" if count == job.ticket.nodes else "partly shared"
    nodes = range(job.ticket.nodes) if job.rank == 0 else [job.ticket.node]
    return Groups(count, kind, dict(zip(nodes, probe.fetch_all(f"group/{n}" for n in nodes))))


def is_unknown(job: Job, path: str | os.PathLike[str]) -> bool:
    """After `ask` has returned None: whether that is because measuring could not tell."""
    return job.root.under("storage").under(_key(absolute(path))).has("doubt")


def _unknown(path: str, host: str, mount: mounts.Mount) -> str:
    return (
        f"warning: cannot tell whether the nodes share {path}: {host} sees no other node's new "
        f"file there, but its {mount.type} mount at {mount.point} may show files late. Saves "
        "there are left as under accelerate launch: save_on_each_node stays as the script set it, "
        "a crash can leave half a checkpoint, and a requeued job goes on from one only with "
        "--resume or if the script asks. For guarded checkpoints, save to another disk."
    )


def serve(store: Store, node: int, nodes: int) -> None:
    """Answer requests until the store closes. One launcher on each node runs this."""
    storage = store.under("storage")
    number = 1
    while True:
        path, token = _next_request(storage, number)
        if not token.isalnum():
            raise ValueError("a storage request is malformed")
        _measure(storage.under(_key(path)), Path(path), f"{_PREFIX}{token}-", node, nodes)
        number += 1


def _next_request(storage: Store, number: int) -> list[str]:
    while True:
        try:
            return storage.fetch(f"request/{number}")
        except RuntimeError:
            storage.has("requests")  # Raises if the store is gone; else a quiet day has passed.


def _measure(probe: Store, path: Path, prefix: str, node: int, nodes: int) -> None:
    disk.refresh_names(path)  # Another node may have made or replaced one of its folders.
    # The folder may be new, and still hidden on some nodes. So all nodes also use the ancestor
    # that the least informed of them sees, as long as it is on the same disk.
    nearest = next(p for p in (path, *path.parents) if os.path.isdir(p))
    mount = mounts.holding(str(nearest))
    if mount.may_hide_files:
        # Fill its cache before any node writes, or the answer would depend on who comes first.
        os.path.lexists(nearest / prefix)
    probe.set(f"depth/{len(nearest.parts)}")
    _meet(probe, "looked", nodes)
    depth = next(d for d in range(len(nearest.parts) + 1) if probe.has(f"depth/{d}"))
    folders = {nearest, _ancestor_on_same_disk(nearest, depth)}

    written = [folder / f"{prefix}{node}" for folder in folders]
    written = [file for file in written if _touch(file)]
    try:
        if written:
            probe.set("writable")
        _meet(probe, "written", nodes)
        allowance = _SHORT_ALLOWANCE if mount.may_hide_files else LAG_ALLOWANCE
        sees_first = poll(
            lambda: any(os.path.exists(folder / f"{prefix}0") for folder in folders),
            timeout=0 if node == 0 or mount.is_local else allowance,
        )
        seen = [0] if sees_first else _neighbours(probe, folders, prefix)
        probe.set(f"saw/{node}", [seen, mount])
        _meet(probe, "seen", nodes)
    finally:
        for file in written:
            with contextlib.suppress(OSError):
                file.unlink()
    if probe.add("cleaned") == nodes:
        probe.set("answer", _conclude(probe, nodes) if probe.has("writable") else 0)


def _conclude(probe: Store, nodes: int) -> int:
    """Publish each node's group, and return the number of groups; 0 if they are unknown."""
    reports = probe.fetch_all(f"saw/{n}" for n in range(nodes))
    groups = _join([seen for seen, _ in reports])
    sizes = Counter(groups)
    for node, (_, mount) in enumerate(reports):
        if sizes[groups[node]] == 1 and mounts.Mount(*mount).may_hide_files:
            probe.set("doubt", [node, mount])
            return 0
    for node, group in enumerate(groups):
        probe.set(f"group/{node}", group)
    return len(sizes)


def _meet(probe: Store, name: str, nodes: int) -> None:
    probe.arrive(name, nodes)
    probe.fetch(name)


def _ancestor_on_same_disk(folder: Path, depth: int) -> Path:
    ancestor = Path(*folder.parts[:depth])
    with contextlib.suppress(OSError):
        if ancestor.stat().st_dev == folder.stat().st_dev:
            return ancestor
    return folder


def _touch(file: Path) -> bool:
    try:
        file.touch(exist_ok=False)
    except OSError:
        return False
    return True


def _neighbours(probe: Store, folders: Iterable[Path], prefix: str) -> list[int]:
    """Nodes whose files this one sees.

    A few tie it to its group. Of the nodes that find the same lowest one, the first reads on to
    the end, so a group stays whole in whatever order each node is given the names.
    """
    seen: set[int] = set()
    for folder in folders:
        listed = _listed(folder, prefix)
        few = list(itertools.islice(listed, _FEW))
        seen.update(few)
        if len(few) == _FEW and probe.first_to(f"list {len(folder.parts)} from {min(few)}"):
            seen.update(listed)
    return sorted(seen)


def _listed(folder: Path, prefix: str) -> Iterator[int]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(prefix):
                yield int(entry.name[len(prefix) :])


def _join(saw: list[list[int]]) -> list[int]:
    """The lowest node of each node's group. Two nodes are in one if either saw the other."""
    parent = list(range(len(saw)))

    def root(node: int) -> int:
        while parent[node] != node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    for node, others in enumerate(saw):
        for other in others:
            low, high = sorted((root(node), root(other)))
            parent[high] = low
    return [root(node) for node in range(len(saw))]
