"""A launcher's part in a stop: it passes the request on, and sees that the wait has an end."""

from __future__ import annotations

import os
import signal
import time

from launch_safe import cluster
from launch_safe.protocol.exit_codes import EXIT_STOPPED
from launch_safe.protocol.shm import NodeState, Phase, StopReason

# After the last save, uploads and trackers get this long, and no longer than the deadline allows.
_WIND_DOWN, _SHORTEST_WIND_DOWN, _TIME_TO_REQUEUE = 60.0, 5.0, 5.0
_SIGNAL_GRACE = 30.0  # torchrun's


def signal_grace() -> float:
    setting = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "")
    return float(setting) if setting.isdecimal() else _SIGNAL_GRACE


def sigterm_timeout(longest_step: float) -> float:
    """Return how long a job may make no progress after SIGTERM, before it ends without a save."""
    return max(signal_grace(), 3 * longest_step)


class GracefulStop:
    def __init__(self, desk: NodeState) -> None:
        self._desk, self._orders = desk, desk.control
        self._beats, self._beat_time = -1, 0.0
        self._kill_at: float | None = None

    @property
    def reason(self) -> int:
        """Why the ranks have stopped, or 0."""
        return max((own.stop for own in self._desk.ranks.values()), default=0)

    def request(self, number: int) -> bool:
        """Whether the ranks will answer this signal with a save."""
        boards = self._desk.ranks.values()
        if number == signal.SIGUSR1:
            self._orders.stop = max(self._orders.stop, StopReason.ASKED)
            return self._desk.stops
        if number == signal.SIGTERM and any(own.holds_sigterm for own in boards):
            self._orders.stop = StopReason.TERMINATED
            return True
        return False

    def promise(self, number: int) -> str:
        if number == signal.SIGTERM:
            return "received SIGTERM: the job ends after its next step is saved. Ctrl-C ends it now"
        if any(own.holds_sigterm for own in self._desk.ranks.values()):
            return "received SIGUSR1: the job stops after its next step is saved"
        return "received SIGUSR1: the job stops once Trainer or should_stop() has ended a step"

    def rank_got_sigterm(self) -> bool:
        boards = self._desk.ranks.values()
        return self._orders.stop != StopReason.TERMINATED and any(
            own.got_sigterm and own.holds_sigterm for own in boards
        )

    def excuses(self, rank: int, code: int) -> bool:
        """Whether a rank that exits with this code has stopped, and not failed."""
        own = self._desk.ranks.get(rank)
        return bool(own and (own.saved or (own.stop and code == EXIT_STOPPED)))

    def is_not_coming(self) -> bool:
        """After SIGTERM: the training has ended by itself, or stands still.

        Whether a slow save is a deadlock takes all ranks' stacks, so `HangWatch` decides that.
        """
        boards = self._desk.ranks.values()
        if self.reason:
            return False
        if self._orders.stop != StopReason.TERMINATED:
            return any(own.got_sigterm and not own.holds_sigterm for own in boards)
        now, beats = time.monotonic(), sum(own.progress_count for own in boards)
        # Under Slurm, the scheduler has its own limit.
        slow = (
            (Phase.SAVING, Phase.EVALUATING)
            if cluster.scheduler(os.environ).job_id()
            else (Phase.SAVING,)
        )
        if beats != self._beats or any(own.phase in slow for own in boards):
            self._beats, self._beat_time = beats, now
        patience = sigterm_timeout(max(own.longest_step for own in boards))
        return not any(own.holds_sigterm for own in boards) or now - self._beat_time > patience

    def has_nobody_to_stop(self) -> bool:
        trains = any(own.call or own.longest_step for own in self._desk.ranks.values())
        return 0 < self._orders.deadline < time.time() and not trains

    def is_overdue(self) -> bool:
        now, boards = time.time(), self._desk.ranks.values()
        if self._kill_at is None and boards and all(own.saved for own in boards):
            left = self._orders.deadline - _TIME_TO_REQUEUE - now
            limit = min(left, _WIND_DOWN) if self._orders.deadline else _WIND_DOWN
            self._kill_at = now + max(limit, _SHORTEST_WIND_DOWN)
        return self._kill_at is not None and now > self._kill_at
