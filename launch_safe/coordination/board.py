"""Memory that a launcher shares with its ranks: a board for each rank, and one sheet of orders.

Writing or reading a field costs no system call, so a rank can do it at every step. The launcher
can read a board while its rank is stuck, and after it has died.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
from collections.abc import Iterator
from typing import TypeVar

from launch_safe import variables

_BOARD, _ORDERS = "board-", "orders"

RUNNING, TRAINING = "running", "training"
LOADING, REPLAYING = "loading a checkpoint", "replaying batches"
EVALUATING, SAVING, LEADING = "evaluating", "saving", "in main_process_first"
BUILDING = "building a dataset"
# These have no time limit: while a rank is in one, only a deadlock counts as a hang.
LONG_PHASES = (LOADING, REPLAYING, EVALUATING, SAVING, LEADING, BUILDING)
_PHASES = (RUNNING, TRAINING, *LONG_PHASES)

# Why a job stops before its end. A larger number is more urgent.
DEADLINE, ASKED, TERMINATED = 1, 2, 3
REASONS = {DEADLINE: "the deadline", ASKED: "SIGUSR1", TERMINATED: "SIGTERM"}


class Board(ctypes.Structure):
    _fields_ = (
        ("beats", ctypes.c_int64),  # rises with each sign of progress
        ("call", ctypes.c_int64),  # how many times `train()` has been called
        ("step", ctypes.c_int64),  # the last one finished
        ("collectives", ctypes.c_int64),  # how many of the whole job's it has entered
        ("tracker_runs", ctypes.c_int64),  # how many times `wandb.init` has been called
        ("longest_step", ctypes.c_double),
        ("waiting", ctypes.c_double),  # the share of recent time spent waiting for other ranks
        ("stalled_for", ctypes.c_double),  # the seconds that its queued collectives have not moved
        ("sampled_at", ctypes.c_double),  # when that was measured, in seconds since 1970
        ("stalled_in_world", ctypes.c_bool),  # one of them is in a group that has all ranks
        ("phase_number", ctypes.c_int8),
        ("stop", ctypes.c_int8),  # the reason, once the ranks have agreed to stop
        ("saved", ctypes.c_bool),  # and the checkpoint of that stop is committed
        ("holds_sigterm", ctypes.c_bool),  # it answers SIGTERM with a save
        ("got_sigterm", ctypes.c_bool),
    )

    @property
    def phase(self) -> str:
        return _PHASES[self.phase_number]

    def enter(self, phase: str) -> None:
        self.phase_number = _PHASES.index(phase)
        self.beats += 1


class Orders(ctypes.Structure):
    _fields_ = (
        ("deadline", ctypes.c_double),  # seconds since 1970, or 0
        ("stop", ctypes.c_int8),  # a reason
        ("ending", ctypes.c_bool),  # the job is over, so SIGTERM means what it says
    )


Shared = TypeVar("Shared", Board, Orders)


def _share(kind: type[Shared], path: str) -> Shared:
    """Without the file, as in a container that sees other disks, the memory is private."""
    size = ctypes.sizeof(kind)
    try:
        with open(path, "a+b", buffering=0) as file:
            if not file.tell():
                file.write(bytes(size))  # Written out, since a full disk would fault a later store.
            return kind.from_buffer(mmap.mmap(file.fileno(), size))
    except (OSError, ValueError):
        return kind()


class Desk:
    """The launcher's side."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.orders = _share(Orders, os.path.join(folder, _ORDERS))
        self.boards: dict[int, Board] = {}
        self.stops = True  # the ranks have the guard that obeys a stop

    def lay_out(self, ranks: list[int]) -> None:
        """Clean boards for a new attempt."""
        self.orders.ending = False
        paths = {rank: os.path.join(self.folder, f"{_BOARD}{rank}") for rank in ranks}
        for path in paths.values():
            with contextlib.suppress(OSError):
                os.unlink(path)
        self.boards = {rank: _share(Board, path) for rank, path in paths.items()}


_own: Board | None = None


def _open(kind: type[Shared], name: str) -> Shared:
    folder = os.environ.get(variables.REPORTS)
    return _share(kind, os.path.join(folder, name)) if folder else kind()


def of_rank() -> Board:
    """The rank's real board, also in its workers."""
    return _open(Board, _BOARD + os.environ.get("RANK", "0"))


def own() -> Board:
    global _own
    if _own is None:
        _own = of_rank()
    return _own


@functools.cache
def orders() -> Orders:
    return _open(Orders, _ORDERS)


def _after_fork() -> None:
    """A fork of a rank that trains is a worker, and gets a board that nobody reads."""
    global _own
    if _own and (_own.holds_sigterm or _own.phase != RUNNING):
        _own = Board()


os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    board = own()
    before = board.phase
    board.enter(name)
    try:
        yield
    finally:
        board.enter(before)
