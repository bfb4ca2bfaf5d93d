"""What the doctor's processes send each other. `Report` and its parts are public JSON."""

from dataclasses import dataclass, field
from typing import Optional

from launch_safe.protocol.codec import Exchange, Key, Name, TextEnum

Versions = dict[str, Optional[str]]  # by library; None where it is not installed


@dataclass(frozen=True)
class Settings:
    """The doctor's flags. They are the one argument of its ranks."""

    output_dir: str = "."
    drill: bool = False
    json: bool = False
    min_free: float = 1.0  # GB
    timeout: float = 60.0


@dataclass(frozen=True)
class Rank:
    rank: int
    local_rank: int
    node: int
    host: str
    cores: int
    granted_gpus: bool
    device: Optional[str] = None
    device_name: Optional[str] = None  # None for a CPU
    flops: Optional[float] = None


@dataclass(frozen=True)
class Route:
    """How a node reaches the lead."""

    host: str
    lead: str
    port: int
    address: Optional[str]
    interface: Optional[str]
    round_trip: float
    interfaces: list[str]
    settings: dict[str, str] = field(repr=False)  # the user's variables stay out of the debug log


@dataclass(frozen=True)
class Link:
    hosts: list[str]
    speed: float


@dataclass(frozen=True)
class AllReduce:
    backend: Optional[str] = None
    error: Optional[str] = None
    latency: Optional[float] = None
    bytes: Optional[int] = None
    seconds: Optional[float] = None
    bus_speed: Optional[float] = None
    links: tuple[Link, ...] = ()


class Role(TextEnum):
    OUTPUT = "output"
    HF_HOME = "hf_home"
    HUB_CACHE = "hub_cache"
    DATASETS_CACHE = "datasets_cache"


class Locks(TextEnum):
    HELD = "held"
    NOT_HELD = "not held"
    UNSUPPORTED = "unsupported"


class Sharing(TextEnum):
    UNKNOWN = "unknown"
    SHARED = "shared"
    PARTLY_SHARED = "partly shared"
    PRIVATE = "private"


@dataclass(frozen=True)
class NodeDisk:
    """A folder's file system, as one node sees it."""

    host: str
    path: str
    lag_exceeded: bool = False
    folder: Optional[str] = None  # the nearest that exists
    free: Optional[int] = None
    error: Optional[str] = None
    errno: Optional[int] = None
    group: Optional[int] = None  # the lowest node of its storage group
    lag: Optional[float] = None
    locks: Optional[Locks] = None


@dataclass(frozen=True)
class Disk:
    role: Role
    path: str
    sharing: Sharing
    groups: list[list[str]]
    nodes: list[NodeDisk]


@dataclass(frozen=True)
class Variant:
    version: Optional[str]
    hosts: list[str]


@dataclass(frozen=True)
class Fault:
    applies_to: str  # conditions that must all hold, such as "transformers>=4.39 deepspeed"
    text: str
    guard: Optional[str] = None
    fix: Optional[str] = None  # where there is no guard
    exposed: list[str] = field(default_factory=list)  # the hosts that nothing protects


@dataclass(frozen=True)
class Drill:
    api: str
    killed_at: int
    resumed_from: Optional[int]
    difference: Optional[float]
    error: Optional[str]


@dataclass(frozen=True)
class Report:
    """The measurements. A part is None until its check has ended."""

    ranks: Optional[list[Rank]] = None
    network: Optional[list[Route]] = None
    all_reduce: Optional[AllReduce] = None
    disks: Optional[list[Disk]] = None
    versions: Optional[dict[str, list[Variant]]] = None
    faults: Optional[list[Fault]] = None
    drill: Optional[Drill] = None


@dataclass(frozen=True)
class Installation:
    host: str
    versions: Versions
    protections: list[str]  # the guards that are on, and the workaround variables that are set


@dataclass(frozen=True)
class StorageGroup:
    lowest: Optional[int] = None  # its lowest node, if the group is known
    writer: Optional[int] = None  # the node whose files the others look for, if there are others
    folder: Optional[str] = None  # where that node writes


@dataclass(frozen=True)
class Resumed:
    step: int  # from which the training resumed
    difference: float  # between its weights and those of an unbroken run
    weights: str  # a digest
    checkpoints: dict[str, str]  # the state of each; only on rank 0


@dataclass(frozen=True)
class ChildReport:
    """How far a rank's child process has come, and all that it has measured by then."""

    stage: str = "starting"  # completes "failed while ..."
    rank: Optional[Rank] = None
    all_reduce: AllReduce = field(default_factory=AllReduce)
    link: Optional[tuple[int, float]] = None  # the partner's rank, and the speed
    resumed: Optional[Resumed] = None
    done: bool = False
    error: Optional[str] = None
    collateral: bool = False  # the error is only the effect of another rank's
    signal: int = 0  # that killed the child
    who: str = ""


@dataclass(frozen=True)
class Scratch:
    """The drill's folder."""

    output_dir: str
    token: str
    made: int  # how many folders above it did not exist before


@dataclass(frozen=True)
class ResultLine:
    """A line of the result file. One without a `code` says which `scratch` folder exists now."""

    code: Optional[int] = None
    scratch: Optional[Scratch] = None


@dataclass(frozen=True)
class ResultFile:
    host: str
    pid: int  # of its reader
    path: str


# It holds a `ResultFile`. A launcher would remove a variable under `variables.PRIVATE_PREFIX`.
RESULT_VARIABLE = "_LAUNCH_DOCTOR"

# The exchanges, in their order. Those without a step get it from their caller.
LIBRARIES = Exchange[Installation, None]("list the libraries")
RANKS, ROUTES = Exchange[Rank, None]("describe the rank"), Exchange[Route, None]("reach the lead")
CHILD_REPORTS = Exchange[ChildReport, None]("")
FOLDERS = Exchange[list[Role], tuple[list[Role], str]]("find the caches")  # and a token
MAY_SHARE, STORAGE_GROUPS = Exchange[NodeDisk, bool](""), Exchange[NodeDisk, StorageGroup]("")
NODE_DISKS = Exchange[NodeDisk, None]("")
HAS_PROBLEM = Exchange[None, bool]("end the checks")
KILL_FAILURE = Exchange[ChildReport, str]("train up to the kill")
EXIT_CODE = Exchange[None, int]("report")

# Keys of one attempt.
CHILD_FAILED = Key[bool]("doctor/failed")  # of the child's task
DEVICES_OPENED, BACKEND = Key[bool]("doctor/opened"), Key[str]("doctor/backend")
PROCESS_GROUP = Name("doctor/torch")

# Keys of the launch, which outlast the drill's restart.
REPORT = Key[Report]("doctor/report", logged=False)
KILLED, REPORTED = Key[bool]("doctor/killed"), Key[bool]("doctor/reported")
SCRATCH_TOKEN = Key[str]("doctor/token")
FOLDERS_MADE = Key[int]("doctor/made")  # of a node
