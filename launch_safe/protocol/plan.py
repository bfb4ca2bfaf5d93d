"""What a launcher is told and finds out at its start, and the plan that the lead makes of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Optional

from launch_safe.protocol import codec

Environment = Mapping[str, str]
# What other launchers call Accelerate's rank settings.
_NAMES = ("num_processes", "num_machines", "machine_rank", "main_process_ip", "main_process_port")
_SPELLINGS = {
    "torchrun": ("nproc_per_node", "nnodes", "node_rank", "master_addr", "master_port"),
    "deepspeed": ("num_gpus", "num_nodes", "node_rank", "master_addr", "master_port"),
}


@dataclass(frozen=True)
class DistributedFlags:
    """Accelerate's rank settings, as one source gives them."""

    num_processes: Optional[int] = None
    num_machines: Optional[int] = None
    machine_rank: Optional[int] = None
    main_process_ip: Optional[str] = None
    main_process_port: Optional[int] = None


@dataclass(frozen=True)
class Request:
    """What the user asked for."""

    flags: DistributedFlags = DistributedFlags()
    config: DistributedFlags = DistributedFlags()
    # With any --rdzv_backend but `static`, Accelerate numbers machines as they arrive.
    by_arrival: bool = False
    # For torchrun, its variables and `deepspeed`, `num_processes` is the count for one node.
    counts_per_node: bool = False
    launcher: str = ""  # whose command line it is, if not Accelerate's
    group: str = ""  # torchrun's --rdzv_id: jobs that share an endpoint differ in it

    @property
    def is_one_process(self) -> bool:
        """Return whether the command line asks for one process in the whole job."""
        return self.flags.num_processes == 1 and not self.counts_per_node

    @property
    def merged(self) -> DistributedFlags:
        given = {k: v for k, v in vars(self.flags).items() if v is not None}
        return DistributedFlags(**{**vars(self.config), **given})

    @property
    def machines(self) -> int:
        return self.merged.num_machines or 1

    def flag(self, name: str) -> str:
        """Return a setting's flag, as the user's launcher spells it."""
        spelling = _SPELLINGS.get(self.launcher, _NAMES)[_NAMES.index(name)]
        is_endpoint = self.launcher and self.by_arrival and spelling.startswith("master")
        return "--rdzv_endpoint" if is_endpoint else f"--{spelling}"

    def quote(self, name: str) -> str:
        """Return a setting, with its value and origin, for a message."""
        if getattr(self.flags, name) is not None:
            return f"{self.flag(name)} {getattr(self.flags, name)}"
        return f"the config file's {name}: {getattr(self.config, name)}"


class Starter(codec.TextEnum):
    """What has started a task, and numbered it."""

    STEP = "step"  # a scheduler
    MPI = "mpi"
    FLAGS = "flags"  # the user, with --machine_rank or the like
    LOCAL = "local"


@dataclass(frozen=True)
class Placement:
    """What this task's environment says about it."""

    source: str  # for messages: "Open MPI"
    kind: Starter
    task: Optional[int] = 0  # None: numbered on arrival
    tasks: int = 1
    job: str = ""  # the same in all tasks of one launch, and in no others
    node: str = ""  # the scheduler's name for this node
    local_task: Optional[int] = None
    one_node: bool = False
    hosts: tuple[str, ...] = ()  # the nodes that the tasks are on, where known
    starter: Optional[str] = None  # the host on which mpirun runs: it may hold tasks too

    @property
    def ends_with_first_failure(self) -> bool:
        """Return whether the starter signals all tasks as soon as one exits with an error."""
        return self.kind == Starter.STEP

    @property
    def scheduled(self) -> bool:
        return self.kind not in (Starter.FLAGS, Starter.LOCAL)


@dataclass(frozen=True)
class Gpus:
    """The GPUs that one task sees, in its own order."""

    labels: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES names them
    physical: tuple[str, ...] = ()  # unique on the node: labels can restart at 0 in each task
    unusable: tuple[str, ...] = ()  # MIG slices that are listed, and that CUDA does not show


@dataclass(frozen=True)
class Task:
    """What one launcher tells the lead."""

    host: str
    node: str
    request: Request = Request()
    gpus: Gpus = Gpus()
    local_task: Optional[int] = None
    slots: Optional[int] = None  # a rank count fixed by DeepSpeed's host filters
    cores: int = 0  # that the launcher may run on
    machine_cores: int = 0
    # The rank variables that the task has inherited, which the plan may contradict.
    rank_variables: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class TaskAssignment:
    """One launcher's part of the plan."""

    host: str
    node: int
    leader: int  # the lowest rank on this node
    first_rank: int
    count: int
    first_local_rank: int
    local_world_size: int
    group_rank: int
    gpus: list[str]  # the GPU of each rank
    visible: Optional[list[str]]  # replaces the task's own list of visible GPUs

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.count)


@dataclass(frozen=True)
class Plan:
    """Where every rank runs."""

    shares: list[TaskAssignment]
    count_source: str
    warnings: list[str]
    node_names: tuple[str, ...] = ()  # the scheduler's, for each task
    gpus: int = 0  # all that the tasks see

    @property
    def world_size(self) -> int:
        return sum(share.count for share in self.shares)

    @property
    def nodes(self) -> int:
        return 1 + max(share.node for share in self.shares)

    @property
    def groups(self) -> int:
        """Return how many times LOCAL_RANK starts at 0."""
        return 1 + max(share.group_rank for share in self.shares)


@dataclass(frozen=True)
class Allocation:
    """The nodes of a scheduler's job."""

    scheduler: str  # its name
    job: str
    hosts: tuple[str, ...]
    components: int = 1  # above 1 in a heterogeneous job
    tasks: Optional[int] = None
    gpus_per_node: Optional[int] = None

    def __str__(self) -> str:
        return f"{self.scheduler} job {self.job}"


@dataclass(frozen=True)
class RemoteStart:
    """What a launcher learns from the one that started it."""

    slots: Optional[list[list[int]]] = None  # each task's devices, where DeepSpeed chooses them
    # Over ssh, where nothing else tells a launcher its place:
    node: Optional[int] = None
    nodes: Optional[int] = None
    address: Optional[str] = None


class Resubmission(NamedTuple):
    """What a batch script needs to submit itself again. Stored scripts hold it as a JSON list."""

    flags: list[str]  # of the command that submits it
    first: str = ""  # the first job's id; empty in that job
    requeues: int = 0  # before this job
