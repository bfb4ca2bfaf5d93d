"""The launchers of one job meet at a store that task 0, the lead, hosts.

Each checks in with what it knows of its task. The lead makes the plan and hands each its part,
or the reason for a refusal, so either all launchers start ranks or none does.
"""

from __future__ import annotations

import contextlib
import resource
import secrets
import socket
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from launch_safe.coordination.store import Store, poll
from launch_safe.launcher import network, signpost
from launch_safe.launcher.lifeline import Lifelines
from launch_safe.launcher.search import HELLO, Found, Search
from launch_safe.messages import EXIT_LOST, LaunchError, listed, say
from launch_safe.topology.records import Placement, Plan, Share, Task

# How long a slower but better route is waited for: the user's address, or the lead whose
# script and arguments are ours when one step runs several launches at once.
_ADDRESS_GRACE, _COMMAND_GRACE = 3.0, 5.0
# After this long the scheduler's first host is no longer the only one tried.
_WIDEN_AFTER = 2.0
_FAREWELL = 5.0


class Refused(LaunchError):
    """The lead has refused the job, and has said why."""


@dataclass(frozen=True)
class Invitation:
    placement: Placement
    task: Task
    address: str | None  # the user's
    port: int | None
    digest: str
    timeout: float
    may_use_mpi: bool = False

    @property
    def identity(self) -> str:
        return f"{self.placement.job} {self.port}"

    @property
    def ports(self) -> list[int]:
        return network.ports(self.port, self.identity)


def new_run_id() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True)
class Part:
    """What one launcher knows of the plan. It does not grow with the job."""

    share: Share
    world_size: int
    tasks: int = 1
    nodes: int = 1
    groups: int = 1
    one_rank_per_task: bool = True
    address: str = network.LOOPBACK
    port: int = 0
    pinned: tuple[str, ...] = ()  # the interface variables whose defaults do not work
    run: str = field(default_factory=new_run_id)


@dataclass(frozen=True)
class Meeting:
    index: int
    part: Part
    store: Store
    lifelines: Lifelines
    own_address: str
    plan: Plan | None  # the lead's alone


def part_of(plan: Plan, index: int) -> Part:
    tasks, world_size = len(plan.shares), plan.world_size
    return Part(plan.shares[index], world_size, tasks, plan.nodes, plan.groups, world_size == tasks)


def launcher_name(index: int, host: str) -> str:
    return f"launcher {index} ({host})"


def meet(invitation: Invitation, make_plan: Callable[[Sequence[Task]], Plan]) -> Meeting:
    placement = invitation.placement
    lifelines = Lifelines(placement.one_node)
    listener = None
    if placement.task == 0:
        # A launcher on its own needs no port that others can guess.
        ports = invitation.ports if placement.tasks > 1 else [invitation.ports[0], 0]
        listener = network.listen(ports, placement.one_node)
        if listener is None:
            raise LaunchError(f"ports {listed(ports)} are all in use. Pass --main_process_port.")
    elif placement.task is None and network.resolve_here(invitation.address or ""):
        listener = network.listen(invitation.ports[:1], loopback=False)
    with signpost.broadcast(network.own_addresses(), invitation.may_use_mpi) as heard:
        if listener:
            return _Lead(invitation, listener, lifelines).gather(make_plan)
        return _Follower(invitation, lifelines, heard).join()


class _Lead:
    def __init__(self, invitation: Invitation, listener: socket.socket, lines: Lifelines) -> None:
        self.invitation, self.lifelines = invitation, lines
        self.tasks = invitation.placement.tasks
        self.port: int = listener.getsockname()[1]
        _allow_many_connections()
        self.store = Store.host(listener)
        hello = {
            "identity": invitation.identity,
            "digest": invitation.digest,
            "nonce": secrets.token_hex(8),
            "host": invitation.task.host,
            "node": invitation.task.node,
            "lifeline": lines.port,
            "defaults": network.backend_defaults() if self.tasks > 1 else {},
        }
        self.store.set(HELLO, hello)

    def gather(self, make_plan: Callable[[Sequence[Task]], Plan]) -> Meeting:
        try:
            guests = self._await_guests() if self.tasks > 1 else []
            plan = make_plan([self.invitation.task, *(Task.from_json(g["task"]) for g in guests)])
        except LaunchError as error:
            say(f"error: {str(error) or 'the lead launcher was told to stop'}")
            self.store.set("refused", error.code)
            arrived = self.store.add("arrived/count", 0)
            poll(lambda: self.store.add("left", 0) >= arrived, timeout=_FAREWELL)
            raise Refused("", error.code) from error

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
        self.store.set("layout", [asdict(share) for share in plan.shares])
        self.store.set("lead-address", own_address)
        for index, share in enumerate(plan.shares):
            self.store.set(f"part/{index}", asdict(replace(common, share=share)))
        return Meeting(0, common, self.store, self.lifelines, own_address, plan)

    def _await_guests(self) -> list[dict[str, Any]]:
        invitation, store = self.invitation, self.store

        def arrived() -> bool:
            if self.lifelines.closed:
                raise LaunchError(f"{self.lifelines.closed[0]} ended before the start.", EXIT_LOST)
            return store.has("arrived")

        def remind(waited: float) -> None:
            say(f"still waiting for {self._missing()} after {waited:.0f} s")

        quiet = min(_WIDEN_AFTER, invitation.timeout) if invitation.placement.hosts else 0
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


def _allow_many_connections() -> None:
    """The lead holds a few connections for each rank and launcher of the job."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class _Follower:
    def __init__(self, invitation: Invitation, lifelines: Lifelines, heard: list[str]) -> None:
        self.invitation, self.lifelines, self.heard = invitation, lifelines, heard
        self.search = Search(invitation.identity, invitation.ports)
        self.start = time.monotonic()
        self.candidates: list[tuple[float, Found]] = []
        self.next_widening = 0.0
        self.taken = False

    def join(self) -> Meeting:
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
            if now - self.start >= _WIDEN_AFTER or not invitation.placement.hosts:
                self.search.add(signpost.read(invitation.identity))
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
        self.lifelines.attach(
            found.address,
            hello["lifeline"],
            own_name=launcher_name(index, invitation.task.host),
            lead_name=launcher_name(0, hello["host"]),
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

    def _await_plan(self, index: int, found: Found) -> Meeting:
        store = found.store

        def planned() -> dict[str, Any] | None:
            if code := store.get("refused"):
                store.add("left")
                raise Refused("", code)
            if self.lifelines.closed:
                raise RuntimeError("the lead is gone")
            return store.get(f"part/{index}")

        data = poll(planned) or {}
        part = Part(**{**data, "share": Share(**data["share"])})
        own_address = found.own_address
        if part.share.node == 0 or network.is_loopback(own_address):
            own_address = store.fetch("lead-address")
        return Meeting(index, part, store, self.lifelines, own_address, None)
