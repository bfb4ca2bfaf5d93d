"""The messages and store keys with which the launchers of a job start. They last for the launch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Optional

from launch_safe.protocol.codec import Key
from launch_safe.protocol.config import Launch
from launch_safe.protocol.plan import Plan, Task, TaskAssignment


@dataclass(frozen=True)
class Hello:
    """The lead's description of itself, by which a follower recognizes its job's store."""

    identity: str
    digest: str  # of the script and its arguments
    token: str = field(repr=False)  # for the liveness port
    host: str
    node: str
    liveness_port: int
    defaults: dict[str, str]  # see `network.backend_defaults`


@dataclass(frozen=True)
class CheckIn:
    """A follower's description of itself, and of its route to the lead."""

    task: Task
    digest: str
    via: str  # the lead's host name or address, as it was tried
    reached: str  # what that resolved to
    own_address: str
    liveness_port: int
    defaults: dict[str, str]
    unusable: list[str]  # those of the lead's defaults that it cannot reach


@dataclass(frozen=True)
class LocalPlan:
    """One launcher's view of the plan. It does not grow with the job."""

    assignment: TaskAssignment
    world_size: int
    tasks: int
    nodes: int
    local_mains: int  # how many ranks of the job have LOCAL_RANK 0
    address: str = "127.0.0.1"  # of the store, for the ranks
    port: int = 0  # 0 without a store
    lead_address: str = ""  # the one at which most other nodes have reached the lead
    pinned: tuple[str, ...] = ()  # the interface variables whose defaults do not work

    @classmethod
    def of(cls, plan: Plan, index: int) -> LocalPlan:
        return cls(plan.shares[index], plan.world_size, len(plan.shares), plan.nodes, plan.groups)

    @property
    def leads_node(self) -> bool:
        return self.assignment.first_rank == self.assignment.leader


@dataclass(frozen=True)
class RunIdentity:
    run: str
    first_attempt: int  # of this launch
    launch: Launch
    is_finished: bool = False  # in an earlier attempt, so no rank is started
    is_stopped: bool = False  # the same, since `launch-safe stop` has ended the job
    # What makes a hand-written loop resume, if that is known. Any word may hold a secret.
    resume_words: Optional[tuple[str, ...]] = field(default=None, repr=False)


# Followers write these.
NEXT_INDEX = Key[int]("next-index")  # for launchers that are numbered as they arrive
INDEX_CLAIMS = Key[int]("claims")  # of an index, which the first claim gets
CHECK_IN = Key[CheckIn]("check-in")  # of an index
ALL_CHECKED_IN = Key[bool]("checked-in")
REFUSALS_READ = Key[int]("refusals-read")

# The lead writes these.
HELLO = Key[Hello]("hello")
REFUSED = Key[int]("refused")  # the exit code, in place of any plan
LOCAL_PLAN = Key[LocalPlan]("plan")  # of an index
RUN = Key[RunIdentity]("run")
LOOP_CHECKPOINT = Key[str]("loop-checkpoint")  # of a restart; empty if there is none
GROUP_PORT = Key[int]("port")  # of a restart: where the ranks' process group forms
EXIT_PORT = Key[int]("exit-port")  # see `JointExit`
