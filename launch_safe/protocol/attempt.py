"""What launchers tell each other, and `launch-safe status`, about an attempt and its end."""

from __future__ import annotations

import signal
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Optional

from launch_safe.protocol import codec, shm
from launch_safe.protocol.codec import Key, TextEnum
from launch_safe.protocol.exit_codes import EXIT_ORDERED, EXIT_STOPPED
from launch_safe.protocol.shm import Phase, StopReason
from launch_safe.util.stacks import Frame


@dataclass(frozen=True)
class ExceptionReport:
    """What a rank is dying of. It reaches the rank's launcher as a report file."""

    type: str = ""
    summary: str = field(default="", repr=False)  # with its message, which may hold a secret
    place: str = ""
    traceback: str = field(default="", repr=False)  # empty if the rank has printed it
    collateral: bool = False  # it only lost its connection to another rank
    timed_out: bool = False
    is_final: bool = False  # a restart would raise it again


@dataclass(frozen=True)
class MemoryUse:
    """What a launcher knows of a rank that SIGKILL has ended. Sizes are in bytes."""

    ran_out: bool  # the kernel has killed something for memory
    limit: int
    is_jobs_limit: bool  # and not the node's memory
    rank: Optional[int] = None  # at the last heartbeat
    all_ranks: Optional[int] = None  # of its launcher, if that has others


@dataclass(frozen=True)
class Failure:
    rank: int
    host: str
    name: str  # "rank 3 (n2)"
    code: int  # as a shell gives it
    how: str  # "failed with exit code 1"
    error: ExceptionReport = ExceptionReport()
    call: int = 0
    step: Optional[int] = None  # the last one finished
    memory: Optional[MemoryUse] = None

    @property
    def when(self) -> str:
        return "" if self.step is None else f" after step {self.step}"

    @property
    def cause(self) -> str:
        return self.error.type or self.how

    @property
    def may_be_nodes_fault(self) -> bool:
        """Return whether a signal or a C++ exception has ended it, and no other rank's failure."""
        error, number = self.error, self.code - 128
        has_raised = error.type and number != signal.SIGABRT
        return 0 < number < signal.NSIG and not (has_raised or error.collateral or error.timed_out)


@dataclass(frozen=True)
class FailurePoint:
    """Where in the training an attempt failed, and of what."""

    call: int
    step: int
    cause: str

    @classmethod
    def of(cls, call: int, step: Optional[int], cause: str) -> Optional[FailurePoint]:
        """Return None for a hand-written loop, which may have resumed unseen and count from 0."""
        return cls(call, step, cause) if call and step is not None else None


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
    failure: Optional[Failure] = None
    point: Optional[FailurePoint] = None

    @property
    def failed(self) -> bool:
        return self.code != 0 and not self.stopped

    @classmethod
    def of(cls, failure: Failure) -> AttemptResult:
        point = FailurePoint.of(failure.call, failure.step or None, failure.cause)
        text = f"{failure.name} {failure.how}"
        return cls(failure.code, text, not failure.error.is_final, failure=failure, point=point)

    @classmethod
    def of_stop(cls, reason: Optional[StopReason]) -> AttemptResult:
        """Describe ranks that have all ended well. Without a `reason`, they have finished."""
        if not reason:
            return cls(0)
        number = signal.SIGTERM if reason == StopReason.TERMINATED else 0
        code = 128 + number if number else EXIT_STOPPED
        code = EXIT_ORDERED if reason == StopReason.ORDERED else code
        return cls(code, f"stopped by {shm.REASONS[reason]}", signal=number, stopped=True)


@dataclass(frozen=True)
class RestartDecision:
    """The lead's answer to a result: all launchers restart their ranks, or exit with `code`."""

    code: int
    should_restart: bool = False


class ProcessState(TextEnum):
    """`launch-safe status` prints the values."""

    RUNNING = "running"
    SUSPENDED = "stopped"  # by SIGSTOP
    EXITED = "exited"
    UNREACHABLE = "silent"  # its launcher sends no heartbeats


@dataclass(frozen=True)
class RankStatus:
    """One rank's state at one moment. `shm.RankState` explains the fields that it shares."""

    rank: int
    host: str
    state: ProcessState
    phase: Phase
    call: int = 0
    step: int = 0
    progress_count: int = 0
    collectives: int = 0
    longest_step: float = 0.0
    waiting: float = 0.0
    stalled: bool = False  # it has queued a collective that does not finish
    stalled_in_world: bool = False
    terminated: bool = False  # its launcher has received SIGTERM, and waits for a save
    own_loop: bool = False
    request: int = 0  # the `StopReason` that its launcher asks for

    @property
    def has_steps(self) -> bool:
        return bool(self.call or self.own_loop)

    @property
    def is_running(self) -> bool:
        return self.state == ProcessState.RUNNING

    @property
    def has_exited(self) -> bool:
        return self.state == ProcessState.EXITED


@dataclass(frozen=True)
class Heartbeat:
    count: int = 0
    rows: tuple[list[object], ...] = ()  # each a `RankStatus`, whose names would triple the size

    @classmethod
    def of(cls, count: int, statuses: Iterable[RankStatus]) -> Heartbeat:
        return cls(count, tuple(list(vars(status).values()) for status in statuses))

    def statuses(self) -> list[RankStatus]:
        names = [each.name for each in fields(RankStatus)]
        return [codec.decode(RankStatus, dict(zip(names, row))) for row in self.rows]


@dataclass(frozen=True)
class StackDump:
    request: int = 0  # the `STACK_REQUEST` that it answers
    frames: dict[int, list[tuple[str, str, str]]] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, stacks: Mapping[int, list[Frame]], request: int = 0) -> StackDump:
        return cls(request, {rank: [*frames] for rank, frames in stacks.items()})

    def stacks(self) -> dict[int, list[Frame]]:
        return {rank: [Frame(*each) for each in frames] for rank, frames in self.frames.items()}


@dataclass(frozen=True)
class NodeReport:
    """What became of one launcher's ranks, beyond the result."""

    host: str
    failures: tuple[Failure, ...] = ()
    left_early: tuple[str, ...] = ()  # the ranks that exited with 0 before the result
    signals: tuple[str, ...] = ()  # that the launcher received
    statuses: tuple[RankStatus, ...] = ()  # these two only after a collective has timed out
    dump: Optional[StackDump] = None


# In each attempt. Ranks read the first.
RESULT = Key[AttemptResult]("result")
FINISHED = Key[int]("finished")  # counts the launchers whose ranks have all ended well
STOP_REASON = Key[StopReason]("stop-reason")
REPORT_COUNT, REPORT = Key[int]("reports"), Key[NodeReport]("report")  # the second, of its number
ALL_EXITED = Key[bool]("all-exited")
DECISION = Key[RestartDecision]("decision")

# For the whole launch.
HEARTBEAT = Key[Heartbeat]("heartbeat", logged=False)  # of a launcher's index
STACK_REQUEST = Key[int]("stack-request")  # rises with each request of the lead's
STACKS = Key[StackDump]("stacks", logged=False)  # of a launcher's index
STACK_COUNT = Key[int]("stack-count")  # of a request: how many launchers have answered it


# `launch-safe status` and the lead exchange these as files. They may be of different releases.


@dataclass(frozen=True)
class StatusRequest:
    id: str
    stacks: bool = False


@dataclass(frozen=True)
class StatusRow:
    rank: int
    host: str
    state: str
    phase: str
    step: Optional[int]


@dataclass(frozen=True)
class TrainingStatus:
    """Its fields are the keys of `training` in `status --json`. Times are in seconds from now."""

    step: Optional[int] = None
    steps: Optional[int] = None
    loss: Optional[float] = None
    diverged: bool = False
    steps_per_second: Optional[float] = None
    time_to_finish: Optional[float] = None
    time_to_limit: Optional[float] = None
    requeues_needed: Optional[int] = None
    requeues_left: Optional[int] = None


@dataclass(frozen=True)
class JobStatus:
    ranks: tuple[StatusRow, ...] = ()
    slowest: Optional[int] = None
    still_for: float = 0  # the seconds without progress
    stacks: Optional[str] = None
    training: Optional[TrainingStatus] = None


@dataclass(frozen=True)
class StatusReply:
    id: str
    status: JobStatus
