"""The wrapper's end of its connection to a step's lead, which sends a `StepState` on each line."""

from __future__ import annotations

import contextlib
import secrets
import socket

from launch_safe.distributed.connections import TokenListener
from launch_safe.protocol import codec
from launch_safe.protocol.steps import StepState
from launch_safe.util import network
from launch_safe.util.polling import poll

_LAST_LINES = 2.0


class LeadListener:
    """Listens for one step."""

    def __init__(self, loopback: bool) -> None:
        if not (listener := network.listen([0], loopback)):
            raise OSError("no free port to listen on")
        self.port: int = listener.getsockname()[1]
        self.token = secrets.token_hex(8)
        self.state: StepState | None = None
        self.lead_is_gone = False  # it has exited, was killed, or its node is unreachable
        self._listener = TokenListener(listener, self.token)
        self._lead: socket.socket | None = None
        self._unread = b""

    def read(self) -> None:
        """Take in what has arrived, without waiting."""
        for _ in ("accept", "read the greeting"):
            for connection, _name in self._listener.accept(0):
                if self._lead:
                    self._lead.close()
                self._lead, self._unread, self.lead_is_gone = connection, b"", False
                connection.setblocking(False)
                network.keep_alive(connection)
        if not self._lead or self.lead_is_gone:
            return
        try:
            while data := self._lead.recv(1 << 16):
                self._unread += data
            self.lead_is_gone = True
        except OSError as error:
            self.lead_is_gone = not isinstance(error, BlockingIOError)
        *lines, self._unread = self._unread.split(b"\n")
        with contextlib.suppress(ValueError):  # A container may have another release.
            self.state = codec.loads(StepState, lines[-1]) if lines else self.state

    def finish(self) -> None:
        """Read the last lines, which srun's exit may have overtaken, and close."""

        def has_all() -> bool:
            self.read()
            return self.lead_is_gone or not self._lead

        poll(has_all, timeout=_LAST_LINES)
        self._listener.close()
        if self._lead:
            self._lead.close()
