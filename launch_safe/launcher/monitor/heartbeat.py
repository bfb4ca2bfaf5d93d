"""What a launcher knows of its own ranks: their boards, their reports and their stacks.

Carries the ranks' signs of life to the lead, and their stacks when it asks for them.

Each launcher rewrites one key, and the lead reads them all in one request. The interval grows
with the job, so the store sees the same load at any size.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import threading
import time
from collections.abc import Callable
from dataclasses import astuple, replace
from typing import Any

import psutil

from launch_safe.distributed.store import Store
from launch_safe.protocol import reports
from launch_safe.protocol.attempt import HAS_EXITED, IS_SILENT, IS_STOPPED, RUNS, RankStatus
from launch_safe.protocol.shm import NodeState, RankState, StopReason
from launch_safe.util import procfs, stacks
from launch_safe.util.polling import poll
from launch_safe.util.stacks import Frame

_STACK_PATIENCE = 1.0
_MOST_WORKERS = 8
_OLDEST_SAMPLE = 2.0


class LocalRanks:
    def __init__(self, folder: str, host: str, numbers: list[int]) -> None:
        self.desk, self.host, self._numbers = NodeState(folder), host, numbers
        self.pids: dict[int, int] = {}
        self.exceptions: dict[int, dict[str, Any]] = {}
        self._surveying = threading.Lock()

    @property
    def boards(self) -> list[RankState]:
        return list(self.desk.ranks.values())

    def begin_attempt(self) -> None:
        self.pids, self.exceptions = {}, {}
        self.desk.reset(self._numbers)
        for rank in self._numbers:
            with contextlib.suppress(OSError):
                os.unlink(reports.stack_file(self.desk.folder, rank))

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

    def signs(self) -> list[RankStatus]:
        return [
            RankStatus(
                *(rank, self.host, self._state(rank), board.phase, board.call, board.step),
                *(
                    board.progress_count,
                    board.collectives,
                    board.longest_step,
                    round(board.waiting, 3),
                ),
                *(_is_stalled(board), _is_stalled(board) and board.stalled_in_world),
                self.desk.control.stop == StopReason.TERMINATED,
            )
            for rank, board in self.desk.ranks.items()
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
                if reports.STACK_SIGNAL and _catches(pid, reports.STACK_SIGNAL):
                    start = os.path.getsize(reports.stack_file(self.desk.folder, rank))
                    os.kill(pid, reports.STACK_SIGNAL)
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
            with open(reports.stack_file(self.desk.folder, rank), "rb") as file:
                file.seek(start)
                return file.read().decode(errors="replace")
        except OSError:
            return ""


def _is_stalled(board: RankState) -> bool:
    """An old sample does not count: the rank may have gone on to work that holds the GIL."""
    return board.stalled_for > 0 and time.time() - board.sampled_at < _OLDEST_SAMPLE


def _catches(pid: int, number: int) -> bool:
    """To a process without the handler, the signal would be fatal."""
    return procfs.catches(pid, number) and procfs.field(pid, "status", "State")[:1] not in "TZ"


_PULSES_PER_SECOND = 200
_SILENT_AFTER = 10  # intervals
_SURVEY = "survey"


def interval(tasks: int) -> float:
    return max(1.0, tasks / _PULSES_PER_SECOND)


class HeartbeatSender:
    """On each launcher but the lead."""

    def __init__(self, store: Store, index: int, ranks: LocalRanks) -> None:
        self._store, self._index, self._ranks = store, index, ranks
        self._count, self._surveyed = itertools.count(1), None

    def pulse(self) -> None:
        store, signs = self._store, [astuple(sign) for sign in self._ranks.signs()]
        store.set(f"pulse/{self._index}", [next(self._count), signs])
        if (survey := store.get(_SURVEY)) != self._surveyed:
            self._surveyed = survey
            store.set(f"stacks/{self._index}", [survey, list(self._ranks.stacks().items())])
            store.add(f"{_SURVEY}/{survey}")


class HeartbeatReceiver:
    """On the lead: all ranks of the job."""

    def __init__(self, store: Store | None, tasks: int, ranks: LocalRanks) -> None:
        self._store, self._ranks = store if tasks > 1 else None, ranks
        self._others, self.interval = range(1, tasks), interval(tasks)
        self._counts: dict[int, tuple[int, int]] = {}  # each one's last count, and looks since
        self._surveys = itertools.count(1)
        self._surveying = threading.Lock()
        self.signs: list[RankStatus] = []
        if store:
            for index in self._others:
                store.propose(f"pulse/{index}", [0, []])
                store.set(f"stacks/{index}", [0, []])

    def look(self) -> list[RankStatus]:
        """Call it once per interval. Silence counts in looks, so a suspended job has none."""
        signs = self._ranks.signs()
        pulses = self._store.fetch_all(f"pulse/{i}" for i in self._others) if self._store else []
        for index, (count, rows) in zip(self._others, pulses):
            before, looks = self._counts.get(index, (-1, 0))
            self._counts[index] = count, looks + 1 if count == before else 0
            theirs = [RankStatus(*row) for row in rows]
            silent = self._counts[index][1] >= _SILENT_AFTER
            signs += [replace(sign, state=IS_SILENT) for sign in theirs] if silent else theirs
        self.signs = sorted(signs, key=lambda sign: sign.rank)
        return self.signs

    def stacks(self) -> dict[int, list[Frame]]:
        with self._surveying:
            store, survey = self._store, next(self._surveys)
            if store:
                store.set(_SURVEY, survey)
            found = self._ranks.stacks()
            if not store:
                return found
            expected = sum(looks < _SILENT_AFTER for _, looks in self._counts.values())
            patience = self.interval + 3
            poll(lambda: store.add(f"{_SURVEY}/{survey}", 0) >= expected, timeout=patience)
            for number, rows in store.fetch_all(f"stacks/{i}" for i in self._others):
                if number == survey:
                    found.update({rank: [Frame(*f) for f in frames] for rank, frames in rows})
            return found
