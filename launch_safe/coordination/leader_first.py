"""The order of a `main_process_first` block: rank 0, the other node leaders, everyone else.

Upstream holds followers in one barrier. Here they wait on the store, which has no timeout, and
the barrier is passed when nobody has to wait in it any more:

    local block:   rank 0's body, leaders' bodies, barrier, followers' bodies
    global block:  rank 0's body, barrier, leaders' bodies, followers' bodies

Two events change that:

- A leader runs a collective in its body. It needs the others, so all waits end, and the block
  goes on in upstream's order.
- A leader raises. Nobody knows yet whether its script will catch that, so the others go on
  waiting until it carries on or dies. All ranks skip the barrier, which would only trap it.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Protocol

from launch_safe.coordination.job import EXITED, Job
from launch_safe.messages import say

_NAME = "main_process_first"


class Host(Protocol):
    """What the block needs from the framework around it."""

    def barrier(self) -> None:
        """Upstream's one barrier."""

    def watch_collectives(
        self, seen: Callable[[], None]
    ) -> contextlib.AbstractContextManager[None]:
        """Call `seen` when this rank starts a collective."""

    def when_carrying_on(self, callback: Callable[[], None]) -> None:
        """Call back once this rank has plainly outlived the exception that it is raising."""

    def record_writes(self) -> contextlib.AbstractContextManager[dict[str, int]]:
        """Fills the map with the paths written meanwhile and their sizes."""

    def await_writes(self, written: dict[str, int]) -> None:
        """Return when a lagging disk shows those files."""


class LeaderFirst:
    def __init__(self, job: Job, host: Host, local: bool, upstream_first: bool) -> None:
        """`upstream_first`: upstream would let this rank run the body before its barrier."""
        self.job, self.host = job, host
        self.local, self.upstream_first = local, upstream_first
        self.keys = job.next_round(_NAME)

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        job = self.job
        if job.rank != 0:
            self._wait("first-done", lambda: [0])
            if job.leads_node and (written := self.keys.get("written")):
                self.host.await_writes(written)
            if not self.local:
                self._barrier()
        if not job.leads_node:
            self._wait("all-done", job.leaders)
            if self.local and not self.upstream_first:
                self._barrier()
        try:
            with self._lead() if job.leads_node else contextlib.nullcontext():
                yield
        except BaseException:
            # A collective in the body has paired with the others' barrier: ours is still owed.
            if self.upstream_first and (not job.leads_node or self.keys.get("fate") == "released"):
                self._barrier()
            raise
        if job.rank == 0 and not self.local:
            self._barrier()
        if job.leads_node:
            self._wait("all-left", job.leaders, mark="left")
        if self.local and self.upstream_first:
            self._barrier()

    @contextlib.contextmanager
    def _lead(self) -> Iterator[None]:
        others_watch = self.job.rank == 0 and self.job.ticket.nodes > 1
        recording = self.host.record_writes() if others_watch else contextlib.nullcontext({})
        written: dict[str, int] = {}
        try:
            with self.host.watch_collectives(self._release), recording as written:
                yield
        except BaseException as error:
            self.keys.propose("fate", "raised")
            self._mark("left")
            if isinstance(error, SystemExit) and not error.code:
                self._mark("done")
            else:
                self.host.when_carrying_on(lambda: self._mark("done"))
            raise
        if written:
            self.keys.set("written", written)
        self._mark("left")
        self._mark("done")

    def _mark(self, state: str) -> None:
        """A leader has `left` its body, and is `done` once the others may build on that."""
        self.keys.set(f"{state}/{self.job.rank}")
        if self.job.rank == 0:
            self.keys.set(f"first-{state}")
        self.keys.arrive(f"all-{state}", self.job.ticket.nodes)

    def _release(self) -> None:
        self.keys.propose("fate", "released")
        for gate in ("first-done", "all-done", "all-left"):
            self.keys.set(gate)
        self.job.say_once(
            f"warning: {self.job.describe([self.job.rank])} ran a collective inside {_NAME}. "
            "That needs the other ranks, so such a block keeps upstream's order.",
            topic="collective in a body",
        )

    def _barrier(self) -> None:
        if self.keys.get("fate") != "raised":
            self.host.barrier()

    def _wait(self, gate: str, awaited: Callable[[], list[int]], mark: str = "done") -> None:
        job, keys, looks = self.job, self.keys, itertools.count()

        def pending() -> Iterator[int]:
            return (rank for rank in awaited() if not keys.has(f"{mark}/{rank}"))

        def check() -> None:
            job.check_alive(f"{_NAME} did not run its body on rank {job.rank}")
            # A leader that has exited with 0 will never open the gate, and has not failed.
            # One waiter looks for all.
            looks_now = job.store.has(EXITED) and keys.first_to(f"look at {gate} {next(looks)}")
            if looks_now and all(job.store.has(f"{EXITED}/{rank}") for rank in pending()):
                keys.set(gate)

        def remind(waited: float) -> None:
            if keys.first_to_remind() and (ranks := list(pending())):
                say(f"{_NAME}: still waiting for {job.describe(ranks)} after {waited:.0f} s")

        job.wait(lambda: keys.has(gate), check, remind)
