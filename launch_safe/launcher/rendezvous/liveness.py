"""Notices a lost launcher, by an idle connection from each one to the lead.

The kernel closes that at once when a launcher is killed, and its keep-alive probes find a node
that has vanished. Unlike a heartbeat, it raises no alarm for a process that is only suspended.
"""

import contextlib
import secrets
import selectors
import socket
import time

from launch_safe.distributed.connections import TokenListener, greet
from launch_safe.util import network
from launch_safe.util.log import debug
from launch_safe.util.threads import start_thread

_RETRY_INTERVAL = 2.0


class Liveness:
    """One launcher's connections. Followers listen too, so the lead can test their addresses."""

    def __init__(self, loopback: bool) -> None:
        listener = network.listen([0], loopback)
        if listener is None:
            raise OSError("no free port to listen on")
        self.port: int = listener.getsockname()[1]
        self.token = secrets.token_hex(8)  # A client without it is no launcher of this job.
        self.closed: list[str] = []  # the names of the launchers that are gone, in order
        self._listener = TokenListener(listener, self.token)
        self._selector = selectors.DefaultSelector()
        start_thread("liveness.accept", self._accept)
        start_thread("liveness.watch", self._watch)

    def attach(self, address: str, port: int, token: str, own_name: str, lead_name: str) -> bool:
        """Connect to the lead. If that fails, return False and keep trying in the background."""

        def connect() -> bool:
            if connection := network.connect(address, port):
                with contextlib.suppress(OSError):
                    greet(connection, token, own_name)
                    self._add(connection, lead_name)
                    return True
                connection.close()
            return False

        def retry() -> None:
            while not connect():
                time.sleep(_RETRY_INTERVAL)

        if connect():
            return True
        start_thread("liveness.connect", retry)
        return False

    def _add(self, connection: socket.socket, name: str) -> None:
        network.keep_alive(connection)
        self._selector.register(connection, selectors.EVENT_READ, name)

    def _accept(self) -> None:
        while True:
            for connection, name in self._listener.accept(1):
                self._add(connection, name)

    def _watch(self) -> None:
        """Note each connection that closes. After the greeting, only that makes one readable."""
        while True:
            for key, _ in self._selector.select(1):
                self._selector.unregister(key.fileobj)
                assert isinstance(key.fileobj, socket.socket)
                key.fileobj.close()
                debug("the connection to %s has closed", key.data)
                self.closed.append(key.data)
