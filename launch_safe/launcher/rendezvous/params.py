"""What a launcher brings to the rendezvous, and what it takes away."""

from __future__ import annotations

from dataclasses import dataclass

from launch_safe.distributed.store import Store
from launch_safe.launcher.rendezvous.liveness import Liveness
from launch_safe.launcher.rendezvous.store_server import StoreServer
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Placement, Plan, Task, TaskAssignment
from launch_safe.util import network

# After this long the scheduler's first host is no longer the only way tried to the lead.
WIDEN_AFTER = 2.0
# How long the lead keeps its store open for launchers that are leaving.
SHUTDOWN_GRACE = 5.0


class Refused(LaunchError):
    """The lead has refused the job, and has said why."""


@dataclass(frozen=True)
class RendezvousParams:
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
class LocalPlan:
    """What one launcher knows of the plan. It does not grow with the job."""

    share: TaskAssignment
    world_size: int
    tasks: int = 1
    nodes: int = 1
    groups: int = 1
    one_rank_per_task: bool = True
    address: str = network.LOOPBACK
    port: int = 0
    pinned: tuple[str, ...] = ()  # the interface variables whose defaults do not work


@dataclass(frozen=True)
class RendezvousResult:
    index: int
    part: LocalPlan
    store: Store
    lifelines: Liveness
    own_address: str
    plan: Plan | None  # the lead's alone
    server: StoreServer | None = None  # likewise


def local_plan(plan: Plan, index: int) -> LocalPlan:
    tasks, world_size = len(plan.shares), plan.world_size
    return LocalPlan(
        plan.shares[index], world_size, tasks, plan.nodes, plan.groups, world_size == tasks
    )


def launcher_name(index: int, host: str) -> str:
    return f"launcher {index} ({host})"
