"""Brings the launchers of a job together, at a store that task 0, the lead, hosts.

Each follower checks in with what it knows of its task. The lead makes the plan and hands each its
part, or a refusal, so either all launchers start ranks or none does. `join.join` is the entry.
"""

from __future__ import annotations

import socket
from collections.abc import Callable
from dataclasses import dataclass

from launch_safe.distributed.store import Store
from launch_safe.launcher.rendezvous.liveness import Liveness
from launch_safe.protocol.plan import Placement, Plan, Task
from launch_safe.protocol.rendezvous import LocalPlan
from launch_safe.util import network

# After this long the scheduler's first host is no longer the only way tried to the lead.
WIDEN_AFTER = 2.0
# How long the lead keeps its store open for launchers that are leaving.
SHUTDOWN_GRACE = 5.0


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
class RendezvousResult:
    index: int
    local: LocalPlan
    store: Store
    liveness: Liveness
    own_address: str
    plan: Plan | None = None  # the lead's alone
    host_store: Callable[[socket.socket], None] | None = None  # likewise: serves another store

    @property
    def is_lead(self) -> bool:
        return self.index == 0
