"""Brings the launchers of a job together, at a store that task 0, the lead, hosts.

Each follower checks in with what it knows of its task. The lead makes the plan and hands each its
part, or a refusal, so either all launchers start ranks or none does. `join.join` is the entry.
"""

from __future__ import annotations

import hashlib
import os
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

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
    digest: str  # of the script and its arguments
    timeout: float

    @property
    def address(self) -> str | None:
        """The lead's address, as the user gives it."""
        address = self.task.request.merged.main_process_ip
        if not address and self.placement.scheduled and self.placement.tasks > 1:
            address = os.environ.get("MASTER_ADDR")
        return address or None

    @property
    def port(self) -> int | None:
        return self.task.request.merged.main_process_port

    @property
    def identity(self) -> str:
        return f"{self.placement.job} {self.port}"

    @property
    def ports(self) -> list[int]:
        return network.ports(self.port, self.identity)

    @property
    def address_files(self) -> list[Path]:
        """Where the lead publishes its addresses: the nodes may share either folder."""
        name = ".launch-safe-lead-" + hashlib.sha256(self.identity.encode()).hexdigest()[:16]
        return [Path(folder, name) for folder in (os.curdir, os.path.expanduser("~"))]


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


def name_of(index: int, host: str) -> str:
    return f"launcher {index} ({host})"


def index_in(name: str) -> int:
    """Return the index in a launcher's name. Any other name is of a process of the lead's."""
    return int(found[1]) if (found := re.match("launcher ([0-9]+) ", name)) else 0
