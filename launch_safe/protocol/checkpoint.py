"""What ranks and launchers tell each other about file systems and checkpoints."""

from dataclasses import dataclass, field
from typing import Optional

from launch_safe.protocol.codec import Exchange, Key, Name, TextEnum

Sizes = dict[str, int]  # by file name, relative to the checkpoint

# Measuring storage groups


@dataclass(frozen=True)
class ProbeRequest:
    """A rank asks the launchers which nodes share a path."""

    path: str
    token: str  # for the names of the probe files


@dataclass(frozen=True)
class ProbeView:
    """What one node has found at that path."""

    node: int
    seen: list[int]  # nodes whose probe files it sees
    mount_point: str
    mount_type: str


# For the whole launch. The requests are numbered from 1.
STORAGE = Name("storage")
PROBE_COUNT, PROBE_REQUEST = Key[int]("requests"), Key[ProbeRequest]("request")
PROBE = Name("probe")  # of a digest of the path; the keys below are under it
PROBE_ASKED = Key[int]("asked")
PROBE_DEPTH = Key[bool]("depth")  # of a number: some node sees only that many parts of the path
PROBE_BARRIER = Key[bool]("barrier")  # of a word
PROBE_WRITABLE = Key[bool]("writable")
PROBE_LISTER = Key[int]("lister")  # of a folder's depth, and the lowest node seen there
PROBE_VIEW = Key[ProbeView]("view")  # of a node
PROBE_CLEANED = Key[int]("cleaned")
PROBE_DOUBT = Key[ProbeView]("doubt")  # the view that leaves the groups unknown
STORAGE_GROUP = Key[int]("group")  # of a node: the lowest node of its group
STORAGE_GROUP_COUNT = Key[int]("answer")  # 0 if that is unknown, or no node can write


# The manifest, whose format docs/checkpoints.md gives


@dataclass(frozen=True)
class Entry:
    size: int
    sha256: Optional[str] = None
    elsewhere: bool = False  # a shard that another storage group has
    copy: bool = False  # another group's shard, kept here in case that group's disk is lost


@dataclass(frozen=True)
class Training:
    """Identifies the training that wrote a checkpoint. `own_checkpoints` has the rules."""

    id: str
    job: str
    launch: str
    requeues: int
    command: str
    shape: str
    env: str
    mark: str  # digest of the data and the main settings; some datasets make it random
    settings: str  # digest of more settings, and of the data's length alone
    after_launch: bool  # another command of the batch script had saved in its folder
    after_call: bool  # an earlier `train()` of the script had used its folder
    after_twin: bool  # and that call had the same `mark` and `settings`
    progress: str  # whether the training ends with this save


@dataclass(frozen=True)
class LoopOrigin:
    """Describes the hand-written loop that wrote a checkpoint."""

    step: int  # its optimizer steps so far
    shape: str  # digest of the command without its time stamps


@dataclass(frozen=True)
class Manifest:
    id: str  # the same in every storage group's copy of one save
    kind: str
    step: Optional[int]
    ranks: int
    time: float  # since 1970; it rises with each commit in a folder, whatever the clocks say
    run: str
    call: int  # which `train()` of the run wrote it
    files: dict[str, Entry]
    # How many more are in other storage groups, and not among `files`.
    unlisted_shards: int = 0
    unlisted_random_states: int = 0
    training: Optional[Training] = None
    loop: Optional[LoopOrigin] = None

    @property
    def shards_elsewhere(self) -> int:
        return self.unlisted_shards + sum(entry.elsewhere for entry in self.files.values())

    @property
    def is_partial(self) -> bool:
        """Whether the save has files that this copy lacks."""
        return bool(self.shards_elsewhere or self.unlisted_random_states)


# Saving and resuming. Each storage group has one writer, and is known by that writer's node.


@dataclass(frozen=True)
class FolderChoice:
    path: str
    writer: int
    writers: int
    known: bool


@dataclass(frozen=True)
class Transfer:
    number: int  # all writers take their transfers in this order
    source: int
    target: int
    files: Sizes


@dataclass(frozen=True)
class NodePlan:
    """One node's part in giving each storage group the files that its ranks will read."""

    files: Sizes  # on a writer, all that its group will hold; else those that it must come to see
    transfers: list[Transfer] = field(default_factory=list)
    # For a writer's manifest: the files that its group will lack.
    elsewhere: Sizes = field(default_factory=dict)
    unlisted_shards: int = 0
    unlisted_random_states: int = 0
    # Copies of shards, after `transfers`. One that comes is among `elsewhere`, since it may fail.
    copies: list[Transfer] = field(default_factory=list)
    uncopied: Optional[str] = None  # what keeps these shards from being copied


@dataclass(frozen=True)
class StagingFolder:
    name: Optional[str]  # None on a mount where the checkpoint must be written in place
    inside: bool  # the output folder; else it is beside it


@dataclass(frozen=True)
class SaveStart:
    id: str
    staging: StagingFolder
    lists: bool  # this node lists the staged files itself
    all_list: bool


@dataclass(frozen=True)
class SyncPlan:
    """What a node that has not listed the staged files must fsync."""

    files: list[str]
    whole_mount: bool


@dataclass(frozen=True)
class CommitPlan:
    node: NodePlan
    time: float


@dataclass(frozen=True)
class SaveMetadata:
    """What the manifest says of a save, beyond its files, and the settings for its commit."""

    kind: str  # its layout's
    step: Optional[int]
    ranks: int
    run: str
    call: int = 0
    checksums: bool = False
    training: Optional[Training] = None
    shard_copies: int = 0
    loop: Optional[LoopOrigin] = None


@dataclass(frozen=True)
class PendingSave:
    """A save that has begun, for the process that finalizes it. See `Save` and `Location`."""

    folder: str
    writers: int
    writes: bool
    writer_of: tuple[int, ...]
    name: str
    about: SaveMetadata
    mode: str
    start: SaveStart
    time: float  # for the manifest; on rank 0 alone
    script_start: float


@dataclass(frozen=True)
class Cleanup:
    """What follows a commit. By default, nothing."""

    refresh: bool = False  # update the manifest to what callbacks have changed
    limit: Optional[int] = None  # how many checkpoints the target's folder keeps
    keep: tuple[str, ...] = ()  # names that stay in any case, beside the target's


class State(TextEnum):
    WHOLE = "whole"  # as it was committed
    UNVERIFIED = "unverified"  # sound, but edited or without a manifest
    TORN = "torn"  # incomplete or corrupt


@dataclass(frozen=True)
class LocalCopy:
    """What one file system holds of a checkpoint."""

    manifest: Optional[Manifest] = None
    good: dict[str, Entry] = field(default_factory=dict)
    bad: dict[str, str] = field(default_factory=dict)  # name to what is wrong with it
    notes: list[str] = field(default_factory=list)  # changes that leave it sound
    unreadable: Optional[str] = None  # why nothing of it can be trusted


@dataclass(frozen=True)
class Validation:
    state: State
    reason: Optional[str] = None
    # Torn, but upstream would load it: good enough when the user asks for it by name.
    loadable: bool = True
    pruned: bool = False  # all that it lacks is the state of the training, not the model
    stub: bool = False  # a script's own files, written before a save that never came

    @property
    def is_torn(self) -> bool:
        return self.state == State.TORN


@dataclass(frozen=True)
class Origin:
    """Who saved a checkpoint, by its manifest."""

    place: str  # the checkpoint's name, or its folder in a search over several folders
    run: str
    call: int
    time: float
    has_optimizer: bool
    training: Optional[Training]

    @property
    def training_id(self) -> str:
        return self.training.id if self.training else f"{self.run}:{self.call}"


@dataclass(frozen=True)
class ResumePlan:
    """What a node must do before its ranks can load a checkpoint."""

    name: str
    validation: Validation
    node: Optional[NodePlan] = None  # None if the checkpoint is not to be loaded
    save_id: Optional[str] = None  # of a checkpoint that is whole
    manifest: Optional[Manifest] = None  # the new one of a writer that has transfers


@dataclass(frozen=True)
class CallIdentity:
    """Which training a `train()` call is, by rank 0's search."""

    number: int
    training: Training
    is_over: bool  # it had ended at the checkpoint that it resumes
    doubtful: list[str]  # paths of checkpoints that may be its own, and are not resumed


@dataclass(frozen=True)
class ResumeRequest:
    """Where one rank's script asks to resume from."""

    folder: str
    name: Optional[str]  # None for the newest
    by_name: bool  # the script chose that name itself
    in_output_dir: bool


CHOOSE_FOLDER = Exchange[str, FolderChoice]("choose the folder")
NAME_IS_TAKEN = Exchange[bool, bool]("check the name")
BEGIN_SAVE = Exchange[StagingFolder, SaveStart]("begin")
LIST_FILES = Exchange[list[str], SyncPlan]("list the files")
SYNC_FILES = Exchange[Sizes, CommitPlan]("flush")
COPY_MODEL = Exchange[bool, list[Transfer]]("write")

REQUEST_RESUME = Exchange[ResumeRequest, Optional[ResumeRequest]]("start training")
COMMITTED_SAVES = Exchange[list[str], list[str]]("recover")
LIST_CHECKPOINTS = Exchange[list[str], list[str]]("list")
CHOOSE_CHECKPOINTS = Exchange[list[Origin], list[str]]("choose")
PLAN_RESUME = Exchange[LocalCopy, ResumePlan]("check")
OTHER_FOLDERS = Exchange[bool, list[str]]("recall")
IDENTIFY_CALL = Exchange[bool, CallIdentity]("identify the training")
BEST_CHECKPOINT = Exchange[bool, Optional[str]]("find the best")
NEXT_NUMBER = Exchange[bool, int]("number the next save")
