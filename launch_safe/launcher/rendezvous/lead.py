"""The lead's side of the rendezvous: it hosts the store, waits for all, and makes the plan.

Whether the lead's host lets it hold, and take in, all the connections of the job.
"""

from __future__ import annotations

import contextlib
import math
import resource
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from launch_safe.distributed.job import publish_layout
from launch_safe.launcher.rendezvous import discovery
from launch_safe.launcher.rendezvous.discovery import HELLO
from launch_safe.launcher.rendezvous.liveness import Liveness
from launch_safe.launcher.rendezvous.params import (
    SHUTDOWN_GRACE,
    WIDEN_AFTER,
    Refused,
    RendezvousParams,
    RendezvousResult,
    local_plan,
)
from launch_safe.launcher.rendezvous.store_server import StoreServer
from launch_safe.protocol.exit_codes import EXIT_LOST, LaunchError
from launch_safe.protocol.plan import Plan, Task
from launch_safe.util import network
from launch_safe.util.messages import counted, listed, say
from launch_safe.util.polling import poll


class Lead:
    def __init__(
        self, invitation: RendezvousParams, listener: socket.socket, lines: Liveness
    ) -> None:
        self.invitation, self.lifelines = invitation, lines
        self.tasks = invitation.placement.tasks
        self.port: int = listener.getsockname()[1]
        self.file_limit = raise_file_limit()
        self.server = StoreServer()
        self.store = self.server.connect(listener)
        hello = {
            "identity": invitation.identity,
            "digest": invitation.digest,
            "nonce": lines.token,
            "host": invitation.task.host,
            "node": invitation.task.node,
            "lifeline": lines.port,
            "defaults": network.backend_defaults() if self.tasks > 1 else {},
        }
        self.store.set(HELLO, hello)

    def gather(self, make_plan: Callable[[Sequence[Task]], Plan]) -> RendezvousResult:
        host = self.invitation.task.host
        try:
            check_launchers(host, self.tasks, self.file_limit)
            guests = self._await_guests() if self.tasks > 1 else []
            plan = make_plan([self.invitation.task, *(Task.from_json(g["task"]) for g in guests)])
        except LaunchError as error:
            say(f"error: {str(error) or 'the lead launcher was told to stop'}")
            self.store.set("refused", error.code)
            arrived = self.store.arrivals("arrived")
            poll(lambda: self.store.add("left", 0) >= arrived, timeout=SHUTDOWN_GRACE)
            raise Refused("", error.code) from error

        plan.warnings.extend(capacity_warnings(host, plan, self.file_limit))
        others = [g["task"]["host"] for g in guests if g["digest"] != self.invitation.digest]
        if others:
            plan.warnings.append(
                f"the script or its arguments differ between {self.invitation.task.host} and "
                f"{listed(others)}, and they run as one job. For one job a node, pass "
                "--num_machines 1."
            )
        remote = [
            guest
            for guest, share in zip(guests, plan.shares[1:])
            if share.node != 0 and not network.is_loopback(guest["own_address"])
        ]
        reached = Counter(guest["reached"] for guest in remote).most_common(1)
        own_address = reached[0][0] if reached else network.LOOPBACK
        address = self._address(guests, remote, own_address, plan.warnings)
        common = replace(
            local_plan(plan, 0),
            address=address,
            port=self.port,
            pinned=self._broken_defaults(remote),
        )
        publish_layout(self.store, plan.shares)
        self.store.set("lead-address", own_address)
        for index, share in enumerate(plan.shares):
            self.store.set(f"part/{index}", asdict(replace(common, share=share)))
        return RendezvousResult(
            0, common, self.store, self.lifelines, own_address, plan, self.server
        )

    def _await_guests(self) -> list[dict[str, Any]]:
        invitation, store = self.invitation, self.store

        def arrived() -> bool:
            if self.lifelines.closed:
                raise LaunchError(f"{self.lifelines.closed[0]} ended before the start.", EXIT_LOST)
            return store.has("arrived")

        def remind(waited: float) -> None:
            say(f"still waiting for {self._missing()} after {waited:.0f} s")

        quiet = min(WIDEN_AFTER, invitation.timeout) if invitation.placement.hosts else 0
        if not poll(arrived, timeout=quiet):
            with contextlib.ExitStack() as stack:
                if invitation.placement.scheduled and not invitation.placement.one_node:
                    stack.enter_context(
                        discovery.published_addresses(invitation.identity, network.own_addresses())
                    )
                if not poll(arrived, remind, invitation.timeout - quiet):
                    raise LaunchError(
                        f"{self._missing()} did not arrive within {invitation.timeout:g} s. Every "
                        f"task must run launch-safe and reach {invitation.task.host} on port "
                        f"{self.port}. If they are only slow, raise --join-timeout.",
                        EXIT_LOST,
                    )
        return store.fetch_all(f"guest/{index}" for index in range(1, self.tasks))

    def _missing(self) -> str:
        placement = self.invitation.placement
        guests = {index: self.store.get(f"guest/{index}") for index in range(1, self.tasks)}
        unit = "task" if placement.scheduled else "machine"
        text = listed(f"{unit} {index}" for index, guest in guests.items() if not guest)
        here = [asdict(self.invitation.task), *(g["task"] for g in guests.values() if g)]
        seen = {task[key].partition(".")[0] for task in here for key in ("host", "node")}
        absent = [host for host in placement.hosts if host.partition(".")[0] not in seen]
        return f"{text} (nothing from {listed(absent)})" if absent and placement.scheduled else text

    def _address(
        self, guests: list[Any], remote: list[Any], reached: str, warnings: list[str]
    ) -> str:
        given = self.invitation.address
        if not given or not guests:
            return reached
        if all(guest["via"] == given for guest in remote or guests) and (
            not remote or network.resolve_here(given) or network.reachable(given, self.port)
        ):
            return given
        if remote:
            warnings.append(f"the nodes do not reach rank 0 at {given}. Using {reached}.")
        return reached

    def _broken_defaults(self, remote: list[Any]) -> tuple[str, ...]:
        """Leave a backend its own choice of interface, often the faster one, if that works."""
        with ThreadPoolExecutor(64) as pool:
            ours = pool.map(
                lambda g: network.unusable(g["defaults"], g["own_address"], g["lifeline"]), remote
            )
            theirs = (guest["unusable"] for guest in remote)
            return tuple(sorted({name for names in (*ours, *theirs) for name in names}))


_PER_RANK = 3  # its process group's, its guards', and one from the thread in `attendance`
_PER_LAUNCHER = 2  # to the store, and its lifeline
_PER_NODE = 2  # the storage probe's, and one while it copies files
_OWN = 64
_BACKLOG_LIMIT = Path("/proc/sys/net/core/somaxconn")
_FIX = "Raise the hard limit there (`ulimit -Hn`). Under Slurm, jobs inherit slurmd's LimitNOFILE."


def files_needed(tasks: int, nodes: int = 0, ranks: int = 0) -> int:
    return _OWN + _PER_LAUNCHER * tasks + _PER_NODE * nodes + _PER_RANK * ranks


def raise_file_limit() -> float:
    """As far as it goes. Returns the limit that holds."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return math.inf if soft == resource.RLIM_INFINITY else soft


def check_launchers(host: str, tasks: int, limit: float) -> None:
    """Refuse a job whose launchers cannot even meet."""
    if limit < _PER_LAUNCHER * tasks:
        raise LaunchError(
            f"{host} allows the lead launcher {limit} open files. {counted(tasks, 'launcher')} "
            f"need {files_needed(tasks, tasks)}, and each rank {_PER_RANK} more. {_FIX}"
        )


def capacity_warnings(host: str, plan: Plan, limit: float) -> list[str]:
    """No refusal, since a script may open fewer connections than it could."""
    found, tasks = [], len(plan.shares)
    if limit < (needed := files_needed(tasks, plan.nodes, plan.world_size)):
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
