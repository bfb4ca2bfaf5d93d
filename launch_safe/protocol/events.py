"""The events of a run's record. docs/reference.md gives their public format."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import ClassVar, Optional

KINDS: dict[str, type[Event]] = {}  # the class that each name is read as: the last to have it


@dataclass(frozen=True)
class Event:
    """By itself, an event that only a later release knows."""

    name: ClassVar[str] = ""

    def __init_subclass__(cls, name: str) -> None:
        cls.name, KINDS[name] = name, cls

    def to_json(self) -> dict[str, object]:
        """Return the event's keys. One that defaults to None is left out when it is None."""
        optional = {field.name for field in fields(self) if field.default is None}
        return {k: v for k, v in vars(self).items() if v is not None or k not in optional}


# Rank 0 reports these.


@dataclass(frozen=True)
class Resume(Event, name="resume"):
    path: str
    call: int
    step: int


@dataclass(frozen=True)
class Train(Event, name="train"):
    call: int
    step: int
    steps: float  # Trainer takes `max_steps=1e5`.
    folder: str
    mark: Optional[str]
    goes_on: bool
    training: Optional[str] = None


@dataclass(frozen=True)
class Trained(Event, name="trained"):
    call: int
    step: int


@dataclass(frozen=True)
class Verified(Event, name="verified"):
    path: str
    call: int
    step: int
    same: list[str]
    differs: list[str]


@dataclass(frozen=True)
class Short(Event, name="short"):
    """A resumed training has ended before its last step, and nothing has stopped it."""

    call: int
    step: int
    steps: float


@dataclass(frozen=True)
class Result(Event, name="result"):
    """The model files that the script leaves."""

    files: dict[str, int]  # their sizes
    on_each_node: bool


@dataclass(frozen=True)
class Commit(Event, name="commit"):
    path: str
    step: Optional[int]
    call: int
    seconds: float  # from the start of the save to its commit
    pause: Optional[float] = None  # of the training, if that went on before the commit

    @property
    def paused(self) -> float:
        return self.seconds if self.pause is None else self.pause


@dataclass(frozen=True)
class Stop(Event, name="stop"):
    reason: str
    step: int
    call: int


@dataclass(frozen=True)
class Unresumable(Stop, name="unresumable"):
    """A stop whose save no later attempt can resume."""


# The lead launcher records these.


@dataclass(frozen=True)
class Plan(Event, name="plan"):
    run: str
    job: Optional[str]
    requeues: Optional[int]
    program: str
    ranks: int
    hosts: list[str]
    guards: list[str]
    launch_safe: str
    script: str
    command: str
    shape: str
    env: str
    new_step: Optional[bool] = None  # it follows a step of the same launch
    gpus: Optional[int] = None
    scheduler: Optional[str] = None  # these two only in a batch job that can be requeued
    scheduler_job: Optional[str] = None  # its present id


@dataclass(frozen=True)
class Output(Event, name="output"):
    """One place that a launch's output goes to."""

    to: str  # `streams.FILE` or the like
    host: str
    path: Optional[str] = None
    inode: Optional[int] = None  # It finds the file after a rename.
    appends: Optional[bool] = None  # The launch has kept what the file held.


@dataclass(frozen=True)
class Attempt(Event, name="attempt"):
    cause: str


@dataclass(frozen=True)
class Progress(Event, name="progress"):
    call: int
    step: int
    loss: Optional[float] = None  # the latest that was logged
    diverged: Optional[bool] = None  # that one is NaN or infinite


@dataclass(frozen=True)
class Signal(Event, name="signal"):
    signal: str
    host: str


@dataclass(frozen=True)
class Hang(Event, name="hang"):
    seconds: float
    step: Optional[int]
    reason: str


@dataclass(frozen=True)
class Failure(Event, name="failure"):
    reason: str
    code: int


@dataclass(frozen=True)
class RankFailure(Failure, name="failure"):
    """It has no exception's message, since that could hold a secret."""

    rank: Optional[int]
    host: str
    step: Optional[int]
    type: str
    place: str
    memory: Optional[int] = None  # after SIGKILL: the bytes that it last used, and the limit
    memory_limit: Optional[int] = None


@dataclass(frozen=True)
class Fault(Event, name="fault"):
    """A failure that a node may be to blame for. The srun wrapper records these too."""

    node: str
    reason: str
    count: int  # of the node's faults so far; see `steps.MOST_FAULTS`


@dataclass(frozen=True)
class End(Event, name="end"):
    code: Optional[int]
    step: Optional[int]
    loss: Optional[float] = None
    diverged: Optional[bool] = None
