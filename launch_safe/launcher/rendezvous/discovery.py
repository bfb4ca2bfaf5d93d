"""How a launcher finds its job's store among hosts and ports that other programs may hold.

Two more ways for the lead to say where it is, when the scheduler's host names do not.

A signpost is a small file in the working folder and in the home folder, either of which the
nodes may share. mpi4py needs no shared disk. What either says is only a hint: a launcher
still accepts no store without its job's identity.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launch_safe.distributed.store import Store
from launch_safe.util import fs, network
from launch_safe.util.polling import pause
from launch_safe.util.threads import start_thread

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


def probe(host: str, port: int, identity: str) -> Found | None:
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
                    start_thread("search.probe", functools.partial(self._try, host, port))

    def _try(self, host: str, port: int) -> None:
        start, seen = time.monotonic(), None
        while not self._over.is_set():
            # One port can serve several launches of a step, one after the other.
            if (found := probe(host, port, self._identity)) and found.hello != seen:
                seen = found.hello
                self._found.put(found)
            waited, crowd = time.monotonic() - start, self._tasks * len(self._ports)
            self._over.wait(max(min(0.05 + waited / 10, 2), pause(waited, crowd)))

    def news(self) -> list[Found]:
        return [self._found.get() for _ in range(self._found.qsize())]

    def stop(self) -> None:
        self._over.set()


# In a process of its own, since MPI can be initialised only once and may abort.
_BROADCAST = """
import sys
from mpi4py import MPI
data = bytearray(sys.argv[1].encode().ljust(4096))
MPI.COMM_WORLD.Bcast(data, root=0)
print(data.decode(), flush=True)
MPI.COMM_WORLD.Barrier()  # Without it, MPICH 4.0 often hangs in MPI_Finalize.
"""
_MAX_BYTES = 4096
_FINALIZE_WAIT = 10.0


def _paths(identity: str) -> list[Path]:
    name = ".launch-safe-lead-" + hashlib.sha256(identity.encode()).hexdigest()[:16]
    return [Path(folder, name) for folder in (os.curdir, os.path.expanduser("~"))]


@contextlib.contextmanager
def published_addresses(identity: str, addresses: list[str]) -> Iterator[None]:
    paths = _paths(identity)
    for path in paths:
        with contextlib.suppress(OSError):
            path.write_text(json.dumps(addresses))
    try:
        yield
    finally:
        for path in paths:
            with contextlib.suppress(OSError):
                path.unlink()


def read_addresses(identity: str) -> list[str]:
    found: list[str] = []
    for path in _paths(identity):
        with contextlib.suppress(OSError):
            fs.refresh(path.parent)  # The file may have been missing a moment ago.
            with path.open(errors="replace") as file:
                found += _addresses(file.read(_MAX_BYTES))
    return found


@contextlib.contextmanager
def broadcast(addresses: list[str], enabled: bool) -> Iterator[list[str]]:
    """A list that task 0's addresses will show up in. No rank of the job can use MPI afterwards."""
    heard: list[str] = []
    if not enabled or importlib.util.find_spec("mpi4py") is None:
        yield heard
        return
    process = subprocess.Popen(
        [sys.executable, "-c", _BROADCAST, json.dumps(addresses[:32])],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        close_fds=False,  # MPICH reaches its launcher through an inherited socket.
        errors="replace",
    )
    assert process.stdout
    read_line = process.stdout.readline
    start_thread("discovery.mpi", lambda: heard.extend(_addresses(read_line())))
    try:
        yield heard
        # mpirun takes a task that ends between MPI_Init and MPI_Finalize for a failure.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_FINALIZE_WAIT)
    finally:
        process.kill()
        process.wait()


def _addresses(text: str) -> list[str]:
    try:
        return [address for address in json.loads(text) if isinstance(address, str)]
    except (ValueError, TypeError):
        return []
