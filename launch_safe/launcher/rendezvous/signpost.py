"""Two more ways for the lead to say where it is, when the scheduler's host names do not.

A signpost is a small file in the working folder and in the home folder, either of which the
nodes may share. mpi4py needs no shared disk. What either says is only a hint: a launcher
still accepts no store without its job's identity.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from launch_safe.checkpoint import disk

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
def posted(identity: str, addresses: list[str]) -> Iterator[None]:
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


def read(identity: str) -> list[str]:
    found: list[str] = []
    for path in _paths(identity):
        with contextlib.suppress(OSError):
            disk.refresh(path.parent)  # The file may have been missing a moment ago.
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
    threading.Thread(target=lambda: heard.extend(_addresses(read_line())), daemon=True).start()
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
