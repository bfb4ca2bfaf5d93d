"""One idle connection from each launcher to the lead. When it closes, the other end is gone.

The kernel closes it at once when a launcher is killed, and its keep-alive probes find a node
that has vanished. Unlike a heartbeat, it raises no alarm for a process that is only suspended.
"""

from __future__ import annotations

import selectors
import socket
import threading
import time

from launch_safe.launcher.rendezvous import network

# A node is lost after 10 s of silence and then 10 unanswered probes, 5 s apart.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 10}


def _keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Lifelines:
    """Every launcher also listens, so that its peers can test its addresses."""

    def __init__(self, loopback: bool) -> None:
        listener = network.listen([0], loopback)
        if listener is None:
            raise OSError("no free port to listen on")
        self._listener = listener
        self.port: int = listener.getsockname()[1]
        self.closed: list[str] = []  # the names of the launchers that are gone, in order
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        threading.Thread(target=self._watch, daemon=True).start()

    def attach(self, address: str, port: int, own_name: str, lead_name: str) -> str | None:
        """Tie this launcher to the lead. Returns our address on that connection."""
        connection = network.connect(address, port)
        if connection is None:
            return None
        _keep_alive(connection)
        connection.sendall(own_name.encode())
        self._selector.register(connection, selectors.EVENT_READ, bytearray(lead_name.encode()))
        return connection.getsockname()[0]

    def _watch(self) -> None:
        while True:
            for key, _ in self._selector.select(1):
                if key.fileobj is self._listener:
                    self._accept()
                elif isinstance(key.fileobj, socket.socket):
                    self._read(key.fileobj, key.data)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
            _keep_alive(connection)
            self._selector.register(connection, selectors.EVENT_READ, bytearray())
        except OSError:
            time.sleep(0.05)  # With no file to spare, the listener stays ready.

    def _read(self, connection: socket.socket, name: bytearray) -> None:
        try:
            data = connection.recv(256)
        except OSError:
            data = b""
        if data and len(name) < 256:
            name += data
            return
        self._selector.unregister(connection)
        connection.close()
        if name:
            self.closed.append(name.decode(errors="replace"))
