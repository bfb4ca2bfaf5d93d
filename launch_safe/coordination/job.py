"""The job as one rank sees it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from launch_safe import variables
from launch_safe.coordination.store import Store, poll
from launch_safe.messages import listed, say

# Keys of one attempt that launchers write and ranks read.
VERDICT = "verdict"
EXITED = "exited"


class PeerFailed(RuntimeError):
    """A rank that this one waited for has failed."""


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


class Job:
    def __init__(self, ticket: Ticket, rank: int) -> None:
        self.ticket, self.rank = ticket, rank
        self.world_size = ticket.world_size
        self.leads_node = rank == ticket.leader
        self.root = Store.connect(ticket.address, ticket.port)
        self.store = attempt_store(self.root, ticket.attempt)

    @cached_property
    def layout(self) -> list[dict[str, Any]]:
        """Each launcher's host, node and ranks. It grows with the job: fetch it only to explain."""
        return self.root.fetch("layout")

    def leaders(self) -> list[int]:
        return sorted({share["leader"] for share in self.layout})

    def describe(self, ranks: Iterable[int]) -> str:
        hosts = {
            share["first_rank"] + offset: share["host"]
            for share in self.layout
            for offset in range(share["count"])
        }
        return listed(f"rank {rank} ({hosts[rank]})" for rank in ranks)

    def say_once(self, text: str, topic: str | None = None) -> None:
        if self.root.first_to(f"say {topic or text}"):
            say(text)

    def next_round(self, name: str) -> Store:
        """Fresh keys for a step that all ranks take in the same order.

        The store keeps the count, since one rank can be several Python processes in a row.
        """
        return self.store.under(f"{name}/{self.store.add(f'{name}/round-of/{self.rank}')}")

    def check_alive(self, activity: str) -> None:
        verdict = self.store.get(VERDICT)
        if verdict and verdict["failed"]:
            raise PeerFailed(f"{activity}: {verdict['text']}")

    def all_equal(self, name: str, value: Any) -> bool:
        """Whether every rank passed the same value. All ranks must call it."""
        keys = self.next_round(name)
        if keys.propose("value", value) != value:
            keys.set("differs")
        keys.set(f"here/{self.rank}")
        keys.arrive("all", self.world_size)

        def remind(waited: float) -> None:
            if keys.first_to(f"remind {waited // 30}"):
                missing = (r for r in range(self.world_size) if not keys.has(f"here/{r}"))
                say(f"{name}: still waiting for {self.describe(missing)}")

        def arrived() -> bool:
            if keys.has("all"):
                return True
            self.check_alive(name)
            return False

        poll(arrived, remind)
        return not keys.has("differs")


_jobs: dict[int, Job | None] = {}


def current() -> Job | None:
    """This process's connection to its job; None in a one-rank job. A fork makes its own."""
    pid = os.getpid()
    if pid not in _jobs:
        text, rank = os.environ.get(variables.JOB), os.environ.get("RANK", "")
        _jobs[pid] = Job(Ticket(**json.loads(text)), int(rank)) if text and rank.isdigit() else None
    return _jobs[pid]
