"""What a launcher tells its ranks, in their environment."""

import functools
import os
from dataclasses import dataclass, field
from typing import Optional

from launch_safe.protocol import codec, variables


@dataclass(frozen=True)
class JobConfig:
    """Where the store of a job of several ranks is, and which node the rank is on."""

    address: str
    port: int
    restart: int  # how many restarts this launch has had
    world_size: int
    node: int
    nodes: int
    leader: int  # the lowest rank on this node
    local_mains: int  # how many ranks of the job have LOCAL_RANK 0


@dataclass(frozen=True)
class Launch:
    """Identifies one `launch-safe` command in one start of the batch script."""

    id: str = ""
    job: str = ""  # digest of the job id, cluster, task and script; empty without a scheduler
    requeues: int = 0
    command: str = ""
    shape: str = ""  # digest of the command without its time stamps
    env: str = ""
    since: float = 0.0  # where the record tells: the run has no checkpoint from before this time
    # Runs that the record gives to other launches: whether each has our command and environment.
    others: dict[str, bool] = field(default_factory=dict)
    follows_loss: bool = False  # ranks of an earlier launch or step may still run


@dataclass(frozen=True)
class CallHistory:
    """What the run's record says of one `train()` call in earlier attempts."""

    folders: tuple[str, ...] = ()  # its output folders, the latest first
    mark: Optional[str] = None  # digest of its data and main settings
    training: Optional[str] = None  # the id in its manifests
    since: float = 0.0  # its checkpoints from before this time are void
    saved: Optional[int] = None  # the step of its last commit
    saved_in: Optional[str] = None  # the folder of that commit
    ended: Optional[int] = None  # the step at which it returned


@dataclass(frozen=True)
class LoopHistory:
    """What the lead has found of a hand-written loop's earlier saves."""

    checkpoint: Optional[str] = None  # the one to go on from
    lost: Optional[str] = None  # without one: the last that the run has committed
    had_finished: bool = False


@dataclass(frozen=True)
class WriterAddress:
    """Where a rank finds the process that writes its background saves."""

    address: str  # of an abstract Unix socket
    identity: str  # see `background.identity`


@dataclass(frozen=True)
class RankConfig:
    job: Optional[JobConfig] = None  # None in a job of one rank
    started: float = 0.0  # when the launcher did, in seconds since 1970
    resume: bool = False
    save_before: Optional[float] = None
    save_every: Optional[float] = None
    background_saves: str = "off"
    writer: Optional[WriterAddress] = None
    shard_copies: int = 0
    under_torchrun: bool = False
    may_restart: bool = False
    can_resume_loop: bool = False  # it is known how the script resumes
    launch: Launch = field(default_factory=Launch)
    # The rest comes from earlier attempts, and only the lead's ranks get it.
    record_folder: Optional[str] = None
    longest_save: float = 0.0
    calls: dict[int, CallHistory] = field(default_factory=dict)
    loop: LoopHistory = LoopHistory()
    certain: bool = True  # that those attempts were this command's, and not a similar one's


@dataclass(frozen=True)
class PreloadConfig:
    """Makes a process import the script's libraries, and fork a rank at each request on `fd`."""

    script: str
    is_module: bool
    fd: int


@dataclass(frozen=True)
class PreloadReply:
    """That process sends one line after its imports, and one after each fork."""

    unsafe: Optional[str] = None  # why it cannot fork the ranks
    reads: dict[str, Optional[str]] = field(default_factory=dict)  # variables that imports read
    advice: Optional[str] = None
    pid: Optional[int] = None  # of the forked rank


def current() -> RankConfig:
    """Return this rank's config, or the defaults outside a job."""
    return _parse(os.environ.get(variables.CONFIG, "{}"))


@functools.cache
def _parse(text: str) -> RankConfig:
    return codec.loads(RankConfig, text)


def time_to_end(span: float) -> float:
    """Return the seconds that a job of `span` seconds keeps, to end and requeue itself."""
    return min(max(span / 50, 10), 60)


def is_later_attempt() -> bool:
    return os.environ.get(variables.ATTEMPT, "0") != "0"


def is_rank_0() -> bool:
    """A job of one rank may have inherited any RANK."""
    return os.environ.get("RANK", "0") == "0" or not current().job
