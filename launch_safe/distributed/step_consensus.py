"""Makes all ranks act at the same step, at almost no cost per step.

Rank 0 publishes an action, and the number of steps until its next decision: about a second's
worth. Until then, a step costs each rank one comparison. At a decision, each other rank reads one
key. No collective is added, and no rank does more work in a larger job.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from launch_safe.distributed.store import Store
from launch_safe.protocol import ranks
from launch_safe.protocol.shm import StopReason
from launch_safe.util.messages import say
from launch_safe.util.polling import poll

SECONDS = 1.0
_MOST_STEPS = 1000
# The first ranks poll, and can say whom they wait for. The rest wait in the store, at no cost.
POLLERS = 32
# Ranks that share no collective can be far apart, so this many decisions stay in the store.
_KEPT = 10_000

# (the most urgent stop request of any rank, steps until the next decision) -> an action, or 0
Decide = Callable[[int, int], int]


class StepConsensus:
    def __init__(self, keys: Store | None, rank: int, title: str) -> None:
        """`keys` is None for a job of one rank. All ranks call `step` equally often."""
        self._keys, self._rank, self._title = keys, rank, title
        self._number = self._requested = self._taken = 0
        self._due, self._since = 1, time.monotonic()

    def step(self, stop_request: int, decide: Decide, now: bool = False) -> int:
        """Return the action, the same on all ranks. With `now` on all, rank 0 decides at once."""
        self._taken += 1
        keys = self._keys
        if keys and stop_request > self._requested and self._rank:
            self._requested = stop_request
            # A key for each reason, so that no rank overwrites another's.
            keys.set(ranks.STOP_REQUEST.of(int(stop_request)), True)
            keys.set(ranks.STOP_REQUEST, True)
        if self._taken < self._due and not now:
            return 0
        self._number += 1
        decision = self._read(keys) if keys and self._rank else self._decide(stop_request, decide)
        self._due, self._taken, self._since = decision.steps, 0, time.monotonic()
        return decision.action

    def _decide(self, stop_request: int, decide: Decide) -> ranks.StepDecision:
        keys, each = self._keys, max((time.monotonic() - self._since) / self._taken, 1e-6)
        # The interval at most doubles, so that a few quick steps do not allow many slow ones.
        steps = max(1, min(int(SECONDS / each), 2 * self._taken, _MOST_STEPS))
        if keys and keys.has(ranks.STOP_REQUEST):
            others = (r for r in StopReason if keys.has(ranks.STOP_REQUEST.of(int(r))))
            stop_request = max(stop_request, *others)
        decision = ranks.StepDecision(steps, decide(stop_request, steps))
        if keys:
            for key in (ranks.POLLED_DECISION, ranks.AWAITED_DECISION):
                keys.set(key.of(self._number), decision)
                if self._number > _KEPT:
                    keys.delete(key.of(self._number - _KEPT))
        return decision

    def _read(self, keys: Store) -> ranks.StepDecision:
        def remind(waited: float) -> None:
            if keys.is_first_to_remind():
                say(f"{self._title}: rank {self._rank} has waited {waited:.0f} s for rank 0")

        key = ranks.POLLED_DECISION.of(self._number)
        polled = poll(lambda: keys.get(key), remind) if self._rank < POLLERS else None
        return polled or keys.fetch(ranks.AWAITED_DECISION.of(self._number))
