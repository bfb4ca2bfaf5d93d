"""Plans which storage group keeps each file of a checkpoint. Pure functions, run on rank 0.

A checkpoint has files for each rank. If every node dealt with all of them, a save would grow with
the square of the job. So a few do, and the others deal with their own ranks' files.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from launch_safe.checkpoint import layouts
from launch_safe.checkpoint.layouts.base import Role
from launch_safe.protocol.checkpoint import NodePlan, Sizes, SyncPlan, Transfer

FEW = 8
_MOST_UNOWNED = 64  # files of no known rank that each node of a large job looks at


@dataclass(frozen=True)
class Planner:
    node_of: Sequence[int]  # each rank's node
    writer_of: Sequence[int]  # for each node, the node that writes for its storage group

    def by_writer(self, reports: Mapping[int, Sizes]) -> dict[int, Sizes]:
        """Merge what ranks have seen into what each storage group holds."""
        held: dict[int, Sizes] = {writer: {} for writer in self.writer_of}
        for rank, sizes in reports.items():
            merged = held[self.writer_of[self.node_of[rank]]]
            for name, size in sizes.items():
                merged[name] = max(size, merged.get(name, 0))  # A stale view shows too little.
        return held

    def plan(self, held: Mapping[int, Sizes], copies: int = 0) -> dict[int, NodePlan]:
        """Plan each node's part in giving each storage group what its ranks will read.

        A shard goes to its rank's group, which then offers it to `copies` others. An RNG state or
        a data position also goes to the first few groups, so that it outlasts its node. Any rank
        may read any other file.
        """
        after = {writer: dict(sizes) for writer, sizes in held.items()}
        every = {name: size for sizes in held.values() for name, size in sizes.items()}
        ranks = len(self.node_of)
        readers = {n: r for each in layouts.ALL for n, r in each.sole_readers(every, ranks).items()}
        rng = set(layouts.with_role(every, Role.RNG))
        of_ranks = layouts.writers(layouts.with_role(every, Role.RNG | Role.POSITION))
        homes = self._writers(readers)
        transfers = plan_transfers(after, homes, self._writers(of_ranks), FEW)
        uncopied = None
        if copies and len(after) > 1:
            obstacles = (each.cannot_move(every, readers, ranks) for each in layouts.ALL)
            uncopied = next(filter(None, obstacles), None)
        first = 1 + max((each[-1].number for each in transfers.values() if each), default=-1)
        offers = plan_copies(after, homes, 0 if uncopied else copies, first)

        plans = {}
        for place, writer in enumerate(sorted(after)):
            own = after[writer]
            named = {n: every[n] for n in readers if n not in own} if place < FEW else {}
            named.update(i for t in offers[writer] if t.target == writer for i in t.files.items())
            unlisted_shards = len(readers) - sum(n in readers for n in own) - len(named)
            unlisted_rng = len(rng) - sum(n in rng for n in own)
            lacking = named, unlisted_shards, unlisted_rng
            plans[writer] = NodePlan(own, transfers[writer], *lacking, offers[writer], uncopied)
        most = None if len(self.writer_of) <= FEW else _MOST_UNOWNED
        for node, own, unowned in self._other_nodes(after):
            plans[node] = NodePlan({**dict(itertools.islice(unowned.items(), most)), **own})
        return plans

    def listers(self) -> set[int]:
        """Choose the nodes that list the staging. A lagging mount may hide a file from some."""
        seen: Counter[int] = Counter()
        found = set()
        for node, writer in enumerate(self.writer_of):
            seen[writer] += 1
            if seen[writer] <= FEW:
                found.add(node)
        return found

    def plan_syncs(self, listings: Mapping[int, list[str]]) -> dict[int, SyncPlan]:
        """Tell each node without a writer what it may have written, from the listers' lists.

        Upstream writes a rank's RNG state last. A node is left out if that, or any other file that
        each rank should have, does not show yet: only its own listing can be trusted then.
        """
        held = self.by_writer({rank: dict.fromkeys(names, 0) for rank, names in listings.items()})
        counts = Counter(
            rank for names in held.values() for rank in layouts.writers(names).values()
        )
        del counts[None]
        expected = max(counts.values(), default=1)
        late = {node for rank, node in enumerate(self.node_of) if counts[rank] < expected}
        plans = {}
        for node, own, unowned in self._other_nodes(held):
            if node not in late:
                too_many = len(unowned) > _MOST_UNOWNED
                plans[node] = SyncPlan([*own] if too_many else [*own, *unowned], too_many)
        return plans

    def _writers(self, ranks: Mapping[str, int | None]) -> dict[str, int]:
        """Map each file to its rank's writer, or to rank 0's if this job has no such rank."""
        return {
            name: self.writer_of[self.node_of[rank if rank and rank < len(self.node_of) else 0]]
            for name, rank in ranks.items()
        }

    def _other_nodes(self, held: Mapping[int, Sizes]) -> Iterator[tuple[int, Sizes, Sizes]]:
        """Yield each node without a writer, its own ranks' files, and those of no known rank."""
        writer_of = self.writer_of
        own: dict[int, Sizes] = {node: {} for node, w in enumerate(writer_of) if node != w}
        unowned: dict[int, Sizes] = {writer_of[node]: {} for node in own}
        for writer in unowned:
            ranks = layouts.writers(held[writer])
            for name in sorted(ranks, key=lambda name: not layouts.has_role(name, Role.ESSENTIAL)):
                if (rank := ranks[name]) is None or rank >= len(self.node_of):
                    unowned[writer][name] = held[writer][name]
                elif (node := self.node_of[rank]) in own and writer_of[node] == writer:
                    own[node][name] = held[writer][name]
        return ((node, sizes, unowned[writer_of[node]]) for node, sizes in own.items())


def plan_transfers(
    held: dict[int, Sizes], only_for: Mapping[str, int], mostly_for: Mapping[str, int], spares: int
) -> dict[int, list[Transfer]]:
    """Return each writer's transfers, and update `held` to what its group will then have.

    A file of `only_for` goes straight to its writer alone. The others go up a binomial tree and
    down again, so the rounds grow with the logarithm of the writers. One of `mostly_for` comes
    down only to its writer and to the first `spares` writers.
    """
    writers, numbers = sorted(held), itertools.count()
    position = {writer: index for index, writer in enumerate(writers)}
    transfers: dict[int, list[Transfer]] = {writer: [] for writer in writers}

    def send(source: int, target: int, names: Iterable[str]) -> None:
        if sizes := {name: held[source][name] for name in names}:
            held[target].update(sizes)
            transfer = Transfer(next(numbers), source, target, sizes)
            transfers[source].append(transfer)
            transfers[target].append(transfer)

    def lacking(source: int, target: int) -> list[str]:
        return [n for n in sorted(held[source]) if n not in held[target] and n not in only_for]

    # Each child, with all that hangs below it, and its parent.
    tree = [
        (range(index + stride, index + 2 * stride), writers[index])
        for stride in (1 << power for power in range((len(writers) - 1).bit_length()))
        for index in range(0, len(writers) - stride, 2 * stride)
    ]
    for branch, parent in tree:
        send(writers[branch.start], parent, lacking(writers[branch.start], parent))
    for branch, parent in reversed(tree):
        child, names = writers[branch.start], lacking(parent, writers[branch.start])
        if branch.start >= spares:
            names = [name for name in names if position[mostly_for.get(name, child)] in branch]
        send(parent, child, names)

    holder = {name: writer for writer in writers for name in held[writer] if name in only_for}
    direct: dict[tuple[int, int], list[str]] = {}
    for name, writer in sorted(only_for.items()):
        if name in holder and name not in held[writer]:
            direct.setdefault((holder[name], writer), []).append(name)
    for source, target in _in_rounds(direct):
        send(source, target, direct[source, target])
    return transfers


def plan_copies(
    held: Mapping[int, Sizes], homes: Mapping[str, int], copies: int, first_number: int = 0
) -> dict[int, list[Transfer]]:
    """Return each writer's transfers that put each shard of `homes` in `copies` more groups.

    The groups that hold one shard are spread evenly over the job, since nodes with near numbers
    tend to share a rack. Each group gets as many others' shards as it gives copies of its own.
    """
    writers = sorted(held)
    holders = min(copies + 1, len(writers))
    shards: dict[int, list[str]] = {writer: [] for writer in writers}
    for name, writer in sorted(homes.items()):
        shards[writer].append(name)
    wanted: dict[tuple[int, int], Sizes] = {}
    for offset in (number * len(writers) // holders for number in range(1, holders)):
        for source, target in zip(writers, writers[offset:] + writers[:offset]):
            if sizes := {n: held[source][n] for n in shards[source] if n not in held[target]}:
                wanted[source, target] = sizes
    transfers: dict[int, list[Transfer]] = {writer: [] for writer in writers}
    for number, pair in enumerate(_in_rounds(wanted), first_number):
        for writer in pair:
            transfers[writer].append(Transfer(number, *pair, wanted[pair]))
    return transfers


def _in_rounds(pairs: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Order pairs of writers by rounds, in each of which a writer has at most one transfer.

    A writer takes its transfers one by one. In the order 0 to 1, 1 to 2 and so on, each would wait
    for the one before it. In rounds, such a ring takes the time of two or three at any length.
    """
    busy: dict[int, set[int]] = defaultdict(set)
    rounds = {}
    for pair in pairs:
        taken = busy[pair[0]] | busy[pair[1]]
        rounds[pair] = next(number for number in itertools.count() if number not in taken)
        for writer in pair:
            busy[writer].add(rounds[pair])
    return sorted(rounds, key=rounds.__getitem__)
