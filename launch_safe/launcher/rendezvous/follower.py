"""The other launchers' side of the rendezvous: find the lead, check in, get a part."""

from __future__ import annotations

import contextlib
import time
from dataclasses import asdict, replace
from typing import Any

from launch_safe.launcher.rendezvous import discovery
from launch_safe.launcher.rendezvous.discovery import Found, Search
from launch_safe.launcher.rendezvous.liveness import Liveness
from launch_safe.launcher.rendezvous.params import (
    WIDEN_AFTER,
    LocalPlan,
    Refused,
    RendezvousParams,
    RendezvousResult,
    launcher_name,
)
from launch_safe.protocol.exit_codes import EXIT_LOST, LaunchError
from launch_safe.protocol.plan import TaskAssignment
from launch_safe.util import network
from launch_safe.util.messages import listed, say, warn
from launch_safe.util.polling import poll

# How long a slower but better route is waited for: the user's address, or the lead whose
# script and arguments are ours when one step runs several launches at once.
_ADDRESS_GRACE, _COMMAND_GRACE = 3.0, 5.0


class Follower:
    def __init__(self, invitation: RendezvousParams, lifelines: Liveness, heard: list[str]) -> None:
        self.invitation, self.lifelines, self.heard = invitation, lifelines, heard
        self.search = Search(invitation.identity, invitation.ports, invitation.placement.tasks)
        self.start = time.monotonic()
        self.candidates: list[tuple[float, Found]] = []
        self.next_widening = 0.0
        self.taken = False

    def join(self) -> RendezvousResult:
        invitation, placement = self.invitation, self.invitation.placement
        first = [network.LOOPBACK] if placement.one_node else placement.hosts[:1]
        self.search.add(filter(None, (invitation.address, *first, placement.starter)))
        try:
            seat = poll(
                self._take_seat,
                lambda waited: say(f"{self._where()} after {waited:.0f} s; still trying"),
                invitation.timeout,
            )
        finally:
            self.search.stop()
        if not seat:
            raise LaunchError(
                f"{self._where()} within {invitation.timeout:g} s. Check that it was started and "
                "can be reached, pass --main_process_ip, or raise --join-timeout.",
                EXIT_LOST,
            )
        try:
            return self._await_plan(*seat)
        except RuntimeError as error:
            lead = launcher_name(0, seat[1].hello["host"])
            raise LaunchError(f"{lead} ended before the start.", EXIT_LOST) from error

    def _where(self) -> str:
        placement = self.invitation.placement
        text = (
            f"{self.invitation.task.host} found no lead launcher (task 0 of {placement.tasks}) at "
            f"{listed(self.search.hosts) or 'any known address'}, port {self.invitation.ports[0]},"
        )
        if self.taken:
            text += f" that lacks a machine {placement.task} (another launcher has that number),"
        return text

    def _take_seat(self) -> tuple[int, Found] | None:
        invitation, now = self.invitation, time.monotonic()
        if now >= self.next_widening and not invitation.placement.one_node:
            self.next_widening = now + 1
            if now - self.start >= WIDEN_AFTER or not invitation.placement.hosts:
                self.search.add(discovery.read_addresses(invitation.identity))
                self.search.add(invitation.placement.hosts[: 2 * len(self.search.hosts)][:32])
        self.search.add(self.heard)
        self.candidates += [(now + self._grace(found), found) for found in self.search.news()]
        for candidate in sorted(self.candidates, key=lambda pair: pair[0]):
            due, found = candidate
            if due <= now:
                self.candidates.remove(candidate)
                with contextlib.suppress(RuntimeError):  # That store has just closed.
                    if (index := self._check_in(found)) is not None:
                        return index, found
        return None

    def _grace(self, found: Found) -> float:
        other_address = self.invitation.address not in (None, found.host)
        other_command = found.hello["digest"] != self.invitation.digest
        return _ADDRESS_GRACE * other_address + _COMMAND_GRACE * other_command

    def _check_in(self, found: Found) -> int | None:
        invitation, store, hello = self.invitation, found.store, found.hello
        index = invitation.placement.task
        if index is None:
            index = store.add("seats")
        if index >= invitation.placement.tasks or not store.first_to(f"seat {index}"):
            self.taken = True
            return None
        name, port = launcher_name(index, invitation.task.host), hello["lifeline"]
        attached = self.lifelines.attach(
            found.address, port, hello["nonce"], name, launcher_name(0, hello["host"])
        )
        if not attached and store.first_to("warn of a missing lifeline"):
            warn(
                f"{name} cannot connect to {found.address} port {port}, and keeps trying. Until "
                "it does, the job will not notice if that launcher is lost."
            )
        task = invitation.task
        if invitation.placement.kind == "flags":
            task = replace(task, node=str(index))
        elsewhere = not network.is_loopback(found.own_address) and task.node != hello["node"]
        lead = (hello["defaults"], found.address, hello["lifeline"])
        guest = {
            "task": asdict(task),
            "via": found.host,
            "digest": invitation.digest,
            "reached": found.address,
            "own_address": found.own_address,
            "lifeline": self.lifelines.port,
            "defaults": network.backend_defaults(),
            "unusable": network.unusable(*lead) if elsewhere else [],
        }
        store.set(f"guest/{index}", guest)
        store.arrive("arrived", invitation.placement.tasks - 1)
        return index

    def _await_plan(self, index: int, found: Found) -> RendezvousResult:
        store = found.store

        def planned() -> dict[str, Any] | None:
            if code := store.get("refused"):
                store.add("left")
                raise Refused("", code)
            if self.lifelines.closed:
                raise RuntimeError("the lead is gone")
            return store.get(f"part/{index}")

        data = poll(planned, num_waiters=2 * self.invitation.placement.tasks) or {}
        part = LocalPlan(**{**data, "share": TaskAssignment(**data["share"])})
        own_address = found.own_address
        if part.share.node == 0 or network.is_loopback(own_address):
            own_address = store.fetch("lead-address")
        return RendezvousResult(index, part, store, self.lifelines, own_address, None)
