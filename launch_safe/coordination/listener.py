"""Accepts only the TCP clients that open with a given token.

Our ports also get health checks and service scans. Those clients are closed and forgotten.
"""

from __future__ import annotations

import contextlib
import selectors
import socket
import time

_GREETING_BYTES = 256
_ACCEPTS_AT_ONCE = 64
# A client that has not finished its greeting by then is dropped, so it holds no file for long.
_GREETING_TIMEOUT = 30.0


def greet(connection: socket.socket, token: str, name: str = "") -> None:
    """Identify a new connection to the `TokenListener` at its other end."""
    connection.sendall((token + name).encode()[:_GREETING_BYTES].ljust(_GREETING_BYTES))


class TokenListener:
    def __init__(self, listener: socket.socket, token: str) -> None:
        self._listener, self._token = listener, token.encode()
        self._deadlines: dict[socket.socket, float] = {}  # for the unfinished greetings
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def accept(self, timeout: float) -> list[tuple[socket.socket, str]]:
        """Return the clients whose greeting has just been completed, each with its name."""
        greeted = []
        for key, _ in self._selector.select(timeout):
            if key.fileobj is self._listener:
                self._admit()
            elif isinstance(key.fileobj, socket.socket) and self._read(key.fileobj, key.data):
                name = key.data[len(self._token) :].decode(errors="replace").rstrip()
                greeted.append((key.fileobj, name))
        now = time.monotonic()
        for connection in [each for each, deadline in self._deadlines.items() if deadline < now]:
            self._forget(connection).close()
        return greeted

    def close(self) -> None:
        for connection in [*self._deadlines, self._listener]:
            connection.close()
        self._selector.close()

    def _admit(self) -> None:
        try:
            for _ in range(_ACCEPTS_AT_ONCE):
                connection = self._listener.accept()[0]
                connection.setblocking(True)
                self._selector.register(connection, selectors.EVENT_READ, bytearray())
                self._deadlines[connection] = time.monotonic() + _GREETING_TIMEOUT
        except BlockingIOError:
            pass
        except OSError:
            time.sleep(0.05)  # With no file to spare, the listener stays ready.

    def _read(self, connection: socket.socket, greeting: bytearray) -> bool:
        """Read more of a greeting. Return whether it is complete and has the token."""
        data = b""
        with contextlib.suppress(OSError):
            data = connection.recv(_GREETING_BYTES - len(greeting))
        greeting += data
        if not data or not self._token.startswith(greeting[: len(self._token)]):
            self._forget(connection).close()
            return False
        if len(greeting) < _GREETING_BYTES:
            return False
        self._forget(connection)
        return True

    def _forget(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        del self._deadlines[connection]
        return connection
