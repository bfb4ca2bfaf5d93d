"""The ranks that take a series of steps together, such as those of a save.

A step is a barrier on the store, and can carry values to rank 0 and a result back. A wait names
the ranks that are missing, and ends when a rank fails or exits.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from launch_safe.distributed import connections
from launch_safe.distributed.job import Job, say_once
from launch_safe.distributed.store import Store
from launch_safe.protocol import ranks
from launch_safe.protocol.codec import Exchange

T = TypeVar("T")
R = TypeVar("R")


class GroupFailed(Exception):
    """Another rank has given up. The text is its reason."""


class BarrierTimeout(Exception):
    """A rank has not come within the group's timeout. The text names it."""


class Group:
    """A group of one rank. All ranks of a group call the same methods in the same order."""

    job: Job | None = None
    rank, size, node, nodes, leads_node = 0, 1, 0, 1, True
    timeout: float | None = None  # the seconds that each step may take
    path: str | None = None  # of its keys in the store

    @property
    def name(self) -> str:
        rank = self.rank if self.job else os.environ.get("RANK", 0)
        return f"rank {rank} ({os.uname().nodename})"

    def barrier(self, step: str) -> None:
        """Wait for all ranks. `step` completes the message "still waiting for rank 3 to ..."."""

    def agree(
        self, step: Exchange[T, R], value: T | None, decide: Callable[[dict[int, T]], R]
    ) -> R:
        """Return what rank 0 decides from the values that are not None, by rank."""
        return decide({} if value is None else {0: value})

    def gather_scatter(
        self,
        step: Exchange[T, R],
        value: T | None,
        decide: Callable[[dict[int, T]], Mapping[int, R]],
        leaders_only: bool = False,
    ) -> R | None:
        """Return this node's part of what rank 0 decides, so that no result grows with the job.

        It returns None where the node has none and, with `leaders_only`, on its other ranks.
        """
        return decide({} if value is None else {0: value}).get(0)

    def all_equal(self, value: str) -> bool:
        return self.agree(ranks.SAME_TEXT, value, lambda given: len(set(given.values())) == 1)

    def fail(self, reason: str) -> str:
        """End every wait of the group, and return the first reason that any rank gave."""
        return reason

    def failure(self) -> str | None:
        return None

    def hand_over(self) -> None:
        """Announce that this rank's writer process has all that it needs for the further steps."""

    def is_first(self, name: str) -> bool:
        """Return True to only one of the members that ask with that name."""
        return True

    def say_once(self, text: str, topic: str | None = None) -> None:
        self.job.say_once(text, topic) if self.job else say_once(text, topic)

    def node_of(self, rank: int) -> int:
        """Return a rank's node. Called on rank 0."""
        return self.job.nodes_of_ranks[rank] if self.job else 0

    def host_of(self, node: int) -> str:
        return self.job.host_of(node) if self.job else os.uname().nodename

    def is_on_this_node(self, rank: int | None) -> bool:
        """Return True also for None, and for a rank that this job does not have."""
        return not self.job or rank is None or rank >= self.size or rank in self.job.ranks_on_node

    def channel(self, number: int, sending: bool) -> connections.FileChannel:
        """Connect to the rank that calls this with the same number."""
        raise NotImplementedError("a group of one has nobody to connect to")


class StoreGroup(Group):
    """All ranks of a job."""

    job: Job

    def __init__(self, job: Job, title: str, keys: Store | None = None) -> None:
        """`title` is for messages. Without `keys`, all ranks make their groups in one order."""
        self.job, self.title = job, title
        self.rank, self.size, self.leads_node = job.rank, job.world_size, job.leads_node
        self.node, self.nodes = job.config.node, job.config.nodes
        self._keys = keys or job.next_round(ranks.GROUP)
        self._positions, self.path = job.store, self._keys.prefix
        self._number, self._step_began = 0, 0.0

    def fail(self, reason: str) -> str:
        return self._keys.propose(ranks.GROUP_FAILED, reason)

    def failure(self) -> str | None:
        return self._keys.get(ranks.GROUP_FAILED)

    def hand_over(self) -> None:
        self._keys.arrive(ranks.HANDED_OVER, self.size)

    def is_first(self, name: str) -> bool:
        return self._keys.add(ranks.ASKED_FIRST.of(name)) == 1

    def barrier(self, step: str) -> None:
        self._arrive(None)
        self._wait(step, lambda: self._keys.has(ranks.ARRIVED.of(self._number)))

    def agree(
        self, step: Exchange[T, R], value: T | None, decide: Callable[[dict[int, T]], R]
    ) -> R:
        self._decide_on_rank_0(step, value, decide)
        return step.result(self._keys.fetch(ranks.RESULT.of(self._number)))

    def gather_scatter(
        self,
        step: Exchange[T, R],
        value: T | None,
        decide: Callable[[dict[int, T]], Mapping[int, R]],
        leaders_only: bool = False,
    ) -> R | None:
        def scatter(values: dict[int, T]) -> None:
            for node, result in decide(values).items():
                self._keys.set(key := ranks.NODE_RESULT.of(self._number, node), result)
                self.job.spent.append((self._keys, key))

        self._decide_on_rank_0(step, value, scatter)
        if leaders_only and not self.leads_node:
            return None
        data = self._keys.get(ranks.NODE_RESULT.of(self._number, self.node))
        return None if data is None else step.result(data)

    def _arrive(self, value: object) -> None:
        keys, number = self._keys, self._number + 1
        self._number, self._step_began = number, time.monotonic()
        if value is not None:
            index = keys.add(ranks.VALUE_COUNT.of(number))
            keys.set(ranks.VALUE.of(number, index), (self.rank, value))
        self._positions.set(ranks.POSITION.of(self.rank), keys.path(ranks.ARRIVED.of(number)))
        keys.arrive(ranks.ARRIVED.of(number), self.size)

    def _decide_on_rank_0(
        self, step: Exchange[T, R], value: T | None, decide: Callable[[dict[int, T]], object]
    ) -> None:
        self._arrive(value)
        keys, number = self._keys, self._number
        if self.rank == 0:
            self._wait(step.name, lambda: keys.has(ranks.ARRIVED.of(number)))
            count = keys.add(ranks.VALUE_COUNT.of(number), 0)
            given = [ranks.VALUE.of(number, index + 1) for index in range(count)]
            values = {rank: step.value(data) for rank, data in keys.fetch_all(given)}
            # All ranks are here, so nobody reads an earlier result any more.
            self.job.spent += [(keys, key) for key in given]
            while self.job.spent:
                Store.delete(*self.job.spent.pop())
            keys.set(ranks.RESULT.of(number), decide(values))
        else:
            self._wait(step.name, lambda: keys.has(ranks.RESULT.of(number)))

    def _missing(self) -> str:
        """Name the ranks that have not come to this step, or else rank 0, which decides."""
        store, here = self._positions, self._keys.path(ranks.ARRIVED.of(self._number))
        behind = [r for r in range(self.size) if store.get(ranks.POSITION.of(r)) != here]
        return self.job.describe(behind or [0])

    def _check_members(self) -> None:
        """Raise if one will never come."""
        self.job.check_alive(self.title)
        if (gone := self.job.store.get(ranks.ANY_EXITED)) is not None:
            whom = self.job.describe([gone])
            raise RuntimeError(
                f"{whom} has exited without its part in this: all ranks must call it"
            )

    def _wait(self, step: str, done: Callable[[], bool]) -> None:
        def check() -> None:
            if reason := self.failure():
                raise GroupFailed(reason)
            self._check_members()
            if self.timeout and time.monotonic() - self._step_began > self.timeout:
                raise BarrierTimeout(f"{self._missing()} did not {step} in time")

        def reminder(waited: float) -> str:
            whom = self._missing()
            return f"{self.title}: still waiting for {whom} to {step} after {waited:.0f} s"

        self.job.wait(f"{self.title}: {step}", self._keys, done, reminder, check)

    def channel(self, number: int, sending: bool) -> connections.FileChannel:
        key = ranks.CHANNEL.of(number)
        if sending:
            self._wait("copy files", lambda: self._keys.has(key))
            return connections.FileChannel(connections.connect(self._keys.fetch(key)))
        server, token = connections.listen(), secrets.token_hex(8)
        clients: list[tuple[socket.socket, str]] = []

        def connected() -> bool:
            clients.extend(listener.accept(0))
            return bool(clients)

        with contextlib.closing(connections.TokenListener(server, token)) as listener:
            address, port = server.getsockname()[:2]
            self._keys.set(key, ranks.Endpoint(address, port, token))
            self._wait("copy files", connected)
        return connections.FileChannel(clients[0][0])


class WriterGroup(StoreGroup):
    """Takes a group's remaining steps in the ranks' writer processes, with a member for each rank.

    Once all ranks have handed over, it no longer matters whether they live.
    """

    def __init__(self, job: Job, title: str, path: str) -> None:
        self._of_ranks = job.root.at(path)
        super().__init__(job, title, self._of_ranks.under(ranks.WRITERS))
        self._positions = job.store.under(ranks.WRITERS)

    def _check_members(self) -> None:
        store, of_ranks, reason = self.job.store, self._of_ranks, None
        if host := store.get(ranks.WRITER_DIED):
            reason = f"the writer process on {host} was killed, perhaps for memory."
        elif (
            store.has(ranks.DIED) or store.has(ranks.ANY_EXITED) or of_ranks.has(ranks.GROUP_FAILED)
        ):
            reason = None if of_ranks.has(ranks.HANDED_OVER) else "a rank has failed during it."
        if reason:
            raise GroupFailed(self.fail(f"cannot {self.title}: {reason}"))
