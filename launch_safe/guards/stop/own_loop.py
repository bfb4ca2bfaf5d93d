"""`launch_safe.should_stop`, for hand-written loops, with or without the launcher."""

from __future__ import annotations

import os
import sys
import time

from launch_safe.coordination import board
from launch_safe.coordination.lease import Lease
from launch_safe.coordination.store import Store
from launch_safe.guards import hook
from launch_safe.guards.checkpoints import saving
from launch_safe.guards.stop import stop_signals, stopping

_TITLE = "should_stop(), which every rank must call equally often"


def _lease() -> Lease:
    """The process group's own store is there under any launcher."""
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return Lease(None, 0, _TITLE)
    # That store can outlive a restart, or one of several scripts in a row.
    keys, rank = Store(dist.distributed_c10d._get_default_store()), dist.get_rank()
    keys = keys.under(f"should-stop/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}")
    return Lease(keys.under(str(keys.add(f"round-of/{rank}"))), rank, _TITLE)


class _Loop:
    def __init__(self) -> None:
        self._lease, self._pace = _lease(), stopping.new_pace()
        self._calls = self._reason = 0
        self._last = time.monotonic()
        stop_signals.hold()

    def should_stop(self) -> bool:
        if not self._reason:
            now = time.monotonic()
            if self._calls:
                stopping.note_step(self._pace, now - self._last)
            self._calls, self._last = self._calls + 1, now
            self._reason = self._lease.step(stop_signals.wish(), self._decide)
            if self._reason:
                stopping.announce(self._reason, self._calls)
        return bool(self._reason)

    def _decide(self, wish: int, ahead: int) -> int:
        pace = self._pace
        pace.longest_save = max(pace.longest_save, saving.longest())
        pace.parameters = sys.maxsize  # The model is unknown, so the guess is the most cautious.
        return wish or (board.DEADLINE if pace.must_stop(stopping.time_left(pace), ahead) else 0)


_loops: list[_Loop] = []


def should_stop() -> bool:
    if not _loops:
        if not hook.is_on("stop"):
            return False
        _loops.append(_Loop())
    return _loops[0].should_stop()
