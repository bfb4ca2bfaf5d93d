"""Collects the state of a launcher's own ranks, and carries it to the lead.

Each follower rewrites one key, and the lead reads them all in one request. The interval grows
with the job, so the store sees the same load at any size. Stacks are sent only on request.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace

import psutil

from launch_safe.distributed.store import Store
from launch_safe.protocol import attempt, codec, events, reports
from launch_safe.protocol.attempt import Heartbeat, ProcessState, RankStatus, StackDump
from launch_safe.protocol.shm import NodeState, RankState, StopReason
from launch_safe.util import procfs, stacks
from launch_safe.util.log import debug
from launch_safe.util.messages import listed
from launch_safe.util.polling import poll
from launch_safe.util.stacks import Frame

Recorder = Callable[[events.Event, float], None]  # takes an event and its time

_STACK_TIMEOUT = 1.0
_MOST_WORKERS = 8
_OLDEST_SAMPLE = 2.0
_HEARTBEATS_PER_SECOND = 200  # of the whole job
_UNREACHABLE_AFTER = 10  # intervals
_STATES: dict[str, ProcessState] = {
    psutil.STATUS_STOPPED: ProcessState.SUSPENDED,
    psutil.STATUS_ZOMBIE: ProcessState.EXITED,
}


def interval(tasks: int) -> float:
    return max(1.0, tasks / _HEARTBEATS_PER_SECOND)


class LocalRanks:
    """What a launcher knows of its own ranks: their shared memory, reports and stacks."""

    def __init__(self, folder: str, host: str, numbers: list[int]) -> None:
        self.shared, self.host = NodeState(folder), host
        self._folder, self._numbers, self._dumping = folder, numbers, threading.Lock()
        self.pids: dict[int, int] = {}
        self.exceptions: dict[int, attempt.ExceptionReport] = {}
        self.memory: dict[int, int] = {}  # each rank's resident bytes, when it was last seen alive

    @property
    def states(self) -> list[RankState]:
        return list(self.shared.ranks.values())

    def begin_attempt(self) -> None:
        self.pids, self.exceptions, self.memory = {}, {}, {}
        self.shared.reset(self._numbers)
        for rank in self._numbers:
            with contextlib.suppress(OSError):
                os.unlink(reports.stack_file(self._folder, rank))

    def read_reports(self, record: Recorder) -> list[tuple[str, str]]:
        """Take in the ranks' reports. Return the guards that are off, each with the reason."""
        off = []
        for rank, kind, text in reports.collect(self._folder):
            if kind == reports.STUB_RAN:
                self.pids[int(rank)] = int(text)
            elif kind == reports.EXCEPTION:
                self.exceptions[int(rank)] = codec.loads(attempt.ExceptionReport, text)
            elif kind.startswith(reports.EVENT):
                # Types are not checked: a Trainer's odd value must not end the launcher.
                values = json.loads(text)
                name, when = values.pop("event"), values.pop("time")
                record(events.KINDS[name](**values), when)
            elif kind.startswith(reports.GUARD_OFF):
                off.append((kind.removeprefix(reports.GUARD_OFF), text))
        return off

    def statuses(self) -> list[RankStatus]:
        return [self._status(rank, state) for rank, state in self.shared.ranks.items()]

    def _status(self, rank: int, own: RankState) -> RankStatus:
        try:
            process = psutil.Process(self.pids[rank])
            state = _STATES.get(process.status(), ProcessState.RUNNING)
            if resident := process.memory_info().rss:  # A dying process has none.
                self.memory[rank] = resident
        except (KeyError, psutil.AccessDenied):
            state = ProcessState.RUNNING
        except psutil.Error:
            state = ProcessState.EXITED
        # An old sample does not count: the rank may have gone on to work that holds the GIL.
        stalled = own.stalled_for > 0 and time.time() - own.sampled_at < _OLDEST_SAMPLE
        return RankStatus(
            *(rank, self.host, state, own.phase, own.call, own.step, own.progress_count),
            *(own.collectives, own.longest_step, round(own.waiting, 3)),
            stalled=stalled,
            stalled_in_world=stalled and own.stalled_in_world,
            terminated=self.shared.control.stop == StopReason.TERMINATED,
            own_loop=own.own_loop,
            request=self.shared.control.stop,
        )

    def crash_stack(self, rank: int) -> list[Frame]:
        return stacks.of_crash(self._read_dump(rank, 0))

    def stacks(self) -> dict[int, list[Frame]]:
        """Dump each rank's stack. One that waits for a data loader gets that worker's as well."""
        with self._dumping:
            found = self._dump(dict(self.pids))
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
        starts, number = {}, reports.STACK_SIGNAL
        for rank, pid in pids.items():
            with contextlib.suppress(OSError):
                is_awake = procfs.field(pid, "status", "State")[:1] not in "TZ"
                # To a process without the handler, the signal would be fatal.
                if number and is_awake and procfs.catches(pid, number):
                    start = os.path.getsize(reports.stack_file(self._folder, rank))
                    os.kill(pid, number)
                    starts[rank] = start
        texts: dict[int, str] = {}

        def settled() -> bool:
            time.sleep(0.02)
            before = dict(texts)
            texts.update({rank: self._read_dump(rank, start) for rank, start in starts.items()})
            return texts == before and all(text.endswith("\n") for text in texts.values())

        poll(settled, timeout=_STACK_TIMEOUT)
        return {rank: stacks.parse(text) for rank, text in texts.items()}

    def _read_dump(self, rank: int, start: int) -> str:
        path = reports.stack_file(self._folder, rank)
        with contextlib.suppress(OSError), open(path, "rb") as file:
            file.seek(start)
            return file.read().decode(errors="replace")
        return ""


class HeartbeatSender:
    """Runs on each follower."""

    def __init__(self, store: Store, index: int, ranks: LocalRanks) -> None:
        self._store, self._index, self._ranks = store, index, ranks
        self._count, self._answered = itertools.count(1), 0

    def send(self) -> None:
        store, heartbeat = self._store, Heartbeat.of(next(self._count), self._ranks.statuses())
        store.set(attempt.HEARTBEAT.of(self._index), heartbeat)
        if (request := store.get(attempt.STACK_REQUEST) or 0) != self._answered:
            self._answered = request
            store.set(attempt.STACKS.of(self._index), StackDump.of(self._ranks.stacks(), request))
            store.add(attempt.STACK_COUNT.of(request))


class HeartbeatReceiver:
    """Runs on the lead, and knows all ranks of the job."""

    def __init__(self, store: Store | None, tasks: int, ranks: LocalRanks) -> None:
        self._store, self._ranks = store if tasks > 1 else None, ranks
        self._followers, self.interval = range(1, tasks), interval(tasks)
        self._counts: dict[int, tuple[int, int]] = {}  # each one's last count, and reads since
        self._requests, self._dumping = itertools.count(1), threading.Lock()
        self.statuses: list[RankStatus] = []
        if store:
            for index in self._followers:
                store.propose(attempt.HEARTBEAT.of(index), Heartbeat())
                store.set(attempt.STACKS.of(index), StackDump())

    def receive(self) -> list[RankStatus]:
        """Read all heartbeats. Missed ones count in calls, so a suspended job misses none."""
        statuses, keys = self._ranks.statuses(), [attempt.HEARTBEAT.of(n) for n in self._followers]
        for index, heartbeat in enumerate(self._store.fetch_all(keys) if self._store else [], 1):
            before, missed = self._counts.get(index, (-1, 0))
            missed = missed + 1 if heartbeat.count == before else 0
            self._counts[index], theirs = (heartbeat.count, missed), heartbeat.statuses()
            if missed >= _UNREACHABLE_AFTER:
                theirs = [replace(each, state=ProcessState.UNREACHABLE) for each in theirs]
            statuses += theirs
        self._log_changes(statuses)
        self.statuses = sorted(statuses, key=lambda each: each.rank)
        return self.statuses

    def _log_changes(self, statuses: list[RankStatus]) -> None:
        known = {(each.rank, each.state, each.phase) for each in self.statuses}
        changed: dict[tuple[str, str], list[int]] = {}
        for each in statuses:
            if (each.rank, each.state, each.phase) not in known:
                changed.setdefault((each.state, each.phase), []).append(each.rank)
        for (state, phase), ranks in changed.items():
            debug("ranks %s: their process is %s, in the phase '%s'", listed(ranks), state, phase)

    def stacks(self) -> dict[int, list[Frame]]:
        """Get the stacks of all ranks whose launcher answers in time."""
        if not (store := self._store):
            return self._ranks.stacks()
        with self._dumping:
            store.set(attempt.STACK_REQUEST, request := next(self._requests))
            found, answers = self._ranks.stacks(), attempt.STACK_COUNT.of(request)
            expected = sum(missed < _UNREACHABLE_AFTER for _, missed in self._counts.values())
            poll(lambda: store.add(answers, 0) >= expected, timeout=self.interval + 3)
            for dump in store.fetch_all([attempt.STACKS.of(n) for n in self._followers]):
                if dump.request == request:
                    found.update(dump.stacks())
            return found
