"""The job as one rank sees it."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from launch_safe import variables
from launch_safe.coordination import board
from launch_safe.coordination.store import Store
from launch_safe.coordination.waiting import longest_pause, poll
from launch_safe.messages import listed, say

# Keys of one attempt that launchers write and ranks read.
VERDICT = "verdict"
EXITED = "exited"  # a rank that has exited with 0; each also has `exited/<rank>`
DIED = "died"  # a rank has failed or a launcher is lost, before or after the verdict
_MOST_NAMED = 8
_REQUESTS_PER_CHECK = 3


class PeerFailed(RuntimeError):
    """A rank that this one waited for has failed."""

    from_peer = True


@dataclass(frozen=True)
class Ticket:
    """What a launcher tells its ranks."""

    address: str
    port: int
    attempt: int
    world_size: int
    node: int
    nodes: int
    leader: int
    groups: int  # how many ranks have LOCAL_RANK 0

    def dumps(self) -> str:
        return json.dumps(asdict(self))


def attempt_store(store: Store, attempt: int) -> Store:
    return store.under(f"attempt/{attempt}")


def publish_layout(store: Store, layout: Sequence[dict[str, Any]]) -> None:
    """Each launcher's host, node and ranks: whole, and in pieces that do not grow with the job."""
    store.set("layout", layout)
    nodes: dict[int, dict[str, Any]] = {}
    for share in layout:
        ranks = range(share["first_rank"], share["first_rank"] + share["count"])
        nodes.setdefault(share["node"], {"host": share["host"], "ranks": []})["ranks"] += ranks
        for rank in ranks:
            store.set(f"host-of/{rank}", share["host"])
    for number, node in nodes.items():
        store.set(f"node/{number}", node)


class Job:
    def __init__(self, ticket: Ticket, rank: int) -> None:
        self.ticket, self.rank = ticket, rank
        self.world_size = ticket.world_size
        self.leads_node = rank == ticket.leader
        # How many ranks wait as this one does. Those that others wait for look more often.
        self.crowd = 1 if rank == 0 else ticket.nodes if self.leads_node else ticket.world_size
        self.root = Store.connect(ticket.address, ticket.port)
        self.store = attempt_store(self.root, ticket.attempt)
        # Keys that ranks share, apart from those that launchers write.
        self.rounds = self.store.under("rounds")
        self.spent: list[tuple[Store, str]] = []  # keys that rank 0 deletes when it is safe

    @cached_property
    def layout(self) -> list[dict[str, Any]]:
        """It grows with the job, so it is for rank 0, or for one rank that speaks for all."""
        return self.root.fetch("layout")

    @cached_property
    def nodes_of_ranks(self) -> list[int]:
        return [share["node"] for share in self.layout for _ in range(share["count"])]

    def leaders(self) -> list[int]:
        return sorted({share["leader"] for share in self.layout})

    @cached_property
    def ranks_on_node(self) -> frozenset[int]:
        return frozenset(self.root.fetch(f"node/{self.ticket.node}")["ranks"])

    def host_of(self, node: int) -> str:
        return self.root.fetch(f"node/{node}")["host"]

    def describe(self, ranks: Iterable[int]) -> str:
        ranks = list(ranks)
        named = [f"rank {r} ({self.root.get(f'host-of/{r}')})" for r in ranks[:_MOST_NAMED]]
        return listed([*named, *ranks[_MOST_NAMED:]], _MOST_NAMED)

    def say_once(self, text: str, topic: str | None = None) -> None:
        """Print `text` on one rank, once in each attempt."""
        if self.store.first_to(f"say {topic or text}"):
            say(text)

    def next_round(self, name: str) -> Store:
        """Fresh keys for a step that all ranks take in the same order.

        The store keeps the count, since one rank can be several Python processes in a row.
        """
        return self.rounds.under(f"{name}/{self.rounds.add(f'{name}/round-of/{self.rank}')}")

    def check_alive(self, activity: str) -> None:
        """Raise if the job has failed. A signal alone is no failure: the script may save on it."""
        verdict = self.store.get(VERDICT)
        if verdict and verdict["failed"] and (not verdict.get("signal") or self.store.has(DIED)):
            raise PeerFailed(f"{activity}: {verdict['text']}")

    def wait(
        self, done: Callable[[], bool], check: Callable[[], None], remind: Callable[[float], None]
    ) -> None:
        """Until `done`. Less often it calls `check`, which raises if the wait is in vain."""
        interval = longest_pause(_REQUESTS_PER_CHECK * self.crowd)
        next_check = time.monotonic() + interval

        def over() -> bool:
            nonlocal next_check
            if done():
                return True
            if time.monotonic() >= next_check:
                next_check = time.monotonic() + interval
                try:
                    check()
                except Exception:
                    # A rank may have done its part and then failed or left.
                    if not done():
                        raise
            return False

        poll(over, remind, crowd=self.crowd)
        board.own().beats += 1

    def once(self, name: str, action: Callable[[], None]) -> None:
        """Whichever rank comes first does it, and the others wait for that one alone."""
        if self.rounds.first_to(name):
            try:
                action()
            finally:
                self.rounds.set(f"done/{name}")
        self.wait(
            lambda: self.rounds.has(f"done/{name}"),
            lambda: self.check_alive(name),
            lambda waited: self.say_once(
                f"{name}: still at it after {waited:.0f} s", f"{name} {waited // 30}"
            ),
        )

    def delete_spent(self) -> None:
        while self.spent:
            store, key = self.spent.pop()
            store.delete(key)


_jobs: dict[int, Job | None] = {}


def current() -> Job | None:
    """This process's connection to its job; None in a one-rank job. A fork makes its own."""
    pid = os.getpid()
    if pid not in _jobs:
        text, rank = os.environ.get(variables.JOB), os.environ.get("RANK", "")
        _jobs[pid] = Job(Ticket(**json.loads(text)), int(rank)) if text and rank.isdigit() else None
    return _jobs[pid]
