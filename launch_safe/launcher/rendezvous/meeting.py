"""What a launcher brings to the rendezvous, and what it takes away."""

from __future__ import annotations

from dataclasses import dataclass

from launch_safe.coordination.store import Store
from launch_safe.launcher.rendezvous import network
from launch_safe.launcher.rendezvous.lifeline import Lifelines
from launch_safe.launcher.rendezvous.store_server import StoreServer
from launch_safe.messages import LaunchError
from launch_safe.topology.records import Placement, Plan, Share, Task

# After this long the scheduler's first host is no longer the only way tried to the lead.
WIDEN_AFTER = 2.0
# How long the lead keeps its store open for launchers that are leaving.
FAREWELL = 5.0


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


@dataclass(frozen=True)
class Meeting:
    index: int
    part: Part
    store: Store
    lifelines: Lifelines
    own_address: str
    plan: Plan | None  # the lead's alone
    server: StoreServer | None = None  # likewise


def part_of(plan: Plan, index: int) -> Part:
    tasks, world_size = len(plan.shares), plan.world_size
    return Part(plan.shares[index], world_size, tasks, plan.nodes, plan.groups, world_size == tasks)


def launcher_name(index: int, host: str) -> str:
    return f"launcher {index} ({host})"
