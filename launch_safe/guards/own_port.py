"""Part of the `progress` guard: serves a process group that the script puts on a port of its own.

Under torchrun's variables, torch 2.1 to 2.13 assume that the launcher hosts the store, wherever
the script says it is. With `tcp://host:port` or a changed MASTER_PORT nobody does, and all ranks
wait in `init_process_group`. Without a launcher rank 0 would host it, so here it does.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
from datetime import timedelta
from typing import Any

from launch_safe import variables
from launch_safe.coordination.waiting import poll
from launch_safe.guards.patching import Wrapper, wraps

_CONNECT_TIMEOUT = 3.0


def _is_free_here(host: str, port: int) -> bool:
    """Return whether `host` is this machine, and nothing on it listens on `port`."""
    try:
        socket.create_server(("", port)).close()
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError:
        return False
    for family, _, _, _, address in addresses:
        with contextlib.suppress(OSError), socket.create_server(address, family=family):
            return True
    return False


def _refuses(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), _CONNECT_TIMEOUT).close()
    except OSError as error:  # Any other error is left to torch.
        return isinstance(error, ConnectionRefusedError)
    return False


def _await_server(host: str, port: int, timeout: timedelta) -> None:
    """The signal that asks for a stack breaks torch's own wait, and in 2.1 that ends the rank."""
    if not poll(lambda: not _refuses(host, port), timeout=timeout.total_seconds()):
        raise RuntimeError(
            f"Timed out waiting for {host} to listen on port {port}, where the script puts its "
            "process group. Rank 0 must run on that host, and make the same call."
        )


def _serve(module: Any, host: str, port: int, world_size: int, timeout: timedelta) -> Any:
    """Returns when all ranks have connected."""
    return module.TCPStore(host, port, world_size, True, timeout, multi_tenant=True)


def host_store(module: Any) -> None:
    """Patches `torch.distributed.rendezvous`."""

    @wraps(module, "_create_c10d_store")
    def _create(
        original: Wrapper,
        hostname: str,
        port: int,
        rank: int,
        world_size: int,
        timeout: timedelta,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def create() -> Any:
            return original(hostname, port, rank, world_size, timeout, *args, **kwargs)

        expects_launcher = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if not expects_launcher or not 0 < port < 1 << 16:
            return create()
        if rank != 0 or not _is_free_here(hostname, port):
            if port != json.loads(os.environ.get(variables.JOB, "{}")).get(
                "port"
            ):  # the launcher's
                _await_server(hostname, port, timeout)
            return create()
        # The server stands in for rank 0's client, so that it closes with the group. A later group
        # on this port would otherwise find the keys of this one.
        server, store_class = _serve(module, hostname, port, world_size, timeout), module.TCPStore
        module.TCPStore = lambda *_, **__: server
        try:
            return create()
        finally:
            module.TCPStore = store_class
