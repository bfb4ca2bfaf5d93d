"""Starts the writer process of background saves when a rank first asks for it, and ends it."""

from __future__ import annotations

import contextlib
import secrets
import select
import signal
import socket
import subprocess
import sys

from launch_safe.launcher import signals
from launch_safe.protocol.background import identity
from launch_safe.protocol.config import WriterAddress
from launch_safe.util.log import debug

# With the launcher's `sys.path`, so that neither the stub nor the script's folder is on it.
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from launch_safe.background.writer import main; main(int(sys.argv[1]))"
)


def _ignore_signals() -> None:
    """A scheduler signals every process of the step, and a save must still end."""
    for number in signals.HANDLED:
        signal.signal(number, signal.SIG_IGN)


class SaveWriter:
    """One attempt's. Until a rank connects, it is only a socket."""

    def __init__(self, is_wanted: bool) -> None:
        self.address: WriterAddress | None = None
        self.env: dict[str, str] = {}  # a rank's, which has the run, the store and the interface
        self._listener: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._is_finishing = False
        if is_wanted and sys.platform == "linux":
            with contextlib.suppress(OSError):
                name, listener = (
                    f"\0launch-safe-{secrets.token_hex(8)}",
                    socket.socket(socket.AF_UNIX),
                )
                listener.bind(name)
                listener.listen()
                self.address, self._listener = WriterAddress(name, identity()), listener

    @property
    def is_running(self) -> bool:
        return bool(self._process and self._process.poll() is None)

    @property
    def has_died(self) -> bool:
        return bool(self._process and self._process.poll())

    def start_if_asked(self) -> None:
        if not (listener := self._listener):
            return
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        if not poller.poll(0):
            return
        self._listener = None
        env = {**self.env, "PYTHONPATH": "", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        env.pop("RANK", None)
        with listener, contextlib.suppress(OSError):  # The ranks then save in the foreground.
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(listener.fileno()), *sys.path],
                env=env,
                stdin=subprocess.PIPE,
                bufsize=0,
                pass_fds=[listener.fileno()],
                start_new_session=True,
                preexec_fn=_ignore_signals,
            )
            debug("started the writer process as pid %d", self._process.pid)

    def finish(self) -> None:
        """Have it exit once its saves are over. Called when no rank runs any more."""
        if self._listener:
            self._listener.close()
            self._listener = None
        if self._process and self._process.stdin and not self._is_finishing:
            self._is_finishing = True
            with contextlib.suppress(OSError):
                self._process.stdin.write(b"\n")

    def kill(self) -> None:
        if self._process:
            self._process.kill()
