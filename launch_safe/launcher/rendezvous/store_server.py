"""Serves the job's stores from a child process of the lead launcher.

Ranks use the store while they train, so it must answer while the launcher is stopped by SIGSTOP
or a debugger. The child is a fork, which saves a second import of torch. It ignores the job's
signals, and exits when the launcher does.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import socket
from typing import NoReturn

from launch_safe.distributed.store import Store
from launch_safe.launcher.signals import HANDLED
from launch_safe.protocol.exit_codes import EXIT_LOST, LaunchError
from launch_safe.util import network

_SERVING = b"serving"


class StoreServer:
    def __init__(self) -> None:
        import torch.distributed  # noqa: F401  Before the fork, so that both processes have it.

        self._channel, theirs = socket.socketpair()
        if not os.fork():
            _run_child(theirs)
        theirs.close()

    def host(self, listener: socket.socket) -> None:
        """Serve a new store on `listener`, and close it here. The first and the latest stay up."""
        port, answer = listener.getsockname()[1], b""
        with contextlib.suppress(OSError):
            with listener:
                socket.send_fds(self._channel, [b"1"], [listener.fileno()])
            self._channel.sendall(b"2")  # Only the child has the socket now.
            answer = self._channel.recv(4096)
        if answer != _SERVING:
            reason = answer.decode(errors="replace") or "its process has ended"
            raise LaunchError(f"cannot serve the job's store on port {port}: {reason}", EXIT_LOST)

    def connect(self, listener: socket.socket) -> Store:
        """Host a store on `listener`, and return a client of it."""
        port = listener.getsockname()[1]
        self.host(listener)
        return Store.connect(network.LOOPBACK, port)


def _run_child(channel: socket.socket) -> NoReturn:
    try:
        _detach(channel.fileno())
        stores: list[Store] = []
        while (descriptors := socket.recv_fds(channel, 1, 1)[1]) and channel.recv(1):
            try:
                stores[1:] = [Store.host(socket.socket(fileno=descriptors[0]))]
                channel.sendall(_SERVING)
            except RuntimeError as error:
                channel.sendall(str(error).partition("\n")[0].encode())
    finally:
        os._exit(0)


def _detach(keep: int) -> None:
    """Give up the launcher's signals and files: its peers take their closing for its end."""
    for number in HANDLED:
        signal.signal(number, signal.SIG_IGN)
    os.setsid()
    gc.freeze()  # Collecting an inherited socket would close a descriptor that is in use again.
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {keep}:
        with contextlib.suppress(OSError):
            os.close(descriptor)
    while os.open(os.devnull, os.O_RDWR) < 2:
        pass
