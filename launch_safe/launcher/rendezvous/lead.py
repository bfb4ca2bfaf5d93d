"""The lead's side of the rendezvous: it hosts the store, waits for all, and makes the plan."""

from __future__ import annotations

import contextlib
import gc
import json
import math
import os
import resource
import signal
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from launch_safe.distributed.job import publish_layout
from launch_safe.distributed.store import Store
from launch_safe.launcher import signals
from launch_safe.launcher.rendezvous import (
    SHUTDOWN_GRACE,
    WIDEN_AFTER,
    RendezvousParams,
    RendezvousResult,
)
from launch_safe.launcher.rendezvous.liveness import Liveness
from launch_safe.protocol import rendezvous as keys
from launch_safe.protocol.exit_codes import EXIT_LOST, LaunchError
from launch_safe.protocol.plan import Plan, Task
from launch_safe.util import network
from launch_safe.util.messages import counted, listed, say
from launch_safe.util.polling import poll

# The open files that the lead needs.
_PER_RANK = 3  # its process group's, its guards', and one for the optional barrier's thread
_PER_LAUNCHER = 2  # to the store, and to the liveness port
_PER_NODE = 2  # the storage probe's, and one while it copies files
_OWN = 64
_FIX = "Raise the hard limit there (`ulimit -Hn`). Under Slurm, jobs inherit slurmd's LimitNOFILE."
_BACKLOG_LIMIT = Path("/proc/sys/net/core/somaxconn")
_SERVING = b"serving"


def listen(params: RendezvousParams) -> socket.socket | None:
    """Bind the store's port, if this launcher is to be the lead."""
    placement = params.placement
    if placement.task is None and network.resolve_here(params.address or ""):
        return network.listen(params.ports[:1], loopback=False)
    if placement.task != 0:
        return None
    # A launcher on its own needs no port that others can guess.
    ports = params.ports if placement.tasks > 1 else [params.ports[0], 0]
    if listener := network.listen(ports, placement.one_node):
        return listener
    flag = params.task.request.flag("main_process_port")
    raise LaunchError(f"ports {listed(ports)} are all in use. Pass {flag}.")


class Lead:
    def __init__(
        self, params: RendezvousParams, listener: socket.socket, liveness: Liveness
    ) -> None:
        self._params, self._liveness, self._host = params, liveness, params.task.host
        self._tasks, self._port = params.placement.tasks, listener.getsockname()[1]
        self._file_limit = _raise_file_limit()
        self._server = StoreServer()
        self._server.host(listener)
        self._store = Store.connect(network.LOOPBACK, self._port)
        defaults = network.backend_defaults() if self._tasks > 1 else {}
        about = (params.identity, params.digest, liveness.token, self._host, params.task.node)
        self._store.set(keys.HELLO, keys.Hello(*about, liveness.port, defaults))

    def gather(self, make_plan: Callable[[Sequence[Task]], Plan]) -> RendezvousResult:
        params, store = self._params, self._store
        try:
            check_launchers(self._host, self._tasks, self._file_limit)
            followers = self._await_followers() if self._tasks > 1 else []
            plan = make_plan([params.task, *(each.task for each in followers)])
        except LaunchError as error:
            self._refuse(error)
        plan.warnings.extend(capacity_warnings(self._host, plan, self._file_limit))
        if others := [each.task.host for each in followers if each.digest != params.digest]:
            plan.warnings.append(
                f"the script or its arguments differ between {self._host} and {listed(others)}, "
                "and they run as one job. For one job a node, pass "
                f"{params.task.request.flag('num_machines')} 1."
            )
        local = self._choose_routes(plan, followers)
        publish_layout(store, plan.shares)
        for index, assignment in enumerate(plan.shares):
            store.set(keys.LOCAL_PLAN.of(index), replace(local, assignment=assignment))
        address, host_store = local.lead_address, self._server.host
        return RendezvousResult(0, local, store, self._liveness, address, plan, host_store)

    def _await_followers(self) -> list[keys.CheckIn]:
        params, placement = self._params, self._params.placement

        def arrived() -> bool:
            if closed := self._liveness.closed:
                raise LaunchError(f"{closed[0]} ended before the start.", EXIT_LOST)
            return self._store.has(keys.ALL_CHECKED_IN)

        def remind(waited: float) -> None:
            say(f"still waiting for {self._missing()} after {waited:.0f} s")

        unpublished = min(WIDEN_AFTER, params.timeout) if placement.hosts else 0
        if not poll(arrived, timeout=unpublished):
            paths = params.address_files if placement.scheduled and not placement.one_node else []
            with _published_addresses(paths):
                if not poll(arrived, remind, params.timeout - unpublished):
                    raise LaunchError(
                        f"{self._missing()} did not arrive within {params.timeout:g} s. Every "
                        f"task must run launch-safe and reach {self._host} on port "
                        f"{self._port}. If they are only slow, raise --join-timeout.",
                        EXIT_LOST,
                    )
        return self._store.fetch_all([keys.CHECK_IN.of(n) for n in range(1, self._tasks)])

    def _missing(self) -> str:
        placement = self._params.placement
        check_ins = {n: self._store.get(keys.CHECK_IN.of(n)) for n in range(1, self._tasks)}
        unit = "task" if placement.scheduled else "machine"
        text = listed(f"{unit} {index}" for index, each in check_ins.items() if not each)
        present = [self._params.task, *(each.task for each in check_ins.values() if each)]
        seen = {name.partition(".")[0] for task in present for name in (task.host, task.node)}
        absent = [host for host in placement.hosts if host.partition(".")[0] not in seen]
        return f"{text} (nothing from {listed(absent)})" if absent and placement.scheduled else text

    def _refuse(self, error: LaunchError) -> NoReturn:
        store = self._store
        say(f"error: {str(error) or 'the lead launcher was told to stop'}")
        store.set(keys.REFUSED, error.code)
        arrived = store.arrivals(keys.ALL_CHECKED_IN)
        poll(lambda: store.add(keys.REFUSALS_READ, 0) >= arrived, timeout=SHUTDOWN_GRACE)
        raise LaunchError("", error.code) from error

    def _choose_routes(self, plan: Plan, followers: list[keys.CheckIn]) -> keys.LocalPlan:
        """Return the lead's plan, with the address and the interfaces that work for all nodes."""
        remote = [
            each
            for each, assignment in zip(followers, plan.shares[1:])
            if assignment.node != 0 and not network.is_loopback(each.own_address)
        ]
        counts = Counter(each.reached for each in remote)
        address = reached = counts.most_common(1)[0][0] if remote else network.LOOPBACK
        if (given := self._params.address) and followers:
            if all(each.via == given for each in remote or followers) and (
                not remote or network.resolve_here(given) or network.reachable(given, self._port)
            ):
                address = given
            elif remote:
                plan.warnings.append(f"the nodes do not reach rank 0 at {given}. Using {reached}.")
        local, pinned = keys.LocalPlan.of(plan, 0), _unusable_defaults(remote)
        return replace(local, address=address, port=self._port, lead_address=reached, pinned=pinned)


@contextlib.contextmanager
def _published_addresses(paths: list[Path]) -> Iterator[None]:
    for path in paths:
        with contextlib.suppress(OSError):
            path.write_text(json.dumps(network.own_addresses()))
    try:
        yield
    finally:
        for path in paths:
            with contextlib.suppress(OSError):
                path.unlink()


def _unusable_defaults(remote: list[keys.CheckIn]) -> tuple[str, ...]:
    """Test each backend's own choice of interface. It is often the faster one, if it works."""

    def test(each: keys.CheckIn) -> list[str]:
        return each.unusable + network.unusable(each.defaults, each.own_address, each.liveness_port)

    with ThreadPoolExecutor(64, "lead.test-route") as pool:
        return tuple(sorted({name for names in pool.map(test, remote) for name in names}))


def _files_needed(tasks: int, nodes: int, ranks: int = 0) -> int:
    return _OWN + _PER_LAUNCHER * tasks + _PER_NODE * nodes + _PER_RANK * ranks


def _raise_file_limit() -> float:
    """Raise the limit on open files as far as it goes, and return it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return math.inf if soft == resource.RLIM_INFINITY else soft


def check_launchers(host: str, tasks: int, limit: float) -> None:
    """Refuse a job whose launchers cannot all connect."""
    if limit < _PER_LAUNCHER * tasks:
        raise LaunchError(
            f"{host} allows the lead launcher {limit} open files. {counted(tasks, 'launcher')} "
            f"need {_files_needed(tasks, tasks)}, and each rank {_PER_RANK} more. {_FIX}"
        )


def capacity_warnings(host: str, plan: Plan, limit: float) -> list[str]:
    """Name the limits that look too low. A script may open fewer connections than it could."""
    found, tasks = [], len(plan.shares)
    if limit < (needed := _files_needed(tasks, plan.nodes, plan.world_size)):
        found.append(
            f"{host} allows the lead launcher {limit} open files, and a job of "
            f"{counted(plan.world_size, 'rank')} can need {needed}. {_FIX}"
        )
    with contextlib.suppress(OSError, ValueError):
        if (backlog := int(_BACKLOG_LIMIT.read_text())) < tasks:
            found.append(
                f"{host} queues {backlog} new connections, and {tasks} launchers connect at once, "
                f"so the start may be slow or time out. Raise net.core.somaxconn there to "
                f"{plan.world_size}."
            )
    return found


class StoreServer:
    """Serves the job's stores from a child process.

    Ranks use the store while they train, so it must answer while the launcher is suspended by
    SIGSTOP or a debugger. The child is a fork, which saves a second import of torch. It ignores
    the job's signals, and exits when the launcher does.
    """

    def __init__(self) -> None:
        import torch.distributed  # noqa: F401  Before the fork, so that both processes have it.

        self._channel, theirs = socket.socketpair()
        if not os.fork():
            _serve_stores(theirs)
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


def _serve_stores(channel: socket.socket) -> NoReturn:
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
    for number in signals.HANDLED:
        signal.signal(number, signal.SIG_IGN)
    os.setsid()
    gc.freeze()  # Collecting an inherited socket would close a descriptor that is in use again.
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {keep}:
        with contextlib.suppress(OSError):
            os.close(descriptor)
    while os.open(os.devnull, os.O_RDWR) < 2:
        pass
