"""Queues signals for the launcher's loop, and lets that loop sleep until one comes."""

from __future__ import annotations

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
_forwards: list[Callable[[int], None]] = []


def _note(number: int, _: object) -> None:
    seen.add(number)
    _pending.append(number)
    for send in _forwards:
        send(number)


def forward_to(send: Callable[[int], None]) -> None:
    """Have the handler call `send` with each signal."""
    _forwards.append(send)


def hold_early() -> None:
    """Queue SIGUSR1 and SIGUSR2 until there are ranks to pass them to."""
    for number in PASSED_ON:
        signal.signal(number, _note)


def ending() -> int:
    """Return the first unhandled signal that ends the job, or 0. For waits outside the loop."""
    return next((number for number in _pending if number in STOPPING), 0)


class Signals:
    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        for end in (self._reader, self._writer):
            os.set_blocking(end, False)
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in HANDLED:
            # Under nohup a hang-up stays ignored, by the ranks too.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, _note)

    def repeat(self, number: int) -> None:
        _pending.append(number)

    def wake(self) -> None:
        """End `sleep`, from any thread."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._writer, b"\0")

    def sleep(self, seconds: float) -> list[int]:
        """Sleep until a signal comes or a child ends, and return the signals received."""
        if not _pending and select.select([self._reader], [], [], seconds)[0]:
            os.read(self._reader, 4096)
        return [_pending.pop(0) for _ in range(len(_pending))]


def name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
