"""On rank 0: which disk keeps each file of a checkpoint, and which node answers for it.

A checkpoint has files for each rank. If every node or disk dealt with all of them, a save would
grow with the square of the job. So a few do, and the others deal with their own ranks' files.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from launch_safe.checkpoint import layouts, transfer
from launch_safe.distributed.group import Group

FEW = 8
_MOST_UNOWNED = 64  # files of no known rank that each node of a large job looks at

Sizes = dict[str, int]


class Copies:
    """The transfers that give each site what its ranks will read.

    A ZeRO shard goes to its rank's site alone. A random state also goes to the first few sites, so
    that it outlasts its node. Any rank may read any other file.
    """

    def __init__(self, team: Group, site_of: Sequence[int], held: dict[int, Sizes]) -> None:
        """`held`: each site's files, updated to what it will have."""
        every = {name: size for files in held.values() for name, size in files.items()}
        readers = layouts.sole_readers(every, team.size)
        self._seeded = {name: layouts.rank_of(name) or 0 for name in every if layouts.is_rng(name)}

        def sites(ranks: Mapping[str, int]) -> dict[str, int]:
            return {n: site_of[team.node_of(r if r < team.size else 0)] for n, r in ranks.items()}

        self._held, self._first = held, sorted(held)[:FEW]
        self._shards = {name: every[name] for name in readers}
        self.transfers = transfer.plan(held, sites(readers), sites(self._seeded), FEW)
        self.orders = transfer.orders(self.transfers, list(held))

    def elsewhere(self, site: int) -> tuple[Sizes, dict[str, Any]]:
        """What a site's manifest says of the files that it lacks: some by name, and two counts."""
        files, named = self._held[site], {}
        if site in self._first:
            named = {name: size for name, size in self._shards.items() if name not in files}
        shards, seeded = (sum(n in kind for n in files) for kind in (self._shards, self._seeded))
        return named, {
            "unlisted_shards": len(self._shards) - shards - len(named),
            "unlisted_random_states": len(self._seeded) - seeded,
        }


def listers(site_of: Sequence[int]) -> set[int]:
    """The nodes that list the staging folder. A lagging disk may hide a file from some of them."""
    seen: Counter[int] = Counter()
    found = set()
    for node, site in enumerate(site_of):
        seen[site] += 1
        if seen[site] <= FEW:
            found.add(node)
    return found


def views(team: Group, site_of: Sequence[int], held: Mapping[int, Sizes]) -> dict[int, Sizes]:
    """The files that each node without a writer must come to see."""
    most = None if team.nodes <= FEW else _MOST_UNOWNED
    return {
        node: {**dict(itertools.islice(unowned.items(), most)), **own}
        for node, own, unowned in _by_node(team, site_of, held)
    }


def flushes(
    team: Group, site_of: Sequence[int], listed: Mapping[int, Sizes]
) -> dict[int, tuple[list[str], bool]]:
    """What each node without a writer may have written, and whether there is more than that.

    Upstream writes a rank's random state last. A node is left out if that, or any other file that
    each rank should have, does not show yet: only its own listing can be trusted then.
    """
    counts = Counter(rank for files in listed.values() for rank in layouts.writers(files).values())
    del counts[None]
    expected = max(counts.values(), default=1)
    late = {team.node_of(rank) for rank in range(team.size) if counts[rank] < expected}
    return {
        node: ([*own], True) if len(unowned) > _MOST_UNOWNED else ([*own, *unowned], False)
        for node, own, unowned in _by_node(team, site_of, listed)
        if node not in late
    }


def _by_node(
    team: Group, site_of: Sequence[int], held: Mapping[int, Sizes]
) -> Iterator[tuple[int, Sizes, Sizes]]:
    """Out of what its site holds: a node's own ranks' files, and those of no known rank."""
    own: dict[int, Sizes] = {node: {} for node, site in enumerate(site_of) if node != site}
    unowned: dict[int, Sizes] = {site_of[node]: {} for node in own}
    for site in unowned:
        writers = layouts.writers(held[site])
        for name in sorted(held[site], key=layouts.is_essential, reverse=True):
            if (rank := writers[name]) is None or rank >= team.size:
                unowned[site][name] = held[site][name]
            elif (node := team.node_of(rank)) in own and site_of[node] == site:
                own[node][name] = held[site][name]
    return ((node, files, unowned[site_of[node]]) for node, files in own.items())
