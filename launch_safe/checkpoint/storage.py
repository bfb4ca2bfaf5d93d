"""Storage groups: which nodes see the same files at a path.

Any one rank may ask, and the launchers answer, so asking is never a collective. Each node
writes an empty file with a fresh name, looks for the others' once all are written, and removes
its own before the answer is given. A name that was never looked up cannot be in a network file
system's cache of missing files. No folder is made: the nearest one that exists is measured.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from launch_safe.checkpoint import mounts
from launch_safe.coordination.job import Job
from launch_safe.coordination.store import Store, poll

# How long a node on a network file system goes on looking for the first node's file.
LAG_ALLOWANCE = 10.0
_PREFIX = ".launch-safe-probe-"


@dataclass(frozen=True)
class Groups:
    """For each node, the lowest node that shares the path with it."""

    of_node: tuple[int, ...]

    @property
    def count(self) -> int:
        return len(set(self.of_node))

    @property
    def kind(self) -> str:
        if self.count == 1:
            return "shared"
        return "private" if self.count == len(self.of_node) else "partly shared"


def _key(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()


def ask(job: Job, path: str | os.PathLike[str]) -> Groups | None:
    """The groups at `path`, or None where no node can write. Each path is measured once."""
    if job.ticket.nodes == 1:
        return Groups((0,))
    path = os.path.abspath(path)
    storage = job.root.under("storage")
    probe = storage.under(_key(path))
    if probe.first_to("ask"):
        storage.set(f"request/{storage.add('requests')}", [path, secrets.token_hex(8)])

    def answered() -> bool:
        job.check_alive(f"measuring the disk at {path}")
        return probe.has("answer")

    def remind(waited: float) -> None:
        silent = (r for node, r in enumerate(job.leaders()) if not probe.has(f"saw/{node}"))
        job.say_once(
            f"the disk at {path} has not answered on {job.describe(silent)} for {waited:.0f} s",
            topic=f"{path} {waited // 30}",
        )

    poll(answered, remind)
    answer = probe.fetch("answer")["groups"]
    if answer is None:
        return None
    # The two usual answers are sent as one word, so that a rank's share does not grow.
    nodes = job.ticket.nodes
    usual = {"shared": [0] * nodes, "private": range(nodes)}
    return Groups(tuple(usual[answer] if isinstance(answer, str) else answer))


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
    # The folder may be new, and hidden on some nodes. So all nodes also use the ancestor that
    # the least informed of them sees, as long as it is on the same disk.
    nearest = next(p for p in (path, *path.parents) if os.path.isdir(p))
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
        patient = node != 0 and any(mounts.may_lag(str(folder)) for folder in folders)
        sees_first = poll(
            lambda: any(os.path.exists(folder / f"{prefix}0") for folder in folders),
            timeout=LAG_ALLOWANCE if patient else 0,
        )
        probe.set(f"saw/{node}", 0 if sees_first else min(_listed(folders, prefix), default=node))
        _meet(probe, "seen", nodes)
    finally:
        for file in written:
            with contextlib.suppress(OSError):
                file.unlink()
    if probe.add("cleaned") == nodes:
        groups = Groups(_join(probe.fetch_all(f"saw/{n}" for n in range(nodes))))
        answer = groups.of_node if groups.kind == "partly shared" else groups.kind
        probe.set("answer", {"groups": answer if probe.has("writable") else None})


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


def _listed(folders: Iterable[Path], prefix: str) -> list[int]:
    names: list[str] = []
    for folder in folders:
        with contextlib.suppress(OSError):
            names += os.listdir(folder)
    return [int(name[len(prefix) :]) for name in names if name.startswith(prefix)]


def _join(saw: list[int]) -> tuple[int, ...]:
    """Two nodes are in one group if either saw the other."""
    parent = list(range(len(saw)))

    def root(node: int) -> int:
        while parent[node] != node:
            node = parent[node]
        return node

    for node, other in enumerate(saw):
        low, high = sorted((root(node), root(other)))
        parent[high] = low
    return tuple(map(root, range(len(saw))))
