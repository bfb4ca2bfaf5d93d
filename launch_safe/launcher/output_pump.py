"""The process that copies the ranks' output to the launcher's streams, a whole line at a time.

It is no thread of the launcher, so that the ranks can write on while the launcher is stopped.
`output.py` starts it and sends it requests. It exits when the launcher and all writers have gone.
It must start fast, so its request is declared here, without the imports of `protocol`.
"""

from __future__ import annotations

import contextlib
import enum
import errno
import json
import os
import re
import select
import signal
import socket
import time
from typing import NamedTuple

from launch_safe.launcher import signals

REQUEST_BYTES = 128  # Each request is padded to this size, and gets one JSON string back.
TAIL_BYTES = 1 << 16
_CHUNK = 1 << 16
_TICK, _IDLE_TICK = 0.05, 0.5
_DRAIN_TIMEOUT = 2.0
_SIGNAL_DELAY = 0.25
BAR_INTERVAL = 30.0
_LONGEST_LINE = 1 << 20
# tqdm draws `\r 50%|###   | 5/10 [00:01<00:01, 4.9it/s]`, and wipes it with spaces. A bar below
# another comes after a newline, and moves the cursor up again. Other text is never dropped.
_BAR = rb"\r([^\r\n]{0,1000}\[[0-9]+:[0-9:]+[^\r\n\]]{0,1000}\]) *"
_UP = rb"(?:\x1b\[A)"
_REDRAWN = re.compile(
    rb"(?:%s|\r +(?=\r|%s))(?:%s+(?:\n+|(?=\r))|(?=\r[^\n]))|\r%s+\n*" % (_BAR, _UP, _UP, _UP)
)
_DRAWING = re.compile(rb"(?:%s|\r +)%s*\r?" % (_BAR, _UP))


class Action(enum.IntEnum):
    ADD = 1  # copy from the descriptor that comes with the request
    DRAIN = 2
    END_LINE = 3  # on stderr, before a message of the launcher's
    TAIL = 4  # return the end of a rank's stderr


class Request(NamedTuple):
    action: Action
    rank: int = 0
    fd: int = 2  # the launcher's stream to copy to
    line_timeout: float = 0.0
    ends_lines: bool = False


class Lines:
    """Cuts one rank's output into whole lines, and thins out its progress bars for a file."""

    def __init__(self, timeout: float, thins_bars: bool, ends_lines: bool) -> None:
        """`timeout`: the seconds that an unfinished line waits. `ends_lines`: it is then ended."""
        self._timeout, self._thins_bars, self._ends_lines = timeout, thins_bars, ends_lines
        self._pending = self._bar = self._shown = b""
        self._since = self._bar_time = time.monotonic()

    @property
    def is_waiting(self) -> bool:
        """Whether it waits for the end of a line."""
        return bool(self._pending)

    def feed(self, data: bytes) -> bytes:
        was_text = self._pending and not self._drawing()
        text = self._pending + data
        if self._thins_bars and b"\r" in text:
            text = _REDRAWN.sub(self._take_bar, text)
        whole, newline, self._pending = text.rpartition(b"\n")
        if newline or not was_text:
            self._since = time.monotonic()
        if self._thins_bars and b"\r" in whole and (self._bar or _DRAWING.match(whole)):
            whole = re.sub(rb"(?m)^\r(?!$)", b"", whole)
            self._bar = b"" if _DRAWING.search(b"\r" + whole) else self._bar
        return whole + newline + (self.rest() if len(self._pending) > _LONGEST_LINE else b"")

    def overdue(self) -> bytes:
        now = time.monotonic()
        if drawing := self._drawing():
            self._bar = drawing[1] or self._bar
        elif self._pending and now - self._since > self._timeout:
            return self.rest()
        if self._bar and self._bar != self._shown and now - self._bar_time > BAR_INTERVAL:
            self._shown, self._bar_time = self._bar, now
            return self._bar + b"\n"
        return b""

    def rest(self) -> bytes:
        drawing = self._drawing()
        text, self._pending = self._pending, b""
        if drawing:
            return drawing[1] + b"\n" if drawing[1] else b""
        return text + b"\n" if text and self._ends_lines else text

    def _drawing(self) -> re.Match[bytes] | None:
        return _DRAWING.fullmatch(self._pending) if self._thins_bars else None

    def _take_bar(self, match: re.Match[bytes]) -> bytes:
        self._bar = match[1] or self._bar
        return b""


def _was_signalled() -> bool:
    """Return whether a signal that asks for a last save may have ended our reader, a `tee`."""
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
        """Close the streams that have no source: their readers wait until nobody holds them."""
        for fd in self._targets.keys() - {target.fd for _, target, _ in self._sources.values()}:
            with contextlib.suppress(OSError):
                os.close(self._targets.pop(fd).fd)

    def _answer(self, launcher: socket.socket) -> None:
        data, readers = b"", list[int]()
        with contextlib.suppress(OSError):
            data, readers, *_ = socket.recv_fds(launcher, REQUEST_BYTES, 1)
        if not data:
            self._launcher = None
            return
        request, answer = Request(*json.loads(data)), ""
        if request.action == Action.ADD:
            self._add(readers[0], request)
        elif request.action == Action.DRAIN:
            self._drain()
        elif request.action == Action.END_LINE:
            self._targets[2].end_line()
        else:
            answer = self._tails.get(request.rank, b"").decode(errors="replace")
        with contextlib.suppress(OSError):
            launcher.sendall(json.dumps(answer).encode() + b"\n")

    def _add(self, reader: int, request: Request) -> None:
        os.set_blocking(reader, False)
        target, tail = self._targets[request.fd], bytearray()
        lines = Lines(request.line_timeout, not target.is_terminal, request.ends_lines)
        self._sources[reader] = lines, target, tail
        if request.fd == 2:
            self._tails[request.rank] = tail

    def _drain(self) -> None:
        deadline = time.monotonic() + _DRAIN_TIMEOUT
        while (ready := self._poll(0)) and time.monotonic() < deadline:
            self._copy(ready)
        for lines, target, _ in self._sources.values():
            target.write(lines, lines.rest())

    def _poll(self, timeout: float, also: socket.socket | None = None) -> list[int]:
        poller = select.poll()
        for reader in [*self._sources, *([also.fileno()] if also else [])]:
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
    """Run the pump. Its signals come blocked, and do not end it: the ranks may write more."""
    for number in signals.HANDLED:
        signal.signal(number, lambda number, _: signals.seen.add(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.HANDLED)
    Pump(socket.socket(fileno=descriptor)).run()
