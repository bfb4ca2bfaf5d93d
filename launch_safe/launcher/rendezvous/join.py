"""Joins the rendezvous. A follower finds the job's store, checks in, and gets its plan.

Other programs may hold the hosts and ports that it tries. Where the scheduler's host names do not
lead to the store, the lead publishes its addresses in small files and through mpi4py. Both are only
hints: a launcher accepts no store without its job's identity.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from launch_safe.distributed.store import Store, StoreError
from launch_safe.launcher.rendezvous import (
    WIDEN_AFTER,
    RendezvousParams,
    RendezvousResult,
    lead,
    name_of,
)
from launch_safe.launcher.rendezvous.liveness import Liveness
from launch_safe.protocol import rendezvous as keys
from launch_safe.protocol.exit_codes import EXIT_LOST, LaunchError
from launch_safe.protocol.plan import Plan, Task
from launch_safe.util import fs, network
from launch_safe.util.log import debug
from launch_safe.util.messages import listed, say
from launch_safe.util.polling import pause, poll
from launch_safe.util.threads import start_thread

_MOST_HOSTS = 64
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
# How long a slower but better route is waited for: the user's address, or the lead whose
# script and arguments are ours when one step runs several launches at once.
_ADDRESS_GRACE, _COMMAND_GRACE = 3.0, 5.0


@dataclass(frozen=True)
class Found:
    store: Store
    host: str  # as it was tried
    address: str  # what that resolved to
    own_address: str
    port: int
    hello: keys.Hello


def _probe(host: str, port: int, identity: str) -> Found | None:
    """Look for the job's store. It blocks for ever if another program accepts and stays silent."""
    if not (connection := network.connect(host, port)):
        return None
    with contextlib.suppress(OSError, RuntimeError, ValueError), connection:
        address, own_address = connection.getpeername()[0], connection.getsockname()[0]
        connection.close()
        store = Store.connect(address, port, timeout=10)
        hello = store.get(keys.HELLO)
        if hello and hello.identity == identity:
            return Found(store, host, address, own_address, port, hello)
    return None


def _read_addresses(paths: list[Path]) -> list[str]:
    found: list[str] = []
    for path in paths:
        with contextlib.suppress(OSError):
            fs.refresh(path.parent)  # The file may have been missing a moment ago.
            with path.open(errors="replace") as file:
                found += _addresses(file.read(_MAX_BYTES))
    return found


@contextlib.contextmanager
def _addresses_from_mpi(params: RendezvousParams) -> Iterator[list[str]]:
    """Yield a list that task 0's addresses will show up in. No rank can use MPI afterwards."""
    received: list[str] = []
    placement = params.placement
    knows_lead = placement.hosts or placement.one_node or params.address
    request = params.task.request
    launchers = 1 if request.counts_per_node else placement.tasks
    several_each = (request.flags.num_processes or 0) > launchers
    may_use_mpi = placement.kind == "mpi" and not knows_lead and several_each
    if not may_use_mpi or importlib.util.find_spec("mpi4py") is None:
        yield received
        return
    process = subprocess.Popen(
        [sys.executable, "-c", _BROADCAST, json.dumps(network.own_addresses()[:32])],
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


def join(params: RendezvousParams, make_plan: Callable[[Sequence[Task]], Plan]) -> RendezvousResult:
    """Wait for all launchers and the plan. Each launcher calls this, and the lead `make_plan`."""
    liveness, listener = Liveness(params.placement.one_node), lead.listen(params)
    with _addresses_from_mpi(params) as addresses:
        if listener:
            return lead.Lead(params, listener, liveness).gather(make_plan)
        return Follower(params, liveness, addresses).join()


class Follower:
    def __init__(self, params: RendezvousParams, liveness: Liveness, from_mpi: list[str]) -> None:
        self._params, self._placement = params, params.placement
        self._liveness, self._from_mpi = liveness, from_mpi
        self._hosts: list[str] = []  # those that are being probed
        self._found: queue.SimpleQueue[Found] = queue.SimpleQueue()
        self._search_is_over = threading.Event()
        self._start, self._next_widening = time.monotonic(), 0.0
        self._candidates: list[tuple[float, Found]] = []  # each with the time at which to try it
        self._index_is_taken = False

    def join(self) -> RendezvousResult:
        params, placement = self._params, self._placement
        first = [network.LOOPBACK] if placement.one_node else placement.hosts[:1]
        self._search(filter(None, (params.address, *first, placement.starter)))
        try:
            joined = poll(
                self._try_candidates,
                lambda waited: say(f"{self._not_found()} after {waited:.0f} s; still trying"),
                params.timeout,
            )
        finally:
            self._search_is_over.set()
        if not joined:
            raise LaunchError(
                f"{self._not_found()} within {params.timeout:g} s. Check that it was started and "
                f"can be reached, pass {self._params.task.request.flag('main_process_ip')}, or "
                "raise --join-timeout.",
                EXIT_LOST,
            )
        index, found = joined
        try:
            return self._await_plan(index, found)
        except StoreError as error:
            text = f"{name_of(0, found.hello.host)} ended before the start."
            raise LaunchError(text, EXIT_LOST) from error

    def _search(self, hosts: Iterable[str]) -> None:
        """Probe each host and port from a thread of its own, so that none can hold up the rest."""
        for host in hosts:
            if host not in self._hosts and len(self._hosts) < _MOST_HOSTS:
                debug("look for the lead at %s, ports %s", host, self._params.ports)
                self._hosts.append(host)
                for port in self._params.ports:
                    start_thread("search.probe", functools.partial(self._keep_probing, host, port))

    def _keep_probing(self, host: str, port: int) -> None:
        start, seen, identity = time.monotonic(), None, self._params.identity
        num_waiters = self._placement.tasks * len(self._params.ports)
        while not self._search_is_over.is_set():
            # One port can serve several launches of a step, one after the other.
            if (found := _probe(host, port, identity)) and found.hello != seen:
                seen = found.hello
                self._found.put(found)
            waited = time.monotonic() - start
            self._search_is_over.wait(max(min(0.05 + waited / 10, 2), pause(waited, num_waiters)))

    def _not_found(self) -> str:
        params, placement = self._params, self._placement
        text = (
            f"{params.task.host} found no lead launcher (task 0 of {placement.tasks}) at "
            f"{listed(self._hosts) or 'any known address'}, port {params.ports[0]},"
        )
        if self._index_is_taken:
            text += f" that lacks a machine {placement.task} (another launcher has that number),"
        return text

    def _try_candidates(self) -> tuple[int, Found] | None:
        hosts, now = self._placement.hosts, time.monotonic()
        if now >= self._next_widening and not self._placement.one_node:
            self._next_widening = now + 1
            if now - self._start >= WIDEN_AFTER or not hosts:
                self._search(_read_addresses(self._params.address_files))
                self._search(hosts[: 2 * len(self._hosts)][:32])
        self._search(self._from_mpi)
        new = [self._found.get() for _ in range(self._found.qsize())]
        self._candidates += [(now + self._grace(found), found) for found in new]
        self._candidates.sort(key=lambda candidate: candidate[0])
        while self._candidates and self._candidates[0][0] <= now:
            _, found = self._candidates.pop(0)
            with contextlib.suppress(StoreError):  # That store has just closed.
                if (index := self._check_in(found)) is not None:
                    return index, found
        return None

    def _grace(self, found: Found) -> float:
        other_address = self._params.address not in (None, found.host)
        other_command = found.hello.digest != self._params.digest
        return _ADDRESS_GRACE * other_address + _COMMAND_GRACE * other_command

    def _check_in(self, found: Found) -> int | None:
        """Return our index, or None if that store's job has no place for us."""
        placement, task, store, hello = self._placement, self._params.task, found.store, found.hello
        index = store.add(keys.NEXT_INDEX) if placement.task is None else placement.task
        if index >= placement.tasks or not store.is_first(keys.INDEX_CLAIMS.of(index)):
            self._index_is_taken = True
            return None
        name, port = name_of(index, task.host), hello.liveness_port
        if not self._liveness.attach(
            found.address, port, hello.token, name, name_of(0, hello.host)
        ):
            store.say_once(
                f"warning: {name} cannot connect to {found.address} port {port}, and keeps trying. "
                "Until it does, the job will not notice if that launcher is lost.",
                topic="liveness",
            )
        if placement.kind == "flags":
            task = replace(task, node=str(index))
        is_remote = not network.is_loopback(found.own_address) and task.node != hello.node
        check_in = keys.CheckIn(
            task=task,
            digest=self._params.digest,
            via=found.host,
            reached=found.address,
            own_address=found.own_address,
            liveness_port=self._liveness.port,
            defaults=network.backend_defaults(),
            unusable=network.unusable(hello.defaults, found.address, port) if is_remote else [],
        )
        store.set(keys.CHECK_IN.of(index), check_in)
        store.arrive(keys.ALL_CHECKED_IN, placement.tasks - 1)
        return index

    def _await_plan(self, index: int, found: Found) -> RendezvousResult:
        store, own_address = found.store, found.own_address

        def planned() -> keys.LocalPlan | None:
            if code := store.get(keys.REFUSED):
                store.add(keys.REFUSALS_READ)
                raise LaunchError("", code)  # The lead has said why.
            if self._liveness.closed:
                raise StoreError("the lead is gone")
            return store.get(keys.LOCAL_PLAN.of(index))

        local = poll(planned, num_waiters=2 * self._placement.tasks)
        assert local
        if local.assignment.node == 0 or network.is_loopback(own_address):
            own_address = local.lead_address
        return RendezvousResult(index, local, store, self._liveness, own_address)
