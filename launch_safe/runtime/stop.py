"""A rank's side of a stop: it takes the signals, and all ranks agree on the step at which to save.

`StopController` serves any training loop. `should_stop` gives it to hand-written ones, with or
without the launcher.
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
from typing import NoReturn

from launch_safe.distributed.step_consensus import StepConsensus
from launch_safe.distributed.store import Store
from launch_safe.protocol import config, events, ranks, reports, shm, variables
from launch_safe.protocol.exit_codes import EXIT_STOPPED
from launch_safe.protocol.shm import Loop, StopReason
from launch_safe.runtime import context
from launch_safe.util.polling import poll

# The actions that are no `StopReason`: save and continue; raise the error of a background save;
# save for Ctrl-C, whose user may be ending a training that has gone wrong.
SAVE, RAISE, SAVE_WITHOUT_ROTATION = -1, -2, -3
_REASONS = {signal.SIGUSR1: StopReason.ASKED, signal.SIGTERM: StopReason.TERMINATED}
# Until a save has been timed: weights and Adam's state, written to a busy network file system.
_BYTES_PER_PARAMETER, _BYTES_PER_SECOND = 14, 200e6

_replaced: dict[
    signal.Signals, signal._HANDLER
] = {}  # the handlers that we have taken the place of
_holding, _has_stopped, _received, _longest_save = False, False, 0, 0.0
_in_background = False


class Stopped(SystemExit):
    """The training is saved, and resumes in a later attempt."""


@dataclass
class DeadlineEstimator:
    """Decides when to stop, by how long steps, evaluations and saves take. It reads no clock."""

    save_before: float | None = None  # the user's margin
    longest_save: float = 0.0  # to the commit
    in_background: bool = False  # so the last save may have to wait for the one before it
    longest_evaluation: float = 0.0
    parameters: int = 0
    span: float = 0.0  # the seconds from the launch to the deadline
    steps: deque[float] = field(default_factory=lambda: deque(maxlen=200))

    @property
    def margin(self) -> float:
        """The time to keep for a save, and for the job to end and requeue itself."""
        guess = min(self.parameters * _BYTES_PER_PARAMETER / _BYTES_PER_SECOND, self.span / 4)
        save = (self.longest_save or guess) * (1.5 + self.in_background)
        return self.save_before or save + config.time_to_end(self.span)

    def decide(
        self,
        request: int,
        left: float,
        ahead: int,
        to_go: int | None = None,
        evaluates: bool = False,
    ) -> int:
        """Return the reason to stop now, with `left` seconds, and not `ahead` steps later; or 0.

        `to_go`: the steps to the training's end. `evaluates`: an evaluation is among those ahead.
        """
        if request or left == math.inf:
            return request
        mean = sum(self.steps) / len(self.steps) if self.steps else 0.0
        evaluation = self.longest_evaluation if evaluates else 0.0
        if to_go is not None and self.steps:
            to_the_end = to_go * mean + evaluation + self.longest_save * (1 + self.in_background)
            if 1.05 * to_the_end < left:
                return 0
        until_next = ahead * mean + max(self.steps, default=0.0) + evaluation
        is_late = left < self.margin + (0 if self.save_before else until_next)
        return StopReason.DEADLINE if is_late else 0


class StopController:
    """Times the steps of one training loop. Every rank has one, and rank 0's decides."""

    def __init__(self, consensus: StepConsensus) -> None:
        told = config.current()
        self.consensus = consensus
        self.estimator = DeadlineEstimator(told.save_before, told.longest_save)

    def time_left(self) -> float:
        """Return the seconds to the deadline, and bring the estimator up to date."""
        self.estimator.longest_save = max(self.estimator.longest_save, _longest_save)
        self.estimator.in_background = _in_background
        deadline = shm.control().deadline or math.inf
        self.estimator.span = deadline - config.current().started
        return deadline - time.time()

    def note_step(self, seconds: float) -> None:
        state = shm.own()
        self.estimator.steps.append(seconds)
        state.longest_step = max(state.longest_step, seconds)
        state.progress_count += 1

    def announce(self, reason: int, step: int) -> None:
        """Tell the launcher that the ranks have agreed to stop."""
        shm.own().stop = reason
        reports.event(events.Stop(shm.REASONS[reason], step, shm.own().call))


def stop_request() -> int:
    """Return why this rank would have the job stop, or 0."""
    return max(_received, shm.control().stop)


def exit_stopped() -> NoReturn:
    """End the script, once its last save is committed."""
    global _has_stopped
    _has_stopped = True
    # torchrun would take any other code for a failure.
    raise Stopped(0 if config.current().under_torchrun else EXIT_STOPPED)


def has_stopped() -> bool:
    """Return True if the script has caught that exit. Its guards then raise it again."""
    return _has_stopped


def note_save(seconds: float, in_background: bool = False) -> None:
    global _longest_save, _in_background
    _longest_save, _in_background = max(_longest_save, seconds), _in_background or in_background


def hold_signals(can_save: bool = False) -> None:
    """Handle those of SIGTERM and SIGUSR1 that the script has left alone.

    A launcher's ranks keep ignoring SIGUSR1, and hear of it through shared memory. With a handler,
    the programs that they start would die of it. A loop that `can_save` at any step also handles
    a terminal's SIGINT.
    """
    global _holding
    if _holding or threading.current_thread() is not threading.main_thread():
        return
    _holding = True
    for number in _REASONS:
        if signal.getsignal(number) == signal.SIG_DFL:
            _replaced[number] = signal.signal(number, _on_signal)
            signal.siginterrupt(number, False)
    if can_save and shm.control().shares_terminal and has_plain_sigint():
        _replaced[signal.SIGINT] = signal.signal(signal.SIGINT, _on_signal)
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
        if signal.getsignal(number) is _on_signal:
            signal.signal(number, before)
    shm.own().holds_sigterm = False


# A pool's workers must die when they are terminated. `shm` has given the fork a state of its own.
os.register_at_fork(after_in_child=release_signals)


def _on_signal(number: int, _: object) -> None:
    """Take note of the signal. A save or a collective must not run in a handler."""
    global _received
    if number == signal.SIGINT:
        interrupt_unless_saving()
        shm.own().delayed_sigint = True
        return
    if number == signal.SIGTERM:
        if _sigterm_is_final():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)
        shm.own().got_sigterm = True
    _received = max(_received, _REASONS[signal.Signals(number)])


def has_plain_sigint() -> bool:
    """Return whether the script has left SIGINT to raise `KeyboardInterrupt`."""
    return signal.getsignal(signal.SIGINT) in (signal.default_int_handler, _on_signal)


def interrupt_unless_saving(*_: object) -> None:
    """Raise for a Ctrl-C, unless the launcher, which has received it too, answers with a save."""
    control = shm.control()
    poll(lambda: control.delays_sigint or control.ending, timeout=1)
    if control.ending or not control.delays_sigint:
        raise KeyboardInterrupt


def _sigterm_is_final() -> bool:
    control, own = shm.control(), shm.own()
    if config.current().under_torchrun:  # It sends SIGTERM when another rank has failed.
        return not poll(lambda: control.stop == StopReason.TERMINATED, timeout=1) or control.ending
    # With no launcher to notice that the loop is over, a second one must work.
    return control.ending if variables.REPORTS in os.environ else own.got_sigterm and not own.stop


class _OwnLoop(StopController):
    def __init__(self) -> None:
        dist, keys, rank = context.process_group(), None, 0
        if dist and dist.get_world_size() > 1:
            # The process group's own store is there under any launcher. It can outlive a restart.
            store, rank = Store(dist.distributed_c10d._get_default_store()), dist.get_rank()
            restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
            keys = store.next_round(ranks.OWN_LOOP.of(restart), rank)
        title = "should_stop(), which every rank must call equally often"
        super().__init__(StepConsensus(keys, rank, title))
        self.estimator.parameters = sys.maxsize  # The model is unknown: guess most cautiously.
        self._calls = self._reason = 0
        shm.own().stops_at_save = False
        self._last = time.monotonic()
        hold_signals()
        shm.own().loop = shm.own().loop or Loop.SHOULD_STOP

    def should_stop(self) -> bool:
        if not self._reason:
            now = time.monotonic()
            if self._calls:
                self.note_step(now - self._last)
            self._calls, self._last = self._calls + 1, now
            self._reason = self.consensus.step(stop_request(), self._decide)
            if self._reason:
                self.announce(self._reason, shm.own().step if shm.own().own_loop else self._calls)
        return bool(self._reason)

    def _decide(self, request: int, ahead: int) -> int:
        return self.estimator.decide(request, self.time_left(), ahead)


_own_loop: _OwnLoop | None = None


def should_stop() -> bool:
    global _own_loop
    if not _own_loop and variables.guard_is_on("stop"):
        _own_loop = _OwnLoop()
    return bool(_own_loop and _own_loop.should_stop())
