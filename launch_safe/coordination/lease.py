"""How all ranks come to act at the same step, at almost no cost per step.

Rank 0 grants a lease of about a second's worth of steps. Until it runs out, a step costs each rank
one comparison. At its end rank 0 publishes what to do, with the next lease, and each other rank
reads that one key. No collective is added, and no rank does more work in a larger job.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from launch_safe.coordination import board
from launch_safe.coordination.store import Store
from launch_safe.coordination.waiting import poll
from launch_safe.messages import say

SECONDS = 1.0
_MOST_STEPS = 1000
# The first ranks poll, and can say whom they wait for. The rest wait in the store, at no cost.
POLLERS = 32
# Ranks that share no collective can be far apart, so a key is kept for this many leases.
_KEPT = 10_000

# From the most urgent wish of any rank and the steps of the next lease, to an action or None.
Decide = Callable[[int, int], Any]


class Lease:
    def __init__(self, keys: Store | None, rank: int, title: str) -> None:
        """`keys` is None for a job of one rank. All ranks call `step` equally often."""
        self._keys, self._rank, self._title = keys, rank, title
        self._number = self._wished = self._taken = 0
        self._granted, self._since = 1, time.monotonic()

    def step(self, wish: int, decide: Decide, now: bool = False) -> Any:
        """The action, the same on all ranks. With `now`, on all of them, the lease ends here."""
        self._taken += 1
        keys = self._keys
        if keys and wish > self._wished and self._rank:
            self._wished = wish
            keys.set(f"wish/{wish}")  # A key for each, so that no rank overwrites another's.
            keys.set("wish")
        if self._taken < self._granted and not now:
            return None
        self._number += 1
        if keys and self._rank:
            self._granted, action = self._read(keys)
        else:
            self._granted = self._next_length()
            action = decide(max(wish, self._others_wish()), self._granted)
            if keys:
                for copy in ("", "/awaited"):  # A poll would wake those who wait for its key.
                    keys.set(f"{self._number}{copy}", [self._granted, action])
                    if self._number > _KEPT:
                        keys.delete(f"{self._number - _KEPT}{copy}")
        self._taken, self._since = 0, time.monotonic()
        return action

    def _others_wish(self) -> int:
        keys = self._keys
        if not keys or not keys.has("wish"):
            return 0
        return max(reason for reason in board.REASONS if keys.has(f"wish/{reason}"))

    def _next_length(self) -> int:
        """It at most doubles, so a few quick steps do not grant many slow ones."""
        each = max((time.monotonic() - self._since) / self._taken, 1e-6)
        return max(1, min(int(SECONDS / each), 2 * self._taken, _MOST_STEPS))

    def _read(self, keys: Store) -> Any:
        if self._rank >= POLLERS:
            return keys.fetch(f"{self._number}/awaited")

        def remind(waited: float) -> None:
            if keys.first_to_remind():
                say(f"{self._title}: rank {self._rank} has waited {waited:.0f} s for rank 0")

        return poll(lambda: keys.get(str(self._number)), remind)
