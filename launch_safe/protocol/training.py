"""What a save records of a training beyond upstream's files, and how ranks agree on it.

docs/resuming.md names the files. A later release must still read them.
"""

from dataclasses import dataclass, field
from typing import Optional

from launch_safe.protocol.codec import Exchange

# The states of random number generators, by name. `runtime/generators.py` gives the names.
States = dict[str, object]
# The state of a stream is JSON text, None at its start, or this where it cannot be had.
NO_STATE = ""

# The parts that a resume verifies, as messages and events name them. `PARTS` has `Comparison`'s.
WEIGHTS, RANDOM, DATA = "the weights", "the random state", "the data position"
PARTS = {
    "weights": WEIGHTS,
    "frozen": WEIGHTS,
    "optimizer": "the optimizer",
    "schedule": "the schedule",
}
ALL = (*dict.fromkeys(PARTS.values()), RANDOM, DATA)


@dataclass(frozen=True)
class WorkerState:
    """A data loader's worker, after the last of its batches that the rank has received."""

    random: States  # those that have changed since the worker began
    stream: Optional[str] = None


@dataclass(frozen=True)
class FetchState:
    """A data loader, just before it fetches one batch."""

    index: int  # of that batch in the epoch
    random: States
    stream: Optional[str]
    workers: dict[int, WorkerState]
    next_worker: int
    digest: Optional[str] = None  # of that batch


@dataclass(frozen=True)
class LoaderState:
    length: Optional[int]  # of its dataset
    num_workers: int
    epoch: int  # the one that it is in; the next one if it has no batch left
    batches: int  # how many it has given out, since it last began
    random: States  # of its own generators
    # Persistent workers as the epoch began, and the generator state that their seed came from.
    workers: dict[int, WorkerState] = field(default_factory=dict)
    seed: Optional[str] = None
    # These are set only while the epoch has batches left.
    start: Optional[States] = None  # all generators as it began
    fetched: int = 0  # more than `batches` where the loader reads ahead, or for other ranks
    last_fetch: Optional[FetchState] = None
    is_left: bool = False  # by a `break`: it goes on only if the script skips to there


@dataclass(frozen=True)
class Batching:
    ranks: int
    batch: int  # samples in one batch of the loader
    samples: int  # in one batch of all ranks together
    accumulation: int
    asked: tuple[int, int]  # the batch size and the accumulation that the script gave

    @property
    def per_step(self) -> int:
        return self.samples * self.accumulation


@dataclass(frozen=True)
class DataSummary:
    length: Optional[int]
    digest: Optional[str]  # of a few rows, where they can be read without running the script's code


@dataclass(frozen=True)
class Figures:
    """The sums behind what Trainer logs."""

    loss: float  # this rank's, since the last log
    seconds: float
    attributes: dict[str, float]  # of the Trainer
    flos: Optional[tuple[float, float]] = None  # total and pending, before a stop's save added them


@dataclass(frozen=True)
class TrainerPosition:
    step: int
    epoch: int
    batches: int  # of that epoch
    unstepped: int  # batches whose gradients no optimizer step has used yet
    is_last: bool  # the training was about to end
    batching: Batching
    is_rebatched: bool  # the samples per step have changed, so the step does not give the epoch
    data: DataSummary
    figures: Figures
    callbacks: list[tuple[str, dict[str, object]]]  # each one's class and attributes
    eval_loaders: dict[str, LoaderState]  # those that Trainer keeps, for their persistent workers


@dataclass(frozen=True)
class Position:
    """One rank's place in the data, at a save."""

    ranks: int
    random: States  # of the global generators
    loaders: list[Optional[LoaderState]]
    trainer: Optional[TrainerPosition] = None


@dataclass(frozen=True)
class Sample:
    """Values of one tensor, at places that follow from its size."""

    size: int
    dtype: str
    values: list[Optional[float]]  # None where another rank has the value


Samples = dict[str, dict[str, Sample]]  # by parameter, and then "weight" or the optimizer's key


@dataclass(frozen=True)
class Fingerprint:
    tensors: Samples
    ranks: int
    replicas_agree: bool  # all ranks had rank 0's values in the tensors that are not split
    schedule: Optional[dict[str, object]]  # None in a checkpoint of the weights alone
    settings: dict[str, str]


@dataclass(frozen=True)
class RankSamples:
    split: Samples
    whole: str  # a digest of the others


@dataclass(frozen=True)
class Comparison:
    """What a loaded training has that differs from the fingerprint."""

    weights: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    optimizer: list[str] = field(default_factory=list)
    schedule: list[str] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)  # the names of the fields that were checked


@dataclass(frozen=True)
class Ending:
    """A training that has ended, and whose model the script has saved. The run's folder has it."""

    folder: str
    files: dict[str, str]  # a digest of parts of each
    weights: str  # a digest
    settings: str
    state: dict[str, object]  # Trainer's
    random: States


@dataclass(frozen=True)
class EndedCall:
    number: int
    ending: Ending


# A rank that has no file sends True. If any does, all get rank 0's, where there is one.
SHARE_POSITION = Exchange[bool, tuple[bool, Optional[Position]]]("read its data position")
MEAN_LOSS = Exchange[bool, float]("restore its figures")
HAS_SAME_DATA = Exchange[bool, bool]("compare its data")
COMPARE_DATA = Exchange[DataSummary, Optional[int]]("describe its dataset")
COMPARE_ROWS = Exchange[tuple[int, list[str]], bool]("list rows of its dataset")
SAMPLE_TENSORS = Exchange[RankSamples, bool]("sample its tensors")
COMPARE_TENSORS = Exchange[Comparison, Comparison]("check what it has loaded")
COLLECT_CHECKS = Exchange[dict[str, bool], dict[str, bool]]("begin its first step")
STOP_AT_SAVE = Exchange[bool, int]("end its save")
NEEDS_CONVERSION = Exchange[bool, Optional[str]]("look at the ZeRO checkpoint")
CONVERT = Exchange[str, str]("convert the ZeRO checkpoint")
FIND_ENDING = Exchange[bool, Optional[EndedCall]]("look for an earlier result")
HAS_RESULT = Exchange[str, bool]("look at the earlier result")
