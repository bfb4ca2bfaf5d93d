"""Storage groups: which nodes see the same files at a path.

Any one rank may ask, and the launchers answer, so asking is never a collective. Each node
writes an empty file with a fresh name, looks for the others' once all are written, and removes
its own before the answer is given. A name that was never looked up cannot be in a network file
system's cache of missing files. No folder is made: the nearest one that exists is measured.

Seeing another node's file proves that the path is shared. Not seeing one proves nothing on a mount
that answers from a cached listing or uploads late, so there the groups are unknown.

Where each node's copy of a folder is, and which rank writes it.

A site is one real folder: a storage group's, or one host's if the script wants one per host.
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
from typing import Any

from launch_safe.distributed.group import Group, PerNode
from launch_safe.distributed.job import Job
from launch_safe.distributed.store import Store, StoreError
from launch_safe.protocol import checkpoint as keys
from launch_safe.protocol.checkpoint import ProbeRequest, ProbeView
from launch_safe.util import fs
from launch_safe.util.messages import counted
from launch_safe.util.paths import absolute
from launch_safe.util.polling import poll

# How long a node on a network file system goes on looking for the first node's file.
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
        return f"the disk at {path} has not answered on {job.describe(late)} for {waited:.0f} s"

    activity = f"measuring the disk at {path}"
    job.wait(activity, probe, lambda: probe.has(keys.STORAGE_GROUP_COUNT), reminder)
    if not (count := probe.fetch(keys.STORAGE_GROUP_COUNT)):
        if warn and (doubt := probe.get(keys.PROBE_DOUBT)):
            job.say_once(_unknown(path, job.host_of(doubt.node), doubt), doubt.mount_point)
        return None
    kind = "shared" if count == 1 else "private" if count == job.config.nodes else "partly shared"
    nodes = range(job.config.nodes) if job.rank == 0 else [job.config.node]
    groups = probe.fetch_all([keys.STORAGE_GROUP.of(node) for node in nodes])
    return StorageGroups(count, kind, dict(zip(nodes, groups)))


def is_unknown(job: Job, path: str | os.PathLike[str]) -> bool:
    """Return whether `measure` has given None because it could not tell."""
    return _probe_keys(job.root, absolute(path)).has(keys.PROBE_DOUBT)


def _unknown(path: str, host: str, view: ProbeView) -> str:
    return (
        f"warning: cannot tell whether the nodes share {path}: {host} sees no other node's new "
        f"file there, but its {view.mount_type} mount at {view.mount_point} may show files late. "
        "Saves there are left as under accelerate launch: save_on_each_node stays as the script "
        "set it, a crash can leave half a checkpoint, and a requeued job goes on from one only "
        "with --resume or if the script asks. For guarded checkpoints, save to another disk."
    )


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
    folders = {nearest, _ancestor_on_same_disk(nearest, depth)}
    written = [folder / f"{prefix}{node}" for folder in folders]
    written = [file for file in written if _touch(file)]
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
        if len(few) == _FEW and probe.is_first(keys.PROBE_LISTER.of(len(folder.parts), min(few))):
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


@dataclass(frozen=True)
class Location:
    folder: Path  # spelled as the script spelled it, unless it is another rank's
    site: int  # its number is that of its first node
    sites: int
    writes: bool  # this rank is the site's writer
    of_node: tuple[int, ...] = ()  # every node's site; on rank 0 alone
    # False if measuring could not tell which nodes share the folder. They then count as one site,
    # but may not see each other's files, so a save there must be left to upstream.
    known: bool = True


def locate(
    team: Group, folder: str | os.PathLike[str], per_host: bool = False, quiet: bool = False
) -> Location:
    """All ranks call it. `per_host`: nodes that name different folders mean to."""
    own = absolute(folder)
    of_node: list[int] = []

    def decide(given: dict[int, Any]) -> PerNode:
        paths = {team.node_of(rank): given[rank] for rank in sorted(given, reverse=True)}
        groups = measure(team.job, paths[0]) if team.job else None
        known = bool(groups) or not (team.job and is_unknown(team.job, paths[0]))
        group_of = groups.of_node if groups else dict.fromkeys(range(team.nodes), 0)
        firsts: dict[tuple[int, str], int] = {}
        for node, group in group_of.items():
            of_node.append(firsts.setdefault((group, paths[node] if per_host else ""), node))
        moved = [r for r, path in given.items() if path != paths[of_node[team.node_of(r)]]]
        if moved and not quiet:
            used = paths[of_node[team.node_of(min(moved))]]
            team.say_once(
                f"warning: {counted(len(moved), 'rank')} named another output folder, such as "
                f"{given[min(moved)]}. Checkpoints go to {used}.",
                topic="folders differ",
            )
        elif not per_host and not quiet and len(set(paths.values())) > 1:
            team.say_once(
                f"warning: the nodes name different output folders, such as {paths[0]} and "
                f"{next(path for path in paths.values() if path != paths[0])}. Each disk keeps "
                "its checkpoints in its own.",
                topic="folders differ",
            )
        return PerNode({n: [paths[s], s, len(firsts), known] for n, s in enumerate(of_node)})

    path, site, sites, known = team.exchange("choose the folder", own, decide)
    writes = team.leads_node and site == team.node
    return Location(
        Path(folder if path == own else path), site, sites, writes, tuple(of_node), known
    )
