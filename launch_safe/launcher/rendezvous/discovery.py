"""Finds the job's store among hosts and ports that other programs may hold.

Where the scheduler's host names do not lead to it, the lead publishes its addresses in two ways:
in a small file in the working and the home folder, either of which the nodes may share, and
through mpi4py. Both are only hints: a launcher accepts no store without its job's identity.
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

from launch_safe.distributed.store import Store
from launch_safe.protocol.rendezvous import HELLO, Hello
from launch_safe.util import fs, network
from launch_safe.util.log import debug
from launch_safe.util.polling import pause
from launch_safe.util.threads import start_thread

MAX_HOSTS = 64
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


@dataclass(frozen=True)
class Found:
    store: Store
    host: str  # as it was tried
    address: str  # what that resolved to
    own_address: str
    port: int
    hello: Hello


def probe(host: str, port: int, identity: str) -> Found | None:
    """Look for the job's store. It blocks for ever if another program accepts and stays silent."""
    connection = network.connect(host, port)
    if connection is None:
        return None
    with contextlib.suppress(OSError, RuntimeError, ValueError), connection:
        address, own_address = connection.getpeername()[0], connection.getsockname()[0]
        connection.close()
        store = Store.connect(address, port, timeout=10)
        hello = store.get(HELLO)
        if hello and hello.identity == identity:
            return Found(store, host, address, own_address, port, hello)
    return None


class Search:
    """Probes each host and port from a thread of its own, so that none can hold up the rest."""

    def __init__(self, identity: str, ports: list[int], tasks: int) -> None:
        self._identity, self._ports, self._tasks = identity, ports, tasks
        self.hosts: list[str] = []
        self._found: queue.SimpleQueue[Found] = queue.SimpleQueue()
        self._over = threading.Event()

    def add(self, hosts: Iterable[str]) -> None:
        for host in hosts:
            if host not in self.hosts and len(self.hosts) < MAX_HOSTS:
                debug("look for the lead at %s, ports %s", host, self._ports)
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
            waited, num_waiters = time.monotonic() - start, self._tasks * len(self._ports)
            self._over.wait(max(min(0.05 + waited / 10, 2), pause(waited, num_waiters)))

    def take_found(self) -> list[Found]:
        return [self._found.get() for _ in range(self._found.qsize())]

    def stop(self) -> None:
        self._over.set()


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
    """Yield a list that task 0's addresses will show up in. No rank can use MPI afterwards."""
    received: list[str] = []
    if not enabled or importlib.util.find_spec("mpi4py") is None:
        yield received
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
    start_thread("discovery.mpi", lambda: received.extend(_addresses(read_line())))
    try:
        yield received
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
