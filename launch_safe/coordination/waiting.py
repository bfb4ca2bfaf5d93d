"""How often to look again, while waiting for something or watching it."""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from launch_safe.coordination.store import StoreError
from launch_safe.messages import warn

T = TypeVar("T")

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.2
# Requests a second from all who wait for one thing: as the wait begins, and once it is long.
_EARLY_RATE, _LATE_RATE = 20_000, 4_000
_FIRST_REMINDER, _LONGEST_SILENCE = 30.0, 600.0


def pause(waited: float, crowd: int = 1) -> float:
    """The seconds between two looks, when `crowd` requests are made for each.

    It grows with the wait, so that a short wait ends promptly and a long one costs little, and
    with the crowd, so that the store's load has a limit in a job of any size.
    """
    shortest = max(_SHORTEST_PAUSE, crowd / _EARLY_RATE)
    return min(max(waited / 10, shortest), longest_pause(crowd))


def longest_pause(crowd: int) -> float:
    return max(_LONGEST_PAUSE, crowd / _LATE_RATE)


def poll(
    attempt: Callable[[], T | None],
    remind: Callable[[float], None] | None = None,
    timeout: float | None = None,
    crowd: int = 1,
) -> T | None:
    """Repeat `attempt` until it gives a true value; None at the timeout.

    `remind` gets the seconds waited, at growing intervals. `crowd`: how many may wait like this.
    """
    start, reminder = time.monotonic(), _FIRST_REMINDER
    while not (result := attempt()):
        waited = time.monotonic() - start
        if timeout is not None and waited >= timeout:
            return None
        if remind and waited >= reminder:
            remind(waited)
            reminder = waited + min(waited, _LONGEST_SILENCE)
        time.sleep(pause(waited, crowd))
    return result


def repeat(action: Callable[[], None], seconds: float) -> None:
    """Call `action` periodically on a thread, until the store closes or the process exits.

    Any other error is reported once, and the calls go on. The thread is joined at exit, because
    one that is inside torch while Python shuts down aborts the process.
    """

    def run() -> None:
        reported = set()
        while not stop.wait(seconds):
            try:
                action()
            except StoreError:
                return
            except Exception as error:
                if type(error) not in reported:
                    reported.add(type(error))
                    name = getattr(action, "__qualname__", action)
                    warn(f"the periodic task {name} failed, and is tried again: {error!r}")

    stop = threading.Event()
    thread = threading.Thread(target=run, name="launch-safe", daemon=True)
    thread.start()
    atexit.register(thread.join, 5)
    atexit.register(stop.set)
