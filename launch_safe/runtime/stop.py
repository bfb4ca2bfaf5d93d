"""How a process that trains takes SIGTERM and SIGUSR1. A handler only takes note.

When to stop for a deadline, going by how long steps, evaluations and saves have taken.

What the `stop` guard for Trainer and `should_stop` share.

`launch_safe.should_stop`, for hand-written loops, with or without the launcher.
"""

from __future__ import annotations

import math
import os
import signal
import sys
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from multiprocessing import util
from typing import Any

from launch_safe.distributed.step_consensus import StepConsensus
from launch_safe.distributed.store import Store
from launch_safe.protocol import config, events, ranks, reports, shm, variables
from launch_safe.protocol.shm import StopReason
from launch_safe.runtime import session
from launch_safe.util.polling import poll

_REASONS = {signal.SIGUSR1: StopReason.ASKED, signal.SIGTERM: StopReason.TERMINATED}

_replaced: dict[signal.Signals, Any] = {}
_holding, _received = False, 0


def _note(number: int, _: object) -> None:
    global _received
    if number == signal.SIGTERM:
        if _means_death():
            _die()
        shm.own().got_sigterm = True
    _received = max(_received, _REASONS[signal.Signals(number)])


def _means_death() -> bool:
    orders, own = shm.control(), shm.own()
    if config.current().under_torchrun:  # It sends SIGTERM when another rank has failed.
        return not poll(lambda: orders.stop == StopReason.TERMINATED, timeout=1) or orders.ending
    # With no launcher to notice that the loop is over, a second one must work.
    return orders.ending if variables.REPORTS in os.environ else own.got_sigterm and not own.stop


def _die() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)


def hold_signals() -> None:
    """Take the signals that the script has left alone.

    A launcher's ranks go on ignoring SIGUSR1, and hear of it through the orders. With a handler,
    the programs that they start would die of it.
    """
    global _holding
    if _holding or threading.current_thread() is not threading.main_thread():
        return
    _holding = True
    for number in _REASONS:
        if signal.getsignal(number) == signal.SIG_DFL:
            _replaced[number] = signal.signal(number, _note)
            signal.siginterrupt(number, False)
    shm.own().holds_sigterm = signal.SIGTERM in _replaced
    # At exit, multiprocessing ends the workers with SIGTERM, and waits until they obey.
    util.Finalize(None, setattr, (shm.own(), "holds_sigterm", False), exitpriority=0)


def release_signals() -> None:
    global _holding
    if not _holding:
        return
    _holding = False
    while _replaced:
        number, before = _replaced.popitem()
        if signal.getsignal(number) is _note:
            signal.signal(number, before)
    shm.own().holds_sigterm = False


# A pool's workers must die when they are terminated. `board` has given the fork its own board.
os.register_at_fork(after_in_child=release_signals)


def stop_request() -> int:
    """Why this rank would have the job stop, or 0."""
    return max(_received, shm.control().stop)


# Until a save has been timed: weights and Adam's state, written to a busy network disk.
_BYTES_PER_PARAMETER, _BYTES_PER_SECOND = 14, 200e6


@dataclass
class DeadlineEstimator:
    save_before: float | None = None  # the user's margin
    longest_save: float = 0.0
    longest_evaluation: float = 0.0
    parameters: int = 0
    span: float = 0.0  # the seconds from the launch to the deadline
    steps: deque[float] = field(default_factory=lambda: deque(maxlen=200))

    @property
    def save(self) -> float:
        guess = self.parameters * _BYTES_PER_PARAMETER / _BYTES_PER_SECOND
        return self.longest_save or min(guess, self.span / 4)

    @property
    def last_call(self) -> float:
        """The time to keep for a save, and for the job to end and requeue itself."""
        return self.save_before or 1.5 * self.save + min(max(self.span / 50, 10), 60)

    def must_stop(
        self, left: float, ahead: int, steps_to_go: int | None = None, evaluates: bool = False
    ) -> bool:
        """Whether to stop now, with `left` seconds, and not after `ahead` more steps.

        `evaluates`: an evaluation falls within those steps.
        """
        mean = sum(self.steps) / len(self.steps) if self.steps else 0.0
        evaluation = self.longest_evaluation if evaluates else 0.0
        if steps_to_go is not None and self.steps:
            to_the_end = steps_to_go * mean + evaluation + self.longest_save
            if 1.05 * to_the_end < left:
                return False
        until_next = ahead * mean + max(self.steps, default=0.0) + evaluation
        return left < self.last_call + (0 if self.save_before else until_next)


def new_estimator() -> DeadlineEstimator:
    told = config.current()
    return DeadlineEstimator(told.save_before, told.longest_save)


def time_left(pace: DeadlineEstimator) -> float:
    deadline = shm.control().deadline or math.inf
    pace.span = deadline - config.current().started
    return deadline - time.time()


def note_step(pace: DeadlineEstimator, seconds: float) -> None:
    own = shm.own()
    pace.steps.append(seconds)
    if seconds > own.longest_step:
        own.longest_step = seconds
    own.progress_count += 1


def announce(reason: int, step: int) -> None:
    shm.own().stop = reason
    reports.event(events.Stop(shm.REASONS[reason], step, shm.own().call))


_TITLE = "should_stop(), which every rank must call equally often"


def _consensus() -> StepConsensus:
    """The process group's own store is there under any launcher."""
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return StepConsensus(None, 0, _TITLE)
    # That store can outlive a restart, or one of several scripts in a row.
    keys, rank = Store(dist.distributed_c10d._get_default_store()), dist.get_rank()
    keys = keys.under(ranks.OWN_LOOP.of(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)))
    return StepConsensus(keys.next_round(ranks.STEPS, rank), rank, _TITLE)


class _Loop:
    def __init__(self) -> None:
        self._lease, self._pace = _consensus(), new_estimator()
        self._calls = self._reason = 0
        self._last = time.monotonic()
        hold_signals()

    def should_stop(self) -> bool:
        if not self._reason:
            now = time.monotonic()
            if self._calls:
                note_step(self._pace, now - self._last)
            self._calls, self._last = self._calls + 1, now
            self._reason = self._lease.step(stop_request(), self._decide)
            if self._reason:
                announce(self._reason, self._calls)
        return bool(self._reason)

    def _decide(self, wish: int, ahead: int) -> int:
        pace = self._pace
        pace.longest_save = max(pace.longest_save, session.longest())
        pace.parameters = sys.maxsize  # The model is unknown, so the guess is the most cautious.
        return wish or (StopReason.DEADLINE if pace.must_stop(time_left(pace), ahead) else 0)


_loops: list[_Loop] = []


def should_stop() -> bool:
    if not _loops:
        if not variables.guard_is_on("stop"):
            return False
        _loops.append(_Loop())
    return _loops[0].should_stop()
