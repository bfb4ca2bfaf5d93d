"""Sums up a run's events for its next attempt."""

from __future__ import annotations

import contextlib
import signal
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from launch_safe.protocol import events
from launch_safe.protocol.config import CallHistory
from launch_safe.protocol.exit_codes import EXIT_STOPPED
from launch_safe.protocol.steps import Faults
from launch_safe.runs import state_folder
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
                if not (self._counts_steps and self.loop_commits):
                    self.idle_launches = 0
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


def read_history(folder: Path) -> History:
    """Return that of a run's folder; an empty one if its record cannot be read."""
    with contextlib.suppress(OSError):
        return History(state_folder.load(folder / state_folder.FILE))
    return History()
