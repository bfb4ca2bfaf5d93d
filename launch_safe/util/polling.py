"""Polls for a condition, at a rate that falls with the time waited and the number of waiters."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.2
# Requests a second from all who wait for one thing: as the wait begins, and once it is long.
_EARLY_RATE, _LATE_RATE = 20_000, 4_000
_FIRST_REMINDER, _LONGEST_SILENCE = 30.0, 600.0


def pause(waited: float, num_waiters: int = 1) -> float:
    """Return the seconds between two polls.

    They grow with the wait, so that a short wait ends promptly and a long one costs little, and
    with the waiters, so that the store's load has a limit in a job of any size.
    """
    shortest = max(_SHORTEST_PAUSE, num_waiters / _EARLY_RATE)
    return min(max(waited / 10, shortest), longest_pause(num_waiters))


def longest_pause(num_waiters: int) -> float:
    return max(_LONGEST_PAUSE, num_waiters / _LATE_RATE)


def poll(
    condition: Callable[[], T | None],
    on_slow: Callable[[float], None] | None = None,
    timeout: float | None = None,
    num_waiters: int = 1,
) -> T | None:
    """Call `condition` until it gives a true value, and return that; None at the timeout.

    `on_slow` gets the seconds waited, after half a minute and then at growing intervals.
    """
    start, reminder = time.monotonic(), _FIRST_REMINDER
    while not (result := condition()):
        waited = time.monotonic() - start
        if timeout is not None and waited >= timeout:
            return None
        if on_slow and waited >= reminder:
            on_slow(waited)
            reminder = waited + min(waited, _LONGEST_SILENCE)
        time.sleep(pause(waited, num_waiters))
    return result
