"""How a launcher finds its job's store among hosts and ports that other programs may hold."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from launch_safe.coordination.store import Store
from launch_safe.coordination.waiting import pause
from launch_safe.launcher.rendezvous import network

HELLO = "hello"
MAX_HOSTS = 64


@dataclass(frozen=True)
class Found:
    store: Store
    host: str  # as it was tried
    address: str  # what that resolved to
    own_address: str
    port: int
    hello: dict[str, Any]


def knock(host: str, port: int, identity: str) -> Found | None:
    """Never returns if the port belongs to a program that accepts and stays silent."""
    connection = network.connect(host, port)
    if connection is None:
        return None
    with contextlib.suppress(OSError, RuntimeError, ValueError, AttributeError), connection:
        address, own_address = connection.getpeername()[0], connection.getsockname()[0]
        connection.close()
        store = Store.connect(address, port, timeout=10)
        hello = store.get(HELLO)
        if hello and hello.get("identity") == identity:
            return Found(store, host, address, own_address, port, hello)
    return None


class Search:
    """Knocks on each host and port from a thread of its own, so that none can hold up the rest."""

    def __init__(self, identity: str, ports: list[int], tasks: int = 1) -> None:
        self._identity, self._ports, self._tasks = identity, ports, tasks
        self.hosts: list[str] = []
        self._found: queue.SimpleQueue[Found] = queue.SimpleQueue()
        self._over = threading.Event()

    def add(self, hosts: Iterable[str]) -> None:
        for host in hosts:
            if host not in self.hosts and len(self.hosts) < MAX_HOSTS:
                self.hosts.append(host)
                for port in self._ports:
                    threading.Thread(target=self._try, args=(host, port), daemon=True).start()

    def _try(self, host: str, port: int) -> None:
        start, seen = time.monotonic(), None
        while not self._over.is_set():
            # One port can serve several launches of a step, one after the other.
            if (found := knock(host, port, self._identity)) and found.hello != seen:
                seen = found.hello
                self._found.put(found)
            waited, crowd = time.monotonic() - start, self._tasks * len(self._ports)
            self._over.wait(max(min(0.05 + waited / 10, 2), pause(waited, crowd)))

    def news(self) -> list[Found]:
        return [self._found.get() for _ in range(self._found.qsize())]

    def stop(self) -> None:
        self._over.set()
