"""The lead's side of the rendezvous: it hosts the store, waits for all, and makes the plan."""

from __future__ import annotations

import contextlib
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

from launch_safe.coordination.job import publish_layout
from launch_safe.coordination.waiting import poll
from launch_safe.launcher.rendezvous import capacity, network, signpost
from launch_safe.launcher.rendezvous.lifeline import Lifelines
from launch_safe.launcher.rendezvous.meeting import (
    FAREWELL,
    WIDEN_AFTER,
    Invitation,
    Meeting,
    Refused,
    part_of,
)
from launch_safe.launcher.rendezvous.search import HELLO
from launch_safe.launcher.rendezvous.store_server import StoreServer
from launch_safe.messages import EXIT_LOST, LaunchError, listed, say
from launch_safe.topology.records import Plan, Task


class Lead:
    def __init__(self, invitation: Invitation, listener: socket.socket, lines: Lifelines) -> None:
        self.invitation, self.lifelines = invitation, lines
        self.tasks = invitation.placement.tasks
        self.port: int = listener.getsockname()[1]
        self.file_limit = capacity.raise_file_limit()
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

    def gather(self, make_plan: Callable[[Sequence[Task]], Plan]) -> Meeting:
        host = self.invitation.task.host
        try:
            capacity.check_launchers(host, self.tasks, self.file_limit)
            guests = self._await_guests() if self.tasks > 1 else []
            plan = make_plan([self.invitation.task, *(Task.from_json(g["task"]) for g in guests)])
        except LaunchError as error:
            say(f"error: {str(error) or 'the lead launcher was told to stop'}")
            self.store.set("refused", error.code)
            arrived = self.store.add("arrived/count", 0)
            poll(lambda: self.store.add("left", 0) >= arrived, timeout=FAREWELL)
            raise Refused("", error.code) from error

        plan.warnings.extend(capacity.warnings(host, plan, self.file_limit))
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
            part_of(plan, 0), address=address, port=self.port, pinned=self._broken_defaults(remote)
        )
        publish_layout(self.store, [asdict(share) for share in plan.shares])
        self.store.set("lead-address", own_address)
        for index, share in enumerate(plan.shares):
            self.store.set(f"part/{index}", asdict(replace(common, share=share)))
        return Meeting(0, common, self.store, self.lifelines, own_address, plan, self.server)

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
                        signpost.posted(invitation.identity, network.own_addresses())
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
