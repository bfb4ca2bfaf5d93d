"""The process that copies the ranks' output to the launcher's streams, a whole line at a time.

It is no thread of the launcher, so that the ranks can write on while the launcher is stopped.
`relay.py` starts it and sends it requests. It exits when the launcher and all writers have gone.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import select
import signal
import socket
import time
from typing import Any

from launch_safe.launcher import signals
from launch_safe.launcher.output.lines import Lines

REQUEST_BYTES = 128  # Each request is a JSON list, padded to this size, and gets one line back.
TAIL_BYTES = 1 << 16
_CHUNK = 1 << 16
_TICK, _IDLE_TICK = 0.05, 0.5
_DRAIN_PATIENCE = 2.0
_SIGNAL_DELAY = 0.25


def _was_signalled() -> bool:
    """The signal that asks for a last save may have ended the `tee` that we write to."""
    if not signals.seen:
        time.sleep(_SIGNAL_DELAY)  # The launcher may be about to pass one on.
    return bool(signals.seen)


class _Target:
    """One of the launcher's own streams."""

    def __init__(self, fd: int) -> None:
        self.fd, self.is_terminal, self.is_gone = fd, os.isatty(fd), False
        self._open_line: tuple[object, bool] | None = None  # whose, and whether it is a bar

    def write(self, source: object, data: bytes) -> None:
        if not data:
            return
        owner, is_bar = self._open_line or (source, False)
        if owner is not source and not (is_bar and data.startswith(b"\r")):
            data = b"\n" + data
        last = data.rpartition(b"\n")[2]
        self._open_line = (source, b"\r" in last) if last else None
        self._put(data)

    def end_line(self) -> None:
        if self._open_line:
            self._open_line = None
            self._put(b"\n")

    def _put(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self.fd, data) :]
            except BlockingIOError:
                select.select([], [self.fd], [])
            except OSError as error:  # A full disk costs the output, and not the job.
                self.is_gone = error.errno == errno.EPIPE and not _was_signalled()
                return


class Pump:
    def __init__(self, launcher: socket.socket) -> None:
        self._launcher: socket.socket | None = launcher
        self._targets = {fd: _Target(fd) for fd in (1, 2)}
        self._sources: dict[int, tuple[Lines, _Target, bytearray]] = {}
        self._tails: dict[int, bytearray] = {}  # the end of each rank's stderr

    def run(self) -> None:
        while self._launcher or self._sources:
            waits = any(lines.is_waiting for lines, _, _ in self._sources.values())
            ready = self._poll(_TICK if waits else _IDLE_TICK, self._launcher)
            self._copy(ready)
            if self._launcher and self._launcher.fileno() in ready:
                self._answer(self._launcher)
            if not self._launcher:
                self._close_unused()

    def _close_unused(self) -> None:
        """Whoever reads one of the launcher's streams waits until nobody holds it open."""
        for fd in self._targets.keys() - {target.fd for _, target, _ in self._sources.values()}:
            with contextlib.suppress(OSError):
                os.close(self._targets.pop(fd).fd)

    def _answer(self, launcher: socket.socket) -> None:
        request, readers = b"", list[int]()
        with contextlib.suppress(OSError):
            request, readers, *_ = socket.recv_fds(launcher, REQUEST_BYTES, 1)
        if not request:
            self._launcher = None
            return
        name, *args = json.loads(request)
        answer = getattr(self, name)(*readers, *args)
        with contextlib.suppress(OSError):
            launcher.sendall(json.dumps(answer).encode() + b"\n")

    def add(self, reader: int, fd: int, rank: int, patience: float, ends_lines: bool) -> None:
        os.set_blocking(reader, False)
        target, tail = self._targets[fd], bytearray()
        self._sources[reader] = Lines(patience, not target.is_terminal, ends_lines), target, tail
        if fd == 2:
            self._tails[rank] = tail

    def drain(self) -> None:
        deadline = time.monotonic() + _DRAIN_PATIENCE
        while (ready := self._poll(0)) and time.monotonic() < deadline:
            self._copy(ready)
        for lines, target, _ in self._sources.values():
            target.write(lines, lines.rest())

    def end_line(self) -> None:
        self._targets[2].end_line()

    def tail(self, rank: int) -> str:
        return self._tails.get(rank, b"").decode(errors="replace")

    def _poll(self, timeout: float, also: Any = None) -> list[int]:
        poller = select.poll()
        for reader in [*self._sources, *filter(None, [also])]:
            poller.register(reader, select.POLLIN)
        return [reader for reader, _ in poller.poll(timeout * 1000)]

    def _copy(self, ready: list[int]) -> None:
        for reader in ready:
            if reader in self._sources:
                self._read(reader)
        for lines, target, _ in self._sources.values():
            target.write(lines, lines.overdue())

    def _read(self, reader: int) -> None:
        lines, target, tail = self._sources[reader]
        try:
            data = os.read(reader, _CHUNK)
        except BlockingIOError:
            return
        except OSError:  # How a terminal says that its last writer has gone.
            data = b""
        tail += data
        del tail[:-TAIL_BYTES]
        target.write(lines, lines.feed(data) if data else lines.rest())
        if not data or target.is_gone:  # Then the rank gets the broken pipe, as it would have.
            del self._sources[reader]
            os.close(reader)


def main(descriptor: int) -> None:
    """It starts with these signals blocked. They do not end it: the ranks may have more to say."""
    for number in signals.HANDLED:
        signal.signal(number, lambda number, _: signals.seen.add(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.HANDLED)
    Pump(socket.socket(fileno=descriptor)).run()
