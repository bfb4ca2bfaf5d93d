"""Memory that a launcher shares with its ranks: each rank's state, and the launcher's control.

Writing or reading a field costs no system call, so a rank can do it at every step. The launcher
can read a rank's state while the rank is stuck, and after it has died.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
import mmap
import os
import threading
from collections.abc import Iterator
from typing import TypeVar

from launch_safe.protocol import variables
from launch_safe.protocol.codec import TextEnum
from launch_safe.util.log import debug

_STATE_FILE, _CONTROL_FILE = "state-", "control"


class Phase(TextEnum):
    """What a rank is doing. `launch-safe status` prints the values."""

    RUNNING = "running"
    TRAINING = "training"
    LOADING = "loading a checkpoint"
    REPLAYING = "replaying batches"
    EVALUATING = "evaluating"
    SAVING = "saving"
    LEADING = "in main_process_first"
    BUILDING = "building a dataset"


_PHASES = tuple(Phase)
# These have no time limit: while a rank is in one, only a deadlock counts as a hang.
LONG_PHASES = frozenset(Phase) - {Phase.RUNNING, Phase.TRAINING}


class StopReason(enum.IntEnum):
    """Why a job stops before its end. A larger number is more urgent, and 0 is no reason."""

    DEADLINE = 1
    ASKED = 2
    ORDERED = 3  # by `launch-safe stop`
    TERMINATED = 4


REASONS: dict[int, str] = {
    StopReason.DEADLINE: "the deadline",
    StopReason.ASKED: "SIGUSR1",
    StopReason.ORDERED: "`launch-safe stop`",
    StopReason.TERMINATED: "SIGTERM",
}


class Loop(enum.IntEnum):
    """What in a rank looks for orders at each step."""

    NONE = 0
    TRAINER = 1  # it obeys a stop and a save
    SHOULD_STOP = 2  # only a stop
    SEARCH = 3  # a Trainer's hyperparameter search obeys neither


class RankState(ctypes.Structure):
    """Written by the rank, and read by its launcher."""

    phase_number: int
    _fields_ = (
        ("progress_count", ctypes.c_int64),  # rises with each sign of progress
        ("call", ctypes.c_int64),  # the number of the latest `train()` call
        ("step", ctypes.c_int64),  # the last one finished
        ("steps", ctypes.c_int64),  # the one at which the training ends, or 0 if that is unknown
        ("loss", ctypes.c_double),  # the latest, if `has_loss`
        ("collectives", ctypes.c_int64),  # how many of the whole job's it has entered
        ("tracker_runs", ctypes.c_int64),  # how many times `wandb.init` has been called
        ("longest_step", ctypes.c_double),
        ("waiting", ctypes.c_double),  # the share of recent time spent waiting for other ranks
        ("stalled_for", ctypes.c_double),  # the seconds that its queued collectives have not moved
        ("sampled_at", ctypes.c_double),  # when that was measured, in seconds since 1970
        ("stalled_in_world", ctypes.c_bool),  # one of them is in a group that has all ranks
        ("has_loss", ctypes.c_bool),
        ("own_loop", ctypes.c_bool),  # `step` is a hand-written loop's, which has no `call`
        ("stops_at_save", ctypes.c_bool),  # that loop can stop only at its own `save_state`
        ("next_save", ctypes.c_double),  # on rank 0: when a hand-written loop should commit again
        ("phase_number", ctypes.c_int8),
        ("stop", ctypes.c_int8),  # a `StopReason`, once the ranks have agreed to stop
        ("saved", ctypes.c_bool),  # and the checkpoint of that stop is committed
        ("stops_alone", ctypes.c_bool),  # the other ranks were not in that save, and do not know
        ("is_leaving", ctypes.c_bool),  # and it has come to the step that it does not take
        ("uncommitted", ctypes.c_bool),  # a background save is neither committed nor raised
        ("holds_sigterm", ctypes.c_bool),  # it answers SIGTERM with a save
        ("got_sigterm", ctypes.c_bool),
        ("loop", ctypes.c_int8),  # a `Loop`
        ("plain_sigint", ctypes.c_bool),  # rank 0's script has no SIGINT handler of its own
        ("delayed_sigint", ctypes.c_bool),  # it has dropped one, which the launcher sends again
        ("save_number", ctypes.c_int64),  # the last `Control.save` that rank 0 has obeyed
        ("save_call", ctypes.c_int64),  # and the call and step of that save
        ("save_step", ctypes.c_int64),  # -1 if no commit will be reported
        ("saves_weights_only", ctypes.c_bool),  # so no training can resume from it
    )

    @property
    def phase(self) -> Phase:
        return _PHASES[self.phase_number]

    @property
    def has_steps(self) -> bool:
        return bool(self.call or self.own_loop)

    def enter(self, phase: Phase) -> None:
        if (number := _PHASES.index(phase)) != self.phase_number:
            debug("%s, after step %d", phase, self.step)
        self.phase_number = number
        self.progress_count += 1


class Control(ctypes.Structure):
    """Written by the launcher, and read by all its ranks."""

    _fields_ = (
        ("deadline", ctypes.c_double),  # seconds since 1970, or 0
        ("stop", ctypes.c_int8),  # a `StopReason`
        ("ending", ctypes.c_bool),  # the attempt is over, so SIGTERM must end the rank
        ("shares_terminal", ctypes.c_bool),  # a Ctrl-C reaches the rank as well as the launcher
        ("delays_sigint", ctypes.c_bool),  # the launcher has answered one with a save
        ("is_unasked", ctypes.c_bool),  # so that save must delete and publish nothing
        ("save", ctypes.c_int64),  # rises with each order to save; 0 if none is pending
    )


Shared = TypeVar("Shared", RankState, Control)


def _map(kind: type[Shared], folder: str | None, name: str) -> Shared:
    """Map a file. Without it, as in a container that has other mounts, the memory is private."""
    size = ctypes.sizeof(kind)
    if folder:
        path = os.path.join(folder, name)
        with contextlib.suppress(OSError, ValueError), open(path, "a+b", buffering=0) as file:
            if not file.tell():
                file.write(bytes(size))  # Written out, since a full disk would fault a later store.
            return kind.from_buffer(mmap.mmap(file.fileno(), size))
    return kind()


class NodeState:
    """The launcher's view: its control block, and the state of each of its ranks."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.control = _map(Control, folder, _CONTROL_FILE)
        self.ranks: dict[int, RankState] = {}
        self.stops = True  # the ranks have the guard that obeys a stop
        self._stopping = threading.Lock()

    def ask_to_stop(self, reason: int) -> None:
        """Keep the most urgent reason. Any thread may call this."""
        with self._stopping:
            self.control.stop = max(self.control.stop, reason)

    def reset(self, ranks: list[int]) -> None:
        """Give each rank a clean state, for a new attempt."""
        self.control.ending, self.control.is_unasked, self.control.save = False, False, 0
        for rank in ranks:
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self.folder, f"{_STATE_FILE}{rank}"))
        self.ranks = {rank: _map(RankState, self.folder, f"{_STATE_FILE}{rank}") for rank in ranks}


_own: RankState | None = None


def of_rank(rank: int | None = None) -> RankState:
    """Map a rank's state: by default of the one that this process is, or is a worker of."""
    name = _STATE_FILE + (os.environ.get("RANK", "0") if rank is None else str(rank))
    return _map(RankState, os.environ.get(variables.REPORTS), name)


def own() -> RankState:
    """Return the state that this process writes to."""
    global _own
    if _own is None:
        _own = of_rank()
    return _own


@functools.cache
def control() -> Control:
    return _map(Control, os.environ.get(variables.REPORTS), _CONTROL_FILE)


def _after_fork() -> None:
    """Give the fork of a rank that trains, which is a worker, a state that nobody reads."""
    global _own
    if _own and (_own.holds_sigterm or _own.phase != Phase.RUNNING):
        _own = RankState()


os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def phase(name: Phase) -> Iterator[None]:
    state = own()
    before = state.phase
    state.enter(name)
    try:
        yield
    finally:
        state.enter(before)
