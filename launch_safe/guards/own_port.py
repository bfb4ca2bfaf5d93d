"""Part of the `progress` guard: serves a process group that the script puts on a port of its own.

Under torchrun's variables, torch 2.1 to 2.13 assume that the launcher hosts the store, wherever
the script says it is. With `tcp://host:port` or a changed MASTER_PORT nobody does, and all ranks
wait in `init_process_group`. Without a launcher rank 0 would host it, so here it does.
"""

from __future__ import annotations

import contextlib
import os
import socket
from typing import Any

from launch_safe.guards.patching import Wrapper, wraps

_servers: list[Any] = []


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


def host_store(module: Any) -> None:
    """Patches `torch.distributed.rendezvous`."""

    @wraps(module, "_create_c10d_store")
    def _create(
        original: Wrapper, hostname: str, port: int, rank: int, *args: Any, **kwargs: Any
    ) -> Any:
        expects_launcher = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if rank == 0 and expects_launcher and 0 < port < 1 << 16 and _is_free_here(hostname, port):
            options = {"is_master": True, "wait_for_workers": False, "multi_tenant": True}
            _servers.append(module.TCPStore(hostname, port, **options))
        return original(hostname, port, rank, *args, **kwargs)
