"""How a process that trains takes SIGTERM and SIGUSR1. A handler only takes note."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from multiprocessing import util
from typing import Any

from launch_safe import variables
from launch_safe.coordination import board, brief
from launch_safe.coordination.waiting import poll
from launch_safe.guards.patching import Wrapper, wraps

_REASONS = {signal.SIGUSR1: board.ASKED, signal.SIGTERM: board.TERMINATED}
# How long a data loader's worker waits to hear that its SIGTERM was the whole job's.
_WORKER_PATIENCE = 2.0

_replaced: dict[signal.Signals, Any] = {}
_holding, _received = False, 0


def _note(number: int, _: object) -> None:
    global _received
    if number == signal.SIGTERM:
        if _means_death():
            _die()
        board.own().got_sigterm = True
    _received = max(_received, _REASONS[signal.Signals(number)])


def _means_death() -> bool:
    orders, own = board.orders(), board.own()
    if brief.current().under_torchrun:  # It sends SIGTERM when another rank has failed.
        return not poll(lambda: orders.stop == board.TERMINATED, timeout=1) or orders.ending
    # With no launcher to notice that the loop is over, a second one must work.
    return orders.ending if variables.REPORTS in os.environ else own.got_sigterm and not own.stop


def _die() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)


def hold() -> None:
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
    board.own().holds_sigterm = signal.SIGTERM in _replaced
    # At exit, multiprocessing ends the workers with SIGTERM, and waits until they obey.
    util.Finalize(None, setattr, (board.own(), "holds_sigterm", False), exitpriority=0)


def release() -> None:
    global _holding
    if not _holding:
        return
    _holding = False
    while _replaced:
        number, before = _replaced.popitem()
        if signal.getsignal(number) is _note:
            signal.signal(number, before)
    board.own().holds_sigterm = False


# A pool's workers must die when they are terminated. `board` has given the fork its own board.
os.register_at_fork(after_in_child=release)


def wish() -> int:
    """Why this rank would have the job stop, or 0."""
    return max(_received, board.orders().stop)


def spare_workers(module: Any) -> None:
    """Some Slurm set-ups send SIGTERM to every process. A dead worker would fail the last save."""
    if "SLURM_JOB_ID" not in os.environ:
        return

    @wraps(module, "_set_worker_signal_handlers")
    def _set(original: Wrapper) -> None:
        original()
        # A thread decides, since a handler would not run while the worker is in native code.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        with contextlib.suppress(ValueError):  # Not the main thread, so not a process of its own.
            signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
            signal.signal(signal.SIGTERM, lambda *_: None)
            signal.siginterrupt(signal.SIGTERM, False)
            threading.Thread(target=_watch_worker, args=(reader,), daemon=True).start()


def _watch_worker(reader: int) -> None:
    orders, rank = board.orders(), board.of_rank()

    def is_needed() -> bool:
        return rank.holds_sigterm and not orders.ending

    while True:
        if signal.SIGTERM in os.read(reader, 64):
            poll(lambda: orders.stop == board.TERMINATED or not is_needed(), None, _WORKER_PATIENCE)
            if orders.stop != board.TERMINATED or not is_needed():
                os._exit(0)  # As torch's own handler does when the rank ends a worker.
