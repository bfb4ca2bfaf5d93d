"""Addresses, ports and interfaces."""

from __future__ import annotations

import contextlib
import hashlib
import ipaddress
import os
import socket
from collections.abc import Iterable
from pathlib import Path

import psutil

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500
_DERIVED_PORTS = 7
_CONNECT_TIMEOUT = 3.0
_BACKLOG = 65535  # The kernel lowers it to its own limit.
_NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"
# A node is lost after 10 s of silence and then 10 unanswered probes, 5 s apart.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 10}
_IP = (socket.AF_INET, socket.AF_INET6)


def ports(asked: int | None, job: str) -> list[int]:
    """Return the ports that a job's launchers try, in order. Ours lie below the dynamic range."""
    digest = hashlib.sha256(job.encode()).digest()
    derived = [
        20000 + int.from_bytes(digest[2 * i : 2 * i + 2], "big") % 9000
        for i in range(_DERIVED_PORTS)
    ]
    return derived if asked == 0 else [asked or DEFAULT_PORT, *derived]


def listen(candidates: Iterable[int], loopback: bool) -> socket.socket | None:
    for port in candidates:
        with contextlib.suppress(OSError):
            if not loopback and socket.has_dualstack_ipv6():
                return socket.create_server(
                    ("::", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=_BACKLOG
                )
            return socket.create_server((LOOPBACK if loopback else "", port), backlog=_BACKLOG)
    return None


def connect(address: str, port: int) -> socket.socket | None:
    try:
        return socket.create_connection((address, port), _CONNECT_TIMEOUT)
    except (OSError, UnicodeError):
        return None


def keep_alive(connection: socket.socket) -> None:
    """Have the kernel close an idle connection whose peer has vanished."""
    with contextlib.suppress(OSError):  # It has been reset, which its next read shows.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            if hasattr(socket, option):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def reachable(address: str, port: int) -> bool:
    if connection := connect(address, port):
        connection.close()
    return connection is not None


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


def _all_interfaces() -> dict[str, str]:
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return {
        entry.address: name
        for family in _IP
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family and name.partition(":")[0] in up
    }


def interfaces() -> dict[str, str]:
    """Map each address to its interface, if that is up: IPv4 first, then in the kernel's order.

    Link-local IPv6 addresses are left out.
    """
    return {address: name for address, name in _all_interfaces().items() if "%" not in address}


def own_addresses() -> list[str]:
    return [address for address in interfaces() if not is_loopback(address)]


def resolve_here(host: str) -> str | None:
    """Return the first of `host`'s addresses that belongs to this machine."""
    with contextlib.suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return str(address[0])
    return None


def backend_defaults() -> dict[str, str]:
    """Return the address that each backend would offer its peers, by the variable that changes it.

    gloo takes what the host's name resolves to. NCCL takes the first InfiniBand interface, or
    else the first that is no loopback or container bridge, even if it has only a link-local
    address. It sends that with this host's number for the interface, which the peer uses as it is.
    """
    found = _all_interfaces()
    infiniband = [address for address, name in found.items() if name.startswith("ib")]
    others = [a for a, name in found.items() if not name.startswith(("lo", "docker", "virbr"))]
    nccl, _, scope = next(iter(infiniband + others), LOOPBACK).partition("%")
    return {
        "GLOO_SOCKET_IFNAME": resolve_here(socket.gethostname()) or LOOPBACK,
        _NCCL_INTERFACE: f"{nccl}%{socket.if_nametoindex(scope)}" if scope else nccl,
    }


def unusable(defaults: dict[str, str], known_good: str, port: int) -> list[str]:
    """Return those of another host's `backend_defaults` that cannot be reached from here."""
    works = {
        address: address == known_good or (not is_loopback(address) and reachable(address, port))
        for address in set(defaults.values())
    }
    return [variable for variable, address in defaults.items() if not works[address]]


def _nccl_files_choose_interface() -> bool:
    """Look in NCCL's two config files, which a variable of ours would overrule."""
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in (own, "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            if f"\n{_NCCL_INTERFACE}=" in "\n" + Path(path).read_text(errors="replace"):
                return True
    return False


def pin(variables: Iterable[str], address: str) -> dict[str, str]:
    """Return the settings that make these backends use the interface that has `address`."""
    name = interfaces().get(address)
    variables = [v for v in variables if v != _NCCL_INTERFACE or not _nccl_files_choose_interface()]
    # NCCL reads a bare name as a prefix.
    return {v: f"={name}" if v.startswith("NCCL") else name for v in variables} if name else {}
