"""Turns signals into a list that the launcher's loop reads, and into a way to sleep until one."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
STARTED = time.time()  # The command line imports this file before any slow one.

seen: set[int] = set()
_pending: list[int] = []


def _note(number: int, _: object) -> None:
    seen.add(number)
    _pending.append(number)


def hold_early() -> None:
    """Until there are ranks to pass them to, these wait, and do not end the job."""
    for number in PASSED_ON:
        signal.signal(number, _note)


def is_ending() -> bool:
    """For a wait outside the launcher's loop."""
    return any(number in STOPPING for number in _pending)


class Signals:
    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        for end in (self._reader, self._writer):
            os.set_blocking(end, False)
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in STOPPING + PASSED_ON:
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
        """Until a signal comes or a child ends. Returns the signals received."""
        if not _pending and select.select([self._reader], [], [], seconds)[0]:
            os.read(self._reader, 4096)
        return [_pending.pop(0) for _ in range(len(_pending))]


def name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
