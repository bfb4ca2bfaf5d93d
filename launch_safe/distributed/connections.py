"""TCP connections that open with a token, and the channel that carries files between two ranks.

Our ports also get health checks and service scans. Those clients are closed and forgotten.

A channel uses the interface that gloo would, which the launchers have tested. It is no gloo group,
because gloo can take a stray client of its port for the peer.
"""

import contextlib
import os
import selectors
import socket
import time
from collections.abc import Iterator

from launch_safe.distributed.job import PeerFailed
from launch_safe.protocol import shm
from launch_safe.protocol.ranks import Endpoint

_GREETING_BYTES = 256
_ACCEPTS_AT_ONCE = 64
_CONNECT_TIMEOUT = 120.0
# A client that has not finished its greeting by then is dropped, so it holds no file for long.
_GREETING_TIMEOUT = 30.0


def greet(connection: socket.socket, token: str, name: str = "") -> None:
    """Identify a new connection to the `TokenListener` at its other end."""
    connection.sendall((token + name).encode()[:_GREETING_BYTES].ljust(_GREETING_BYTES))


class TokenListener:
    """Accepts only the clients that open with its token."""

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


def _own_addresses() -> Iterator[str]:
    """Yield this host's addresses in gloo's order of preference."""
    import psutil

    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    for entry in psutil.net_if_addrs().get(interface, []):
        if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address:
            yield entry.address
    with contextlib.suppress(OSError, UnicodeError):
        for *_, address in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            yield str(address[0])


def listen() -> socket.socket:
    for address in _own_addresses():
        with contextlib.suppress(OSError):
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            return socket.create_server((address, 0), family=family)
    return socket.create_server(("127.0.0.1", 0))


def connect(peer: Endpoint) -> socket.socket:
    with _blaming_peer(f"cannot reach the rank at {peer} to copy files"):
        connection = socket.create_connection((peer.address, peer.port), _CONNECT_TIMEOUT)
        connection.settimeout(None)
        greet(connection, peer.token)
    return connection


@contextlib.contextmanager
def _blaming_peer(text: str = "the connection for copying files broke") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PeerFailed(f"{text}: {error}") from error


class FileChannel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def send(self, chunk: memoryview) -> None:
        with _blaming_peer():
            self._connection.sendall(chunk)
        shm.own().progress_count += 1

    def receive(self, chunk: memoryview) -> None:
        with _blaming_peer():
            while chunk:
                if not (count := self._connection.recv_into(chunk)):
                    raise ConnectionError("Connection closed by peer")
                chunk = chunk[count:]
        shm.own().progress_count += 1

    def close(self) -> None:
        """Close the connection, so that the peer's next send or receive fails."""
        self._connection.close()
