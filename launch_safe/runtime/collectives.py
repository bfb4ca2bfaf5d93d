"""Follows this rank's collectives, whichever library starts them.

It reads the counters that torch keeps for each process group. Nothing is patched, so calls from
C++ and names imported early are seen too.

torch's flight recorder tells whether they finish. An NCCL call returns once it is queued, and the
rank blocks later, wherever it next needs a result, so its stack does not show the wait. The calls
used here are private: where one is missing or fails, the recorder reports nothing.
"""

from __future__ import annotations

import contextlib
import json
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from launch_safe.util.threads import Thread

_INTERVAL = 0.05
_SHORTEST_STALL = 1.0  # NCCL's watchdog notes a completion within 0.1 s.
# A leader that still runs its script this long after raising has caught the exception.
_SURVIVAL = 60.0

_after_raise: list[Watcher] = []


def _counters(group: Any) -> list[int]:
    counters = []
    for device in group._device_types:
        with contextlib.suppress(RuntimeError):  # A backend without a counter.
            counters.append(group._get_backend(device)._get_sequence_number_for_group())
    return counters


def _world_groups() -> dict[str, Any]:
    names = dict(dist.distributed_c10d._world.pg_names)
    size = dist.get_world_size()
    return {name: group for group, name in names.items() if group.size() == size}


def in_world_groups() -> dict[str, int]:
    """Return the count of each group that has all ranks. Ranks that are in step agree on it."""
    return {name: sum(_counters(group)) for name, group in _world_groups().items()}


def last_in_world_groups() -> set[int]:
    """Return the sequence number of the last collective, for each backend of those groups."""
    return {number for group in _world_groups().values() for number in _counters(group)}


def count() -> tuple[int, int]:
    """Return numbers that change whenever this rank enters a collective or makes a group."""
    world = dist.distributed_c10d._world
    groups = (group for group in list(world.pg_map) if group.size() > 1)
    return world.group_count, sum(sum(_counters(group)) for group in groups)


def counted_late() -> bool:
    """Return whether torch's debug wrapper is on, which waits for all ranks before counting."""
    return dist.get_debug_level() == dist.DebugLevel.DETAIL


class Watcher(Thread):
    """Calls back once: at the next collective, or after `timeout` seconds."""

    def __init__(self, callback: Callable[[], None], timeout: float = math.inf) -> None:
        super().__init__("collectives.watcher", self._watch)
        self._callback, self._deadline = callback, time.monotonic() + timeout
        self._before, self._once = count(), threading.Lock()
        self.start()

    def seen(self) -> bool:
        # Destroying the group, as a failing script does on its way out, lowers the counts.
        return dist.is_initialized() and any(a > b for a, b in zip(count(), self._before))

    def fire(self) -> None:
        if self._once.acquire(blocking=False):
            self._callback()

    def _watch(self) -> None:
        # A thread that calls into torch while the interpreter shuts down aborts the process.
        while not self.stopping.wait(_INTERVAL) and threading.main_thread().is_alive():
            if self.seen() or time.monotonic() > self._deadline:
                self.fire()
                return


def when_caught(callback: Callable[[], None]) -> None:
    """Call back once this rank has plainly outlived the exception that it is raising."""
    _after_raise.append(Watcher(callback, _SURVIVAL))


def note_caught() -> None:
    """Make those calls now: this rank is about to wait for others, so it is not on its way out."""
    while _after_raise:
        watcher = _after_raise.pop()
        watcher.stop()
        watcher.fire()


class Recorder:
    """Reads a flight recorder of torch's, to tell whether queued collectives finish."""

    def __init__(self, dump: Callable[..., bytes] | None, ends_in_order: bool) -> None:
        """`ends_in_order`: a group's work finishes in the order in which it was queued."""
        self._dump, self._ends_in_order = dump, ends_in_order
        self._status: dict[str, tuple[int, int]] = {}  # each group's last queued and last finished
        self._finished: dict[str, int] = {}
        self._since = 0.0
        self._confirmed: bool | None = None

    def update(self) -> bool:
        """Read the status, and return whether it has changed."""
        status = self._read(_status, includeCollectives=False) or {}
        if status == self._status:
            return False
        self._status, self._since, self._confirmed = status, time.monotonic(), None
        # An earlier send or receive can finish later, and then lowers the last finished number.
        self._finished.update({group: last for group, (last, end) in status.items() if last == end})
        return True

    @property
    def unfinished(self) -> list[int]:
        """The sequence number of the last queued work, for each group in which that is not done."""
        return [
            last
            for group, (last, end) in self._status.items()
            if last > end and self._finished.get(group) != last
        ]

    def stalled_for(self) -> float:
        """Return the seconds for which work has been unfinished with no change, or 0."""
        seconds = time.monotonic() - self._since
        if seconds < _SHORTEST_STALL or not self.unfinished:
            return 0.0
        if self._confirmed is None:  # The entries are slow to read, and NCCL's would query CUDA.
            self._confirmed = self._ends_in_order or bool(self._read(_has_live_entry))
        return seconds if self._confirmed else 0.0

    def _read(self, parse: Callable[[Any], Any], **options: bool) -> Any:
        try:
            return self._dump and parse(json.loads(self._dump(**options)))
        except Exception:
            self._dump = None
            return None


def _status(trace: Any) -> dict[str, tuple[int, int]]:
    return {
        group: (int(row["last_enqueued_collective"]), int(row["last_completed_collective"]))
        for group, row in trace["pg_status"].items()
    }


def _has_live_entry(trace: Any) -> bool:
    return any(not entry["retired"] for entry in trace.get("entries", ()))


def of_nccl(torch: Any) -> Recorder:
    """Read NCCL's recorder, except on ROCm, where the call also dumps communicators and blocks."""
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None)
    return Recorder(None if torch.version.hip else dump, ends_in_order=True)


def of_gloo(torch: Any) -> Recorder:
    """Read gloo's recorder. gloo runs a group's work on several threads."""
    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace_json", None)
    return Recorder(dump, ends_in_order=False)
