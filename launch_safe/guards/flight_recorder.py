"""Reads from torch's flight recorder whether this rank has collectives that do not finish.

An NCCL call returns once it is queued, and the rank blocks later, wherever it next needs a result.
So its stack does not show the wait. The calls used here are private: where one is missing or
fails, the recorder reports nothing.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import Any

_SHORTEST_STALL = 1.0  # NCCL's watchdog notes a completion within 0.1 s.


class Recorder:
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
    """On ROCm the same call also dumps each communicator, which can block."""
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None)
    return Recorder(None if torch.version.hip else dump, ends_in_order=True)


def of_gloo(torch: Any) -> Recorder:
    """gloo runs a group's work on several threads."""
    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace_json", None)
    return Recorder(dump, ends_in_order=False)
