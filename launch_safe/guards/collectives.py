"""Notices that this rank has started a collective, whichever library started it.

A thread reads the counters that torch keeps for each process group. Nothing is patched, so
calls from C++ and names imported early are seen too.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

_INTERVAL = 0.05


def _counters(group: Any) -> list[int]:
    counters = []
    for device in group._device_types:
        with contextlib.suppress(RuntimeError):  # A backend without a counter.
            counters.append(group._get_backend(device)._get_sequence_number_for_group())
    return counters


def _calls(group: Any) -> int:
    return sum(_counters(group))


def _world_groups() -> dict[str, Any]:
    names = dict(dist.distributed_c10d._world.pg_names)
    size = dist.get_world_size()
    return {name: group for group, name in names.items() if group.size() == size}


def in_world_groups() -> dict[str, int]:
    """The count of each group that has all ranks. It is the same on ranks that are in step."""
    return {name: _calls(group) for name, group in _world_groups().items()}


def last_in_world_groups() -> set[int]:
    """Return the sequence number of the last collective, for each backend of those groups."""
    return {number for group in _world_groups().values() for number in _counters(group)}


def count() -> tuple[int, int]:
    """Changes whenever this rank enters a collective or makes a group."""
    world = dist.distributed_c10d._world
    return world.group_count, sum(_calls(group) for group in list(world.pg_map) if group.size() > 1)


def counted_late() -> bool:
    """torch's debug wrapper waits for all ranks before it lets a collective be counted."""
    return dist.get_debug_level() == dist.DebugLevel.DETAIL


class Watcher:
    """Calls back once: at the next collective, or when `also` holds."""

    def __init__(
        self, callback: Callable[[], None], also: Callable[[float], bool] = lambda _: False
    ) -> None:
        self._callback, self._also = callback, also
        self._before, self._start = count(), time.monotonic()
        self._stop = threading.Event()
        self._once = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="launch-safe", daemon=True)
        self._thread.start()

    def seen(self) -> bool:
        # Destroying the group, as a failing script does on its way out, lowers the counts.
        return dist.is_initialized() and any(a > b for a, b in zip(count(), self._before))

    def fire(self) -> None:
        if self._once.acquire(blocking=False):
            self._callback()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        # A thread that calls into torch while the interpreter shuts down aborts the process.
        while not self._stop.wait(_INTERVAL) and threading.main_thread().is_alive():
            if self.seen() or self._also(time.monotonic() - self._start):
                self.fire()
                return
