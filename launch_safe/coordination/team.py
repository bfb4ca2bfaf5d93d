"""The ranks that take one step together, such as a save. They meet on the store.

A wait here has no timeout. It names who is missing, and ends when a rank fails or exits.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from launch_safe.coordination import link
from launch_safe.coordination.job import EXITED, Job
from launch_safe.coordination.link import Link
from launch_safe.coordination.listener import TokenListener
from launch_safe.coordination.store import Store
from launch_safe.messages import say

Decide = Callable[[dict[int, Any]], Any]


class TeamFailed(Exception):
    """Another rank has given up. The text is its reason."""


@dataclass(frozen=True)
class PerNode:
    """A decision of which each node gets its own part, so that no part grows with the job."""

    parts: dict[int, Any]
    leaders_only: bool = False


class Team:
    """A team of one."""

    job: Job | None = None
    rank, size, node, nodes, leads_node = 0, 1, 0, 1, True

    def __init__(self, say_once: Callable[..., None] | None = None) -> None:
        self._say_once = say_once

    @property
    def name(self) -> str:
        return f"rank {os.environ.get('RANK', 0)} ({os.uname().nodename})"

    def exchange(self, step: str, value: Any = None, decide: Decide | None = None) -> Any:
        """Wait for all ranks. Rank 0 calls `decide` with the values that are not None, by rank."""
        decision = decide({} if value is None else {0: value}) if decide else None
        return decision.parts.get(0) if isinstance(decision, PerNode) else decision

    def all_equal(self, value: str) -> bool:
        return self.exchange("begin", value, lambda given: len(set(given.values())) == 1)

    def fail(self, reason: str) -> str:
        """End every wait of the team. Returns the first reason given."""
        return reason

    def failure(self) -> str | None:
        return None

    def say_once(self, text: str, topic: str | None = None) -> None:
        self._say_once(text, topic) if self._say_once else say(text)

    def node_of(self, rank: int) -> int:
        """For rank 0, which decides."""
        return 0

    def host_of(self, node: int) -> str:
        return os.uname().nodename

    def is_on_this_node(self, rank: int | None) -> bool:
        """True also for no rank, or one that this job lacks."""
        return True

    def link(self, name: str, sending: bool) -> Link:
        raise NotImplementedError("a team of one has nobody to link to")


class JobTeam(Team):
    job: Job

    def __init__(self, job: Job, title: str, keys: Store | None = None) -> None:
        """`title` is for messages. Without `keys`, all ranks make their teams in the same order."""
        super().__init__(job.say_once)
        self.job, self.title = job, title
        self.rank, self.size, self.leads_node = job.rank, job.world_size, job.leads_node
        self.node, self.nodes = job.ticket.node, job.ticket.nodes
        self.keys = keys or job.next_round("team")
        self._steps = 0

    @property
    def name(self) -> str:
        return f"rank {self.rank} ({os.uname().nodename})"

    def node_of(self, rank: int) -> int:
        return self.job.nodes_of_ranks[rank]

    def host_of(self, node: int) -> str:
        return self.job.host_of(node)

    def is_on_this_node(self, rank: int | None) -> bool:
        return rank is None or rank >= self.size or rank in self.job.ranks_on_node

    def fail(self, reason: str) -> str:
        return self.keys.propose("failed", reason)

    def failure(self) -> str | None:
        return self.keys.get("failed")

    def exchange(self, step: str, value: Any = None, decide: Decide | None = None) -> Any:
        self._steps += 1
        keys, here = self.keys, f"{self._steps}/"
        if value is not None:
            keys.set(f"{here}value/{keys.add(f'{here}values')}", [self.rank, value])
        self.job.store.set(f"at/{self.rank}", keys.path(here))
        keys.arrive(f"{here}all", self.size)
        if decide is None:
            self.wait(step, lambda: keys.has(f"{here}all"))
            return None
        if self.rank == 0:
            self.wait(step, lambda: keys.has(f"{here}all"))
            self._announce(here, decide)
        self.wait(step, lambda: keys.has(f"{here}decision"))
        form, decision = keys.fetch(f"{here}decision")
        if form == "all" or (form == "leaders" and not self.leads_node):
            return decision
        return keys.get(f"{here}part/{self.node}")

    def _announce(self, here: str, decide: Decide) -> None:
        keys = self.keys
        given = [f"{here}value/{n + 1}" for n in range(keys.add(f"{here}values", 0))]
        values = dict(keys.fetch_all(given)) if given else {}
        # All ranks are here, so nobody reads an earlier decision any more.
        for key in given:
            keys.delete(key)
        self.job.delete_spent()
        decision, form = decide(values), "all"
        if isinstance(decision, PerNode):
            for node, part in decision.parts.items():
                keys.set(f"{here}part/{node}", part)
                self.job.spent.append((keys, f"{here}part/{node}"))
            form = "leaders" if decision.leaders_only else "nodes"
            decision = None
        keys.set(f"{here}decision", [form, decision])

    def missing(self) -> list[int]:
        """The ranks that have not come to the step that this one is at."""
        store, here = self.job.store, self.keys.path(f"{self._steps}/")
        return [rank for rank in range(self.size) if store.get(f"at/{rank}") != here]

    def wait(self, step: str, done: Callable[[], bool]) -> None:
        def remind(waited: float) -> None:
            if self.keys.first_to_remind():
                whom = self.job.describe(self.missing() or [0])
                say(f"{self.title}: still waiting for {whom} to {step} after {waited:.0f} s")

        self.job.wait(done, self._check, remind)

    def _check(self) -> None:
        if reason := self.failure():
            raise TeamFailed(reason)
        self.job.check_alive(self.title)
        if (gone := self.job.store.get(EXITED)) is not None:
            whom = self.job.describe([gone])
            raise RuntimeError(
                f"{whom} has exited without its part in this: all ranks must call it"
            )

    def link(self, name: str, sending: bool) -> Link:
        """The other end calls it with the same name."""
        if sending:
            self.wait("copy files", lambda: self.keys.has(name))
            return Link(link.connect(*self.keys.get(name)))
        server, token = link.listen(), secrets.token_hex(8)
        clients: list[tuple[socket.socket, str]] = []

        def connected() -> bool:
            clients.extend(listener.accept(0))
            return bool(clients)

        with contextlib.closing(TokenListener(server, token)) as listener:
            self.keys.set(name, [*server.getsockname()[:2], token])
            self.wait("copy files", connected)
        return Link(clients[0][0])
