"""What launchers tell each other during an attempt, and how it ends."""

from __future__ import annotations

import signal
from dataclasses import asdict, dataclass, field
from typing import Any, Optional

from launch_safe.protocol import shm
from launch_safe.protocol.codec import Key
from launch_safe.protocol.exit_codes import EXIT_STOPPED
from launch_safe.protocol.shm import StopReason


@dataclass(frozen=True)
class AttemptResult:
    """How an attempt ended. The first one proposed stands for the whole job.

    So failures are ordered by the store, which hears of a cause before its effects, and not by
    the hosts' clocks.
    """

    code: int
    text: str = ""
    restartable: bool = False
    signal: int = 0  # the signal that a launcher received, if that ended it
    stopped: bool = False  # the ranks saved and stopped, as they were asked to
    failure: Optional[dict[str, Any]] = None
    point: Optional[list[Any]] = None  # where in the training, and of what

    @property
    def failed(self) -> bool:
        return self.code != 0 and not self.stopped

    @classmethod
    def of(cls, failure: Failure) -> AttemptResult:
        point = [failure.call, failure.step, failure.type or failure.how] if failure.step else None
        text = f"{failure.name} {failure.how}"
        return cls(failure.code, text, True, failure=asdict(failure), point=point)

    @classmethod
    def of_stop(cls, reason: int) -> AttemptResult:
        """For ranks that have all ended well. `reason` is 0 if they finished."""
        if not reason:
            return cls(0)
        number = signal.SIGTERM if reason == StopReason.TERMINATED else 0
        code = 128 + number if number else EXIT_STOPPED
        return cls(code, f"stopped by {shm.REASONS[reason]}", signal=number, stopped=True)


@dataclass(frozen=True)
class RestartDecision:
    """What the lead makes of a verdict."""

    code: int
    again: bool = False


@dataclass(frozen=True)
class Failure:
    rank: int
    host: str
    name: str  # "rank 3 (n2)"
    code: int  # as a shell gives it
    how: str  # "failed with exit code 1"
    call: int = 0
    step: Optional[int] = None  # the last one finished
    type: str = ""  # of the exception
    summary: str = ""  # with its message
    place: str = ""
    traceback: str = ""  # empty if the rank has printed it
    collateral: bool = False  # it only lost its connection to another rank
    timed_out: bool = False

    @property
    def when(self) -> str:
        return "" if self.step is None else f" after step {self.step}"


@dataclass
class NodeReport:
    """What became of one launcher's ranks, beyond the verdict."""

    failures: list[dict[str, Any]] = field(default_factory=list)
    left_early: list[str] = field(default_factory=list)  # exited with 0 before the verdict
    signals: list[str] = field(default_factory=list)
    signs: list[dict[str, Any]] = field(default_factory=list)
    stacks: list[Any] = field(default_factory=list)
    host: str = ""


RUNS, IS_STOPPED, HAS_EXITED, IS_SILENT = "running", "stopped", "exited", "silent"


@dataclass(frozen=True)
class RankStatus:
    """One rank's state at one moment."""

    rank: int
    host: str
    state: str
    phase: str
    call: int = 0
    step: int = 0
    beats: int = 0
    collectives: int = 0
    longest_step: float = 0.0
    waiting: float = 0.0
    stalled: bool = False  # it has queued a collective that does not finish
    stalled_in_world: bool = False  # in a group that has all ranks
    terminated: bool = False  # its launcher has received SIGTERM, and waits for a save


@dataclass(frozen=True)
class ExceptionReport:
    """What a rank is dying of. It reaches the rank's launcher as a report file."""

    type: str = ""
    summary: str = ""  # with its message
    place: str = ""
    traceback: str = ""  # empty if the rank has printed it
    collateral: bool = False  # it only lost its connection to another rank
    timed_out: bool = False


RESULT = Key[AttemptResult]("result")
