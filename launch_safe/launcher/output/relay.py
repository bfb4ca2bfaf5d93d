"""Carries the ranks' output to the launcher's, a whole line at a time."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import pty
import select
import subprocess
import termios
import threading
import time
import tty

from launch_safe import messages
from launch_safe.launcher import signals
from launch_safe.launcher.output.lines import Lines
from launch_safe.launcher.processes import Spec

_CHUNK = 1 << 16
_TICK, _IDLE_TICK = 0.05, 0.5
# How long an unfinished line waits for its end: where someone may be looking at a prompt, where
# only this launcher writes, and where other nodes' lines could run into it.
_AT_ONCE, _ON_ONE_NODE, _AMONG_NODES = 0.05, 5.0, 30.0
_DRAIN_PATIENCE = 2.0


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
                # The signal that asks for a last save may have ended the `tee` that we write to.
                self.is_gone = error.errno == errno.EPIPE and not signals.seen
                return


class Relay:
    def __init__(self, ranks: int, launchers: int) -> None:
        """`ranks` and `launchers`: of the whole job."""
        self._ranks, self._launchers = ranks, launchers
        self._targets = {fd: _Target(fd) for fd in (1, 2) if _is_open(fd)}
        if len(self._targets) == 2 and os.path.sameopenfile(1, 2):
            self._targets[1] = self._targets[2]
        self._sources: dict[int, tuple[Lines, _Target]] = {}
        self._lock = threading.RLock()
        messages.before_saying(self._end_line)
        threading.Thread(target=self._run, daemon=True).start()

    def connect(self, spec: Spec) -> None:
        """Streams that lead to one file share a pipe, which keeps their order."""
        ends: dict[_Target, int] = {}
        for fd, target in self._targets.items():
            # One rank mixes with nobody. All that it may need is a rein on its progress bars.
            needless = self._ranks == 1 and (target.is_terminal or target.fd == 1)
            if not needless and not (spec.stdout, spec.stderr)[fd - 1]:
                spec.pipes[fd] = ends[target] = ends.get(target) or self._open(target)

    def _open(self, target: _Target) -> int:
        reader, writer = _terminal_like(target.fd) or os.pipe()
        os.set_blocking(reader, False)
        among_nodes = self._launchers > 1 and not target.is_terminal
        patience = _AMONG_NODES if among_nodes else _ON_ONE_NODE
        if target.is_terminal or self._ranks == 1:
            patience = _AT_ONCE
        with self._lock:
            self._sources[reader] = Lines(patience, not target.is_terminal, among_nodes), target
        return writer

    def drain(self) -> None:
        """Pass on all that has been written so far."""
        deadline = time.monotonic() + _DRAIN_PATIENCE
        with self._lock:
            while self._pump(0) and time.monotonic() < deadline:
                pass
            for lines, target in self._sources.values():
                target.write(lines, lines.rest())

    def close(self) -> None:
        """What the ranks have left running may write on after the launcher has gone."""
        self.drain()
        with self._lock:
            while self._sources:
                reader, (_, target) = self._sources.popitem()
                os.set_blocking(reader, True)
                with contextlib.suppress(OSError):
                    subprocess.Popen(
                        ["cat"], stdin=reader, stdout=target.fd, stderr=subprocess.DEVNULL
                    )

    def _end_line(self) -> None:
        if 2 in self._targets and self._lock.acquire(timeout=1):
            self._targets[2].end_line()
            self._lock.release()

    def _run(self) -> None:
        while True:
            sources = list(self._sources.values())
            is_idle = sources and not any(lines.is_waiting for lines, _ in sources)
            self._pump(_IDLE_TICK if is_idle else _TICK)

    def _pump(self, timeout: float) -> bool:
        poller = select.poll()
        for reader in list(self._sources):
            poller.register(reader, select.POLLIN)
        ready = poller.poll(timeout * 1000)
        with self._lock:
            for reader, _ in ready:
                if reader in self._sources:
                    self._read(reader)
            for lines, target in self._sources.values():
                target.write(lines, lines.overdue())
        return bool(ready)

    def _read(self, reader: int) -> None:
        lines, target = self._sources[reader]
        try:
            data = os.read(reader, _CHUNK)
        except BlockingIOError:
            return
        except OSError:  # How a terminal says that its last writer has gone.
            data = b""
        target.write(lines, lines.feed(data) if data else lines.rest())
        if not data or target.is_gone:  # Then the rank gets the broken pipe, as it would have.
            del self._sources[reader]
            os.close(reader)


def _is_open(fd: int) -> bool:
    try:
        return os.get_inheritable(fd)
    except OSError:
        return False


def _terminal_like(fd: int) -> tuple[int, int] | None:
    """A terminal of the same size, so that a rank still draws its bars and colours."""
    try:
        size = fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8))
        reader, writer = pty.openpty()
    except OSError:
        return None
    fcntl.ioctl(writer, termios.TIOCSWINSZ, size)
    tty.setraw(writer)
    return reader, writer
