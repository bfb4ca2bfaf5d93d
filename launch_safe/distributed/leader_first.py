"""The order of a `main_process_first` block: rank 0, the other node leaders, everyone else.

Upstream holds followers in one barrier. Here they wait on the store, which has no timeout, and
the barrier is passed when nobody has to wait in it any more:

    local block:   rank 0's body, leaders' bodies, barrier, followers' bodies
    global block:  rank 0's body, barrier, leaders' bodies, followers' bodies

Two events change that:

- A leader runs a collective in its body. It needs the others, so all waits end, and the block
  continues in upstream's order.
- A leader raises. Nobody knows yet whether its script will catch that, so the others keep
  waiting until it continues or dies. All ranks skip the barrier, which would only trap it.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Protocol

from launch_safe.distributed.job import Job
from launch_safe.protocol import ranks
from launch_safe.protocol.codec import Key
from launch_safe.protocol.ranks import BlockOutcome

_NAME = "main_process_first"
# A leader has left its body, and is done once the others may build on that.
_LEFT, _DONE = "left", "done"


class Host(Protocol):
    """What the block needs from the framework around it."""

    def barrier(self) -> None:
        """Pass upstream's one barrier."""

    def watch_collectives(
        self, seen: Callable[[], None]
    ) -> contextlib.AbstractContextManager[None]:
        """Call `seen` when this rank starts a collective."""

    def when_caught(self, callback: Callable[[], None]) -> None:
        """Call back once this rank has plainly outlived the exception that it is raising."""

    def record_writes(self) -> contextlib.AbstractContextManager[dict[str, int]]:
        """Fill the map with the paths written meanwhile and their sizes."""

    def await_writes(self, written: dict[str, int]) -> None:
        """Wait until this node sees those files."""


class LeaderFirst:
    def __init__(self, job: Job, host: Host, local: bool, upstream_first: bool) -> None:
        """`upstream_first`: upstream would let this rank run the body before its barrier."""
        self.job, self.host = job, host
        self.local, self.upstream_first = local, upstream_first
        self.keys = job.next_round(ranks.LEADER_FIRST)

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        job = self.job
        if job.rank != 0:
            self._wait(ranks.FIRST_IS, _DONE)
            if job.leads_node and (written := self.keys.get(ranks.WRITTEN)):
                self.host.await_writes(written)
            if not self.local:
                self._barrier()
        if not job.leads_node:
            self._wait(ranks.ALL_ARE, _DONE)
            if self.local and not self.upstream_first:
                self._barrier()
        try:
            with self._lead() if job.leads_node else contextlib.nullcontext():
                yield
        except BaseException:
            # A collective in the body has paired with the others' barrier: ours is still owed.
            if self.upstream_first and (
                not job.leads_node or self.keys.get(ranks.BLOCK_OUTCOME) == BlockOutcome.RELEASED
            ):
                self._barrier()
            raise
        if job.rank == 0 and not self.local:
            self._barrier()
        if job.leads_node:
            self._wait(ranks.ALL_ARE, _LEFT)
        if self.local and self.upstream_first:
            self._barrier()

    @contextlib.contextmanager
    def _lead(self) -> Iterator[None]:
        others_watch = self.job.rank == 0 and self.job.config.nodes > 1
        recording = self.host.record_writes() if others_watch else contextlib.nullcontext({})
        written: dict[str, int] = {}
        try:
            with self.host.watch_collectives(self._release), recording as written:
                yield
        except BaseException as error:
            self.keys.propose(ranks.BLOCK_OUTCOME, BlockOutcome.RAISED)
            self._mark(_LEFT)
            if isinstance(error, SystemExit) and not error.code:
                self._mark(_DONE)
            else:
                self.host.when_caught(lambda: self._mark(_DONE))
            raise
        if written:
            self.keys.set(ranks.WRITTEN, written)
        self._mark(_LEFT)
        self._mark(_DONE)

    def _mark(self, state: str) -> None:
        self.keys.set(ranks.LEADER_IS.of(state, self.job.rank), True)
        if self.job.rank == 0:
            self.keys.set(ranks.FIRST_IS.of(state), True)
        self.keys.arrive(ranks.ALL_ARE.of(state), self.job.config.nodes)

    def _release(self) -> None:
        self.keys.propose(ranks.BLOCK_OUTCOME, BlockOutcome.RELEASED)
        for key in (ranks.FIRST_IS.of(_DONE), ranks.ALL_ARE.of(_DONE), ranks.ALL_ARE.of(_LEFT)):
            self.keys.set(key, True)
        self.job.say_once(
            f"warning: {self.job.describe([self.job.rank])} ran a collective inside {_NAME}. "
            "That needs the other ranks, so such a block keeps upstream's order.",
            topic="collective in a body",
        )

    def _barrier(self) -> None:
        if self.keys.get(ranks.BLOCK_OUTCOME) != BlockOutcome.RAISED:
            self.host.barrier()

    def _wait(self, whom: Key[bool], state: str) -> None:
        """Wait until rank 0 (`FIRST_IS`) or every leader (`ALL_ARE`) is in `state`."""
        job, keys, key, checks = self.job, self.keys, whom.of(state), itertools.count()

        def pending() -> Iterator[int]:
            awaited = [0] if whom is ranks.FIRST_IS else job.leaders()
            return (rank for rank in awaited if not keys.has(ranks.LEADER_IS.of(state, rank)))

        def check() -> None:
            job.check_alive(f"{_NAME} did not run its body on rank {job.rank}")
            # A leader that has exited with 0 will never set the key, and has not failed.
            # One waiter checks for all.
            if not job.store.has(ranks.ANY_EXITED):
                return
            is_ours = keys.is_first(ranks.EXIT_CHECK.of(key.name, next(checks)))
            if is_ours and all(map(job.has_exited, pending())):
                keys.set(key, True)

        def reminder(waited: float) -> str:
            missing = job.describe(pending())
            return missing and f"{_NAME}: still waiting for {missing} after {waited:.0f} s"

        job.wait(f"{_NAME}: {key.name}", keys, lambda: keys.has(key), reminder, check)
