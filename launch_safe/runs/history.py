"""Sums up a run's events: for its next attempt, and by attempt for `launch-safe report`."""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from launch_safe.protocol import events
from launch_safe.protocol.config import CallHistory
from launch_safe.protocol.exit_codes import EXIT_STOPPED
from launch_safe.protocol.steps import Faults, bad_nodes
from launch_safe.runs.state_folder import Entry

# These bound what goes into rank 0's environment.
_MOST_FOLDERS, _MOST_CALLS = 4, 64
_MOST_LOOP_COMMITS = 16


class History:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.plan: events.Plan | None = None  # the latest
        self.began = 0.0
        self.from_start = False  # whether it begins with the job's first start
        self.attempts = 0
        self.finished = False
        self.result: events.Result | None = None  # of the latest attempt
        self._is_short = False
        self.resumable = True  # false after a stop whose save no later attempt can resume
        self.longest_save = 0.0
        self.last_commit: events.Commit | None = None
        self.last_commit_time = 0.0
        self.loop_commits: list[events.Commit] = []  # the last `save_state` calls, after step 0
        self._counts_steps = False  # this attempt's hand-written loop has reported its first step
        self.idle_launches = 0  # how many launches in a row, up to now, have saved nothing new
        self.clean_ends = 0  # how many launches have finished or stopped, and so left no rank
        self.faults: Faults = {}
        self._calls: dict[int, CallHistory] = defaultdict(CallHistory)
        # By call: the step at which it last began, and the step that a commit must exceed.
        self._starts: dict[int, int] = {}
        self._reached: dict[int, int] = {}
        for entry in entries:
            self.add(entry)

    def call_histories(self) -> dict[int, CallHistory]:
        return {number: call for number, call in self._calls.items() if call.folders}

    def add(self, entry: Entry) -> None:
        event = entry.event
        self.attempts = max(self.attempts, entry.attempt + 1)
        self.began = self.began or entry.time
        if isinstance(event, events.Plan):
            self.from_start = self.from_start or event.requeues == 0
            self.plan, self.finished, self.resumable = event, False, True
            self.idle_launches += not event.new_step
        elif isinstance(event, events.Attempt):
            self.result, self._is_short, self._counts_steps = None, False, False
        elif isinstance(event, events.Result):
            self.result = event
        elif isinstance(event, events.Short):
            self._is_short = True
        elif isinstance(event, events.Train):
            self._add_train(event, entry.time)
        elif isinstance(event, events.Trained):
            self._calls[event.call] = replace(self._calls[event.call], ended=event.step)
        elif isinstance(event, events.Commit):
            self._add_commit(event, entry.time)
        elif isinstance(event, events.Unresumable):
            self.resumable = False
        elif isinstance(event, events.Stop):
            # It is reported before its save, so it counts only where no commit will be reported.
            if not event.call:
                self.idle_launches *= self._counts_steps and bool(self.loop_commits)
            elif self.plan and "checkpoint" not in self.plan.guards:
                self._count_save(event.call, event.step)
        elif isinstance(event, events.Fault):
            self.faults = {**self.faults, event.node: event.count}
        elif isinstance(event, events.End):
            self.finished = event.code == 0 and not self._is_short
            self.clean_ends += event.code in (0, EXIT_STOPPED, 128 + signal.SIGTERM)
        if len(self._calls) > _MOST_CALLS:
            del self._calls[min(self._calls)]

    def _add_train(self, event: events.Train, when: float) -> None:
        number, step, call = event.call, event.step, self._calls[event.call]
        if call.ended is not None and not event.goes_on:  # Its checkpoints are void.
            call = CallHistory(since=when)
        # The folder that holds the last checkpoint stays, however many attempts save none.
        known = filter(None, (event.folder, call.saved_in, *call.folders))
        folders = tuple(dict.fromkeys(known))[:_MOST_FOLDERS]
        call = replace(call, folders=folders, mark=event.mark, training=event.training)
        if number:
            self._calls[number] = call
        self._counts_steps = not number
        if step > self._starts.get(number, step):  # The launch before this one saved a new step.
            self.idle_launches, self._reached[number] = min(self.idle_launches, 1), step
        self._starts[number] = step
        self._reached[number] = max(self._reached.get(number, 0), step)

    def _add_commit(self, event: events.Commit, when: float) -> None:
        self.last_commit, self.last_commit_time = event, when
        self.longest_save = max(self.longest_save, event.seconds)
        if event.call:
            call = self._calls[event.call]
            folder = next(iter(call.folders), None)
            self._calls[event.call] = replace(call, saved=event.step, saved_in=folder)
        elif event.step != 0:
            self.loop_commits = [*self.loop_commits[1 - _MOST_LOOP_COMMITS :], event]
        self._count_save(event.call, event.step or 0)

    def _count_save(self, call: int, step: int) -> None:
        if not (call or self._counts_steps) or step > self._reached.get(call, 0):
            self.idle_launches, self._reached[call] = 0, step


@dataclass
class AttemptSummary:
    """Its fields are the keys of `report --json`."""

    number: int
    began: float
    cause: str = "start"
    starting: float = 0.0  # seconds outside `train()`: imports, data, loading a checkpoint
    training: float = 0.0
    saving: float = 0.0  # the pauses for saves
    committing: float = 0.0  # from the start of each save to its commit
    first_step: int | None = None
    last_step: int | None = None
    steps_redone: int = 0
    checkpoints: int = 0
    ending: str | None = None  # None while it runs, and if it was killed outright
    verified: list[str] = field(default_factory=list)  # of the last checkpoint that it resumed
    differs: list[str] = field(default_factory=list)


def summarize(entries: Iterable[Entry]) -> list[AttemptSummary]:
    found: dict[int, AttemptSummary] = {}
    reached: dict[int, int] = {}  # the furthest step of each `train()` call
    call, step, last, is_training = 0, 0, 0.0, False
    for entry in entries:
        if isinstance(event := entry.event, events.Fault):  # It may come long after the attempt.
            continue
        if entry.attempt not in found:
            found[entry.attempt] = AttemptSummary(entry.attempt, entry.time)
            last, is_training, call = entry.time, False, 0
        attempt, passed = found[entry.attempt], max(entry.time - last, 0)
        last += passed
        # A hand-written loop reports its saves and its stop, and not its start.
        is_training = is_training or (type(event) in (events.Commit, events.Stop) and not call)
        _add_time(attempt, event, passed, is_training)
        attempt.ending = _ending(event, attempt.ending)
        if isinstance(event, events.Attempt):
            attempt.cause = event.cause or attempt.cause
        elif isinstance(event, events.Train):
            is_training, call, step = True, event.call, event.step
            attempt.first_step = step if attempt.first_step is None else attempt.first_step
        elif isinstance(event, events.Trained):
            is_training = False
        elif isinstance(event, events.Verified):
            attempt.verified, attempt.differs = event.same, event.differs
        now = None if isinstance(event, events.Resume) else getattr(event, "step", None)
        if call and now is not None:
            attempt.steps_redone += max(min(now, reached.get(call, 0)) - step, 0)
            attempt.last_step = step = max(step, now)
            reached[call] = max(reached.get(call, 0), step)
    return list(found.values())


def reasons_of_bad_nodes(entries: Sequence[Entry]) -> dict[str, list[str]]:
    faults = [entry.event for entry in entries if isinstance(entry.event, events.Fault)]
    bad = bad_nodes({fault.node: fault.count for fault in faults})
    return {node: [fault.reason for fault in faults if fault.node == node] for node in bad}


def _add_time(attempt: AttemptSummary, event: events.Event, passed: float, trains: bool) -> None:
    """Count the seconds that have passed before `event`."""
    is_end = isinstance(event, events.End)
    if is_end and attempt.ending:
        return  # It has stopped or failed, and is winding down.
    if isinstance(event, events.Commit):
        attempt.checkpoints += 1
        attempt.saving += event.paused
        attempt.committing += event.seconds
    if trains:
        attempt.training += max(passed - (event.paused if type(event) is events.Commit else 0), 0)
    elif not is_end or attempt.first_step is None:
        attempt.starting += passed


def _ending(event: events.Event, earlier: str | None) -> str | None:
    if type(event) is events.Stop:
        return f"stopped by {event.reason}"
    if isinstance(event, events.Short):
        return f"ended short, at step {event.step} of {event.steps:.0f}"
    if isinstance(event, events.Failure):
        return event.reason or earlier
    if isinstance(event, events.End) and not earlier:
        return "finished" if event.code == 0 else f"exit code {event.code}"
    return earlier
