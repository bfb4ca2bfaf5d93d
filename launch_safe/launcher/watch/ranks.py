"""What a launcher knows of its own ranks: their boards, their reports and their stacks."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from launch_safe.coordination import reports, stacks
from launch_safe.coordination.board import TERMINATED, Board, Desk
from launch_safe.coordination.stacks import Frame
from launch_safe.coordination.waiting import poll
from launch_safe.guards import deaths
from launch_safe.submit import procfs

RUNS, IS_STOPPED, HAS_EXITED, IS_SILENT = "running", "stopped", "exited", "silent"
_STACK_PATIENCE = 1.0
_MOST_WORKERS = 8
_OLDEST_SAMPLE = 2.0


@dataclass(frozen=True)
class Sign:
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


class Ranks:
    def __init__(self, folder: str, host: str, numbers: list[int]) -> None:
        self.desk, self.host, self._numbers = Desk(folder), host, numbers
        self.pids: dict[int, int] = {}
        self.exceptions: dict[int, dict[str, Any]] = {}
        self._surveying = threading.Lock()

    @property
    def boards(self) -> list[Board]:
        return list(self.desk.boards.values())

    def begin_attempt(self) -> None:
        self.pids, self.exceptions = {}, {}
        self.desk.lay_out(self._numbers)
        for rank in self._numbers:
            with contextlib.suppress(OSError):
                os.unlink(deaths.stack_file(self.desk.folder, rank))

    def read_reports(self, on_event: Callable[..., None]) -> list[tuple[str, str]]:
        """Returns the guards that are off, each with the reason."""
        off = []
        for rank, kind, text in reports.collect(self.desk.folder):
            if kind == reports.STUB_RAN:
                self.pids[int(rank)] = int(text)
            elif kind == reports.EXCEPTION:
                self.exceptions[int(rank)] = json.loads(text)
            elif kind.startswith(reports.EVENT):
                on_event(**json.loads(text))
            elif kind.startswith(reports.GUARD_OFF):
                off.append((kind[len(reports.GUARD_OFF) :], text))
        return off

    def signs(self) -> list[Sign]:
        return [
            Sign(
                *(rank, self.host, self._state(rank), board.phase, board.call, board.step),
                *(board.beats, board.collectives, board.longest_step, round(board.waiting, 3)),
                *(_is_stalled(board), _is_stalled(board) and board.stalled_in_world),
                self.desk.orders.stop == TERMINATED,
            )
            for rank, board in self.desk.boards.items()
        ]

    def _state(self, rank: int) -> str:
        try:
            status = psutil.Process(self.pids[rank]).status()
        except (KeyError, psutil.AccessDenied):
            return RUNS
        except psutil.Error:
            return HAS_EXITED
        states = {psutil.STATUS_STOPPED: IS_STOPPED, psutil.STATUS_ZOMBIE: HAS_EXITED}
        return states.get(status, RUNS)

    def crash_stack(self, rank: int) -> list[Frame]:
        return stacks.of_crash(self._dumped(rank, 0))

    def stacks(self) -> dict[int, list[Frame]]:
        """A rank that waits for a data loader's worker gets that worker's frames as well."""
        with self._surveying:
            found = self._dump({rank: self.pids[rank] for rank in list(self.pids)})
            for rank, frames in found.items():
                if any(frame.function == "_try_get_data" for frame in frames):
                    frames += self._busy_worker(rank)
            return found

    def _busy_worker(self, rank: int) -> list[Frame]:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self.pids[rank]).children()[:_MOST_WORKERS]:
                frames = self._dump({rank: child.pid}).get(rank, [])
                if "fetch" in (functions := [frame.function for frame in frames]):
                    return frames[functions.index("fetch") :]
        return []

    def _dump(self, pids: dict[int, int]) -> dict[int, list[Frame]]:
        starts = {}
        for rank, pid in pids.items():
            with contextlib.suppress(OSError):
                if deaths.STACK_SIGNAL and _catches(pid, deaths.STACK_SIGNAL):
                    start = os.path.getsize(deaths.stack_file(self.desk.folder, rank))
                    os.kill(pid, deaths.STACK_SIGNAL)
                    starts[rank] = start
        texts: dict[int, str] = {}

        def settled() -> bool:
            time.sleep(0.02)
            before = dict(texts)
            texts.update({rank: self._dumped(rank, start) for rank, start in starts.items()})
            return texts == before and all(text.endswith("\n") for text in texts.values())

        poll(settled, timeout=_STACK_PATIENCE)
        return {rank: stacks.parse(text) for rank, text in texts.items()}

    def _dumped(self, rank: int, start: int) -> str:
        try:
            with open(deaths.stack_file(self.desk.folder, rank), "rb") as file:
                file.seek(start)
                return file.read().decode(errors="replace")
        except OSError:
            return ""


def _is_stalled(board: Board) -> bool:
    """An old sample does not count: the rank may have gone on to work that holds the GIL."""
    return board.stalled_for > 0 and time.time() - board.sampled_at < _OLDEST_SAMPLE


def _catches(pid: int, number: int) -> bool:
    """To a process without the handler, the signal would be fatal."""
    return procfs.catches(pid, number) and procfs.field(pid, "status", "State")[:1] not in "TZ"
