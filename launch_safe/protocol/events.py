"""The events of a run's record. docs/reference.md gives their public format."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import ClassVar, Optional


@dataclass(frozen=True)
class Event:
    name: ClassVar[str]

    def to_json(self) -> dict[str, object]:
        """Return the event's keys. One that defaults to None is left out when it is None."""
        optional = {field.name for field in fields(self) if field.default is None}
        return {k: v for k, v in vars(self).items() if v is not None or k not in optional}


# Rank 0 reports these.


@dataclass(frozen=True)
class Resume(Event):
    name = "resume"
    path: str
    call: int
    step: int


@dataclass(frozen=True)
class Train(Event):
    name = "train"
    call: int
    step: int
    steps: int
    folder: str
    mark: str
    goes_on: bool
    training: Optional[str] = None


@dataclass(frozen=True)
class Trained(Event):
    name = "trained"
    call: int
    step: int


@dataclass(frozen=True)
class Commit(Event):
    name = "commit"
    path: str
    step: Optional[int]
    call: int
    seconds: float


@dataclass(frozen=True)
class Stop(Event):
    name = "stop"
    reason: str
    step: int
    call: int


@dataclass(frozen=True)
class Unresumable(Stop):
    name = "unresumable"
