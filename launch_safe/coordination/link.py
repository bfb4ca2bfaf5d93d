"""A TCP connection between two ranks, for file contents.

It uses the interface that gloo would, which the launchers have tested. It is no gloo group,
because gloo can take a stray client of its port for the peer.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator

from launch_safe.coordination import board
from launch_safe.coordination.job import PeerFailed
from launch_safe.coordination.listener import greet

_CONNECT_TIMEOUT = 120.0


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


def connect(address: str, port: int, token: str) -> socket.socket:
    with _blaming_peer(f"cannot reach the rank at {address} port {port} to copy files"):
        connection = socket.create_connection((address, port), _CONNECT_TIMEOUT)
        connection.settimeout(None)
        greet(connection, token)
    return connection


@contextlib.contextmanager
def _blaming_peer(text: str = "the connection for copying files broke") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PeerFailed(f"{text}: {error}") from error


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def send(self, chunk: memoryview) -> None:
        with _blaming_peer():
            self._connection.sendall(chunk)
        board.own().beats += 1

    def receive(self, chunk: memoryview) -> None:
        with _blaming_peer():
            while chunk:
                if not (count := self._connection.recv_into(chunk)):
                    raise ConnectionError("Connection closed by peer")
                chunk = chunk[count:]
        board.own().beats += 1

    def close(self) -> None:
        """The peer's next send or receive fails."""
        self._connection.close()
