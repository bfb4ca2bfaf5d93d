"""Measures storage groups, the nodes that see the same files at a path, and chooses their writers.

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

from launch_safe.checkpoint.placement import Planner
from launch_safe.distributed.group import Group
from launch_safe.distributed.job import Job
from launch_safe.distributed.store import Store, StoreError
from launch_safe.protocol import checkpoint as keys
from launch_safe.protocol.checkpoint import FolderChoice, ProbeRequest, ProbeView
from launch_safe.util import fs
from launch_safe.util.messages import counted
from launch_safe.util.paths import absolute
from launch_safe.util.polling import poll

# How long a node on a network file system keeps looking for the first node's file.
LAG_ALLOWANCE = 10.0
# The same on a mount that may hide files. Giving up early there cannot give a wrong answer.
_SHORT_ALLOWANCE = 2.0
_PREFIX = ".launch-safe-probe-"
_FEW = 8


@dataclass(frozen=True)
class StorageGroups:
    count: int
    kind: str  # shared, private or partly shared
    # The lowest node that shares the path with a node: for the asker's, and on rank 0 for all.
    of_node: dict[int, int]


@dataclass(frozen=True)
class Location:
    """Where this rank's checkpoints go, and who writes them."""

    folder: Path  # spelled as the script spelled it, unless it is another rank's
    writers: int  # one for each storage group, or for each host if the script wants that
    writes: bool  # this rank is one of them
    writer_of: tuple[int, ...] = ()  # on rank 0 alone: for each node, the node of its writer
    # False if measuring could not tell which nodes share the folder. They then have one writer,
    # but may not see each other's files, so a save there must be left to upstream.
    known: bool = True

    def planner(self, group: Group) -> Planner:
        return Planner(group.job.nodes_of_ranks if group.job else [0], self.writer_of)


def locate(
    group: Group, folder: str | os.PathLike[str], per_host: bool = False, quiet: bool = False
) -> Location:
    """Agree on the folder. All ranks call it. `per_host`: nodes may name different ones."""
    own, job = absolute(folder), group.job
    writer_of: list[int] = []

    def decide(given: dict[int, str]) -> dict[int, FolderChoice]:
        paths = {group.node_of(rank): given[rank] for rank in sorted(given, reverse=True)}
        groups = measure(job, paths[0]) if job else None
        known = bool(groups) or not (job and _probe_keys(job.root, paths[0]).has(keys.PROBE_DOUBT))
        firsts: dict[tuple[int, str], int] = {}
        for node in range(group.nodes):
            place = groups.of_node[node] if groups else 0, paths[node] if per_host else ""
            writer_of.append(firsts.setdefault(place, node))
        used = {rank: paths[writer_of[group.node_of(rank)]] for rank in given}
        moved = sorted(rank for rank in given if given[rank] != used[rank])
        if moved and not quiet:
            group.say_once(
                f"warning: {counted(len(moved), 'rank')} named another output folder, such as "
                f"{given[moved[0]]}. Checkpoints go to {used[moved[0]]}.",
                topic="folders differ",
            )
        elif not per_host and not quiet and len(set(paths.values())) > 1:
            group.say_once(
                f"warning: the nodes name different output folders, such as {paths[0]} and "
                f"{next(path for path in paths.values() if path != paths[0])}. Each file system "
                "keeps its checkpoints in its own.",
                topic="folders differ",
            )
        return {n: FolderChoice(paths[w], w, len(firsts), known) for n, w in enumerate(writer_of)}

    choice = group.gather_scatter(keys.CHOOSE_FOLDER, own, decide)
    assert choice
    path = Path(folder if choice.path == own else choice.path)
    writes = group.leads_node and choice.writer == group.node
    return Location(path, choice.writers, writes, tuple(writer_of), choice.known)


def _probe_keys(store: Store, path: str) -> Store:
    digest = hashlib.sha256(os.fsencode(path)).hexdigest()
    return store.under(keys.STORAGE).under(keys.PROBE.of(digest))


def measure(job: Job, path: str | os.PathLike[str], warn: bool = True) -> StorageGroups | None:
    """Return the groups at `path`; None if they are unknown, or no node can write there.

    Any rank may call it alone, and each path is measured once. `warn`: say what unknown groups
    mean for saves to `path`.
    """
    if job.config.nodes == 1:
        return StorageGroups(1, "shared", {0: 0})
    path = absolute(path)
    storage, probe = job.root.under(keys.STORAGE), _probe_keys(job.root, path)
    if probe.is_first(keys.PROBE_ASKED):
        request = keys.PROBE_REQUEST.of(storage.add(keys.PROBE_COUNT))
        storage.set(request, ProbeRequest(path, secrets.token_hex(8)))

    def reminder(waited: float) -> str:
        late = (r for n, r in enumerate(job.leaders()) if not probe.has(keys.PROBE_VIEW.of(n)))
        whom = job.describe(late)
        return f"the file system at {path} has not answered on {whom} for {waited:.0f} s"

    activity = f"measuring the file system at {path}"
    job.wait(activity, probe, lambda: probe.has(keys.STORAGE_GROUP_COUNT), reminder)
    if not (count := probe.fetch(keys.STORAGE_GROUP_COUNT)):
        if warn and (doubt := probe.get(keys.PROBE_DOUBT)):
            job.say_once(
                f"warning: cannot tell whether the nodes share {path}: {job.host_of(doubt.node)} "
                f"sees no other node's new file there, but its {doubt.mount_type} mount at "
                f"{doubt.mount_point} may show files late. Saves there are left as under "
                "accelerate launch: save_on_each_node stays as the script set it, a crash can "
                "leave half a checkpoint, and a requeued job resumes from one only with --resume "
                "or if the script asks. For guarded checkpoints, save to another file system.",
                doubt.mount_point,
            )
        return None
    kind = "shared" if count == 1 else "private" if count == job.config.nodes else "partly shared"
    nodes = range(job.config.nodes) if job.rank == 0 else [job.config.node]
    groups = probe.fetch_all([keys.STORAGE_GROUP.of(node) for node in nodes])
    return StorageGroups(count, kind, dict(zip(nodes, groups)))


def serve(store: Store, node: int, nodes: int) -> None:
    """Answer requests until the store closes. One launcher on each node runs this."""
    for number in itertools.count(1):
        request = _next_request(store.under(keys.STORAGE), number)
        if not request.token.isalnum():
            raise ValueError("a storage request is malformed")
        prefix = f"{_PREFIX}{request.token}-"
        _probe(_probe_keys(store, request.path), Path(request.path), prefix, node, nodes)


def _next_request(storage: Store, number: int) -> ProbeRequest:
    while True:
        try:
            return storage.fetch(keys.PROBE_REQUEST.of(number))
        except StoreError:
            storage.has(keys.PROBE_COUNT)  # Raises if the store is gone; else a day has passed.


def _probe(probe: Store, path: Path, prefix: str, node: int, nodes: int) -> None:
    fs.refresh_names(path)  # Another node may have made or replaced one of its folders.
    # The folder may be new, and still hidden on some nodes. So all nodes also use the ancestor
    # that the least informed of them sees, as long as it is on the same file system.
    nearest = next(p for p in (path, *path.parents) if os.path.isdir(p))
    mount = fs.mount_of(str(nearest))
    if mount.may_hide_files:
        # Fill its cache before any node writes, or the answer would depend on who comes first.
        os.path.lexists(nearest / prefix)
    probe.set(keys.PROBE_DEPTH.of(len(nearest.parts)), True)
    probe.barrier(keys.PROBE_BARRIER.of("looked"), nodes)
    depth = next(d for d in range(len(nearest.parts) + 1) if probe.has(keys.PROBE_DEPTH.of(d)))
    folders = {nearest, _ancestor_on_same_mount(nearest, depth)}
    written = []
    for file in (folder / f"{prefix}{node}" for folder in folders):
        with contextlib.suppress(OSError):
            file.touch(exist_ok=False)
            written.append(file)
    try:
        if written:
            probe.set(keys.PROBE_WRITABLE, True)
        probe.barrier(keys.PROBE_BARRIER.of("written"), nodes)
        allowance = _SHORT_ALLOWANCE if mount.may_hide_files else LAG_ALLOWANCE
        sees_first = poll(
            lambda: any(os.path.exists(folder / f"{prefix}0") for folder in folders),
            timeout=0 if node == 0 or mount.is_local else allowance,
        )
        seen = [0] if sees_first else _neighbours(probe, folders, prefix)
        probe.set(keys.PROBE_VIEW.of(node), ProbeView(node, seen, *mount))
        probe.barrier(keys.PROBE_BARRIER.of("seen"), nodes)
    finally:
        for file in written:
            with contextlib.suppress(OSError):
                file.unlink()
    if probe.add(keys.PROBE_CLEANED) == nodes:
        count = _publish_groups(probe, nodes) if probe.has(keys.PROBE_WRITABLE) else 0
        probe.set(keys.STORAGE_GROUP_COUNT, count)


def _publish_groups(probe: Store, nodes: int) -> int:
    """Publish each node's group, and return the number of groups; 0 if they are unknown."""
    views = probe.fetch_all([keys.PROBE_VIEW.of(node) for node in range(nodes)])
    groups = _join([view.seen for view in views])
    sizes = Counter(groups)
    for view, group in zip(views, groups):
        if sizes[group] == 1 and fs.Mount(view.mount_point, view.mount_type).may_hide_files:
            probe.set(keys.PROBE_DOUBT, view)
            return 0
    for node, group in enumerate(groups):
        probe.set(keys.STORAGE_GROUP.of(node), group)
    return len(sizes)


def _ancestor_on_same_mount(folder: Path, depth: int) -> Path:
    ancestor = Path(*folder.parts[:depth])
    with contextlib.suppress(OSError):
        if ancestor.stat().st_dev == folder.stat().st_dev:
            return ancestor
    return folder


def _neighbours(probe: Store, folders: Iterable[Path], prefix: str) -> list[int]:
    """List nodes whose files this one sees.

    A few are enough to join its group. Of the nodes that find the same lowest one, the first reads
    on to the end, so a group stays whole in whatever order each node is given the names.
    """
    seen: set[int] = set()
    for folder in folders:
        listed = _listed(folder, prefix)
        few = list(itertools.islice(listed, _FEW))
        seen.update(few)
        if len(few) == _FEW and probe.is_first(keys.PROBE_LISTER.of(len(folder.parts), min(few))):
            seen.update(listed)
    return sorted(seen)


def _listed(folder: Path, prefix: str) -> Iterator[int]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(prefix):
                yield int(entry.name[len(prefix) :])


def _join(saw: list[list[int]]) -> list[int]:
    """Return the lowest node of each node's group, by union-find over who saw whom."""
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
