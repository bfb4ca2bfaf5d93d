"""Queues signals for the launcher's loop, and lets that loop sleep until one comes."""

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
HANDLED = STOPPING + PASSED_ON
STARTED = time.time()  # The command line imports this file before any slow one.

seen: set[int] = set()
_pending: list[int] = []
forwards: list[Callable[[int], None]] = []  # The handler calls these with each signal.
_wakeup: list[int] = []  # the two ends of the pipe that ends `sleep`


def _note(number: int, _: object) -> None:
    seen.add(number)
    _pending.append(number)
    for send in forwards:
        send(number)


def hold_early() -> None:
    """Queue SIGUSR1 and SIGUSR2 until there are ranks to pass them to."""
    for number in PASSED_ON:
        signal.signal(number, _note)


def ending() -> int:
    """Return the first unhandled signal that ends the job, or 0. For waits outside the loop."""
    return next((number for number in _pending if number in STOPPING), 0)


def handle_all() -> None:
    """Queue every signal from now on. Called once, before the first `sleep` or `wake`."""
    _wakeup[:] = os.pipe()
    for end in _wakeup:
        os.set_blocking(end, False)
    signal.set_wakeup_fd(_wakeup[1], warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in HANDLED:
        # Under nohup a hang-up stays ignored, by the ranks too.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _note)


def repeat(number: int) -> None:
    _pending.append(number)


def wake() -> None:
    """End `sleep`, from any thread."""
    with contextlib.suppress(BlockingIOError):
        os.write(_wakeup[1], b"\0")


def sleep(seconds: float) -> list[int]:
    """Sleep until a signal comes or a child ends, and return the signals received."""
    if not _pending and select.select([_wakeup[0]], [], [], seconds)[0]:
        os.read(_wakeup[0], 4096)
    return [_pending.pop(0) for _ in range(len(_pending))]


def name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
