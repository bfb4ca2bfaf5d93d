"""Finds out from a login node whether runs are running, waiting for their job, or over.

It asks the job first, through the state folder, and the scheduler only if the job does not answer.
"""

from __future__ import annotations

import functools
import math
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from launch_safe import cluster
from launch_safe.cluster.base import CommandError, NoAnswer, QueuedJob, Scheduler
from launch_safe.protocol.attempt import JobStatus, TrainingStatus
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.runs import state_folder, status_channel
from launch_safe.runs.history import History
from launch_safe.runs.summary import Attempt, attempts_of
from launch_safe.util.messages import say_once, warn
from launch_safe.util.threads import run_in_thread

PATIENCE = 20.0  # for a job's answer
_USUAL_ANSWER = 3.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2.0, 60.0  # between two questions to the scheduler
_RESUBMITTED_WITHIN = 900.0  # seconds of the run's last event
_SETTLED = 2.0  # A record that has changed this lately may be about to change again.
_AT_ONCE = 64


class Record:
    def __init__(self, folder: Path) -> None:
        self.entries = state_folder.load(folder / state_folder.FILE)
        self.history, self.attempts = History(self.entries), attempts_of(self.entries)
        self.last: Attempt | None = self.attempts[-1] if self.attempts else None

    @property
    def training(self) -> TrainingStatus:
        """The last step and loss that it holds."""
        stretches = [stretch for attempt in self.attempts for stretch in attempt.stretches]
        if not stretches:
            return TrainingStatus()
        last = stretches[-1]
        points = [p for s in stretches if s.call == last.call for p in s.points]
        step = last.points[-1].step
        losses = [p.loss for p in points if p.loss is not None and p.step <= step]
        diverged = bool(losses) and not math.isfinite(losses[-1])
        loss = losses[-1] if losses and not diverged else None
        return TrainingStatus(step, last.steps, loss, diverged)


@dataclass(frozen=True)
class Run:
    folder: Path
    record: Record
    live: JobStatus | None
    job: QueuedJob | None  # if it does not answer, and its batch job has not ended

    @property
    def ending(self) -> str | None:
        return self.record.last.summary.ending if self.record.last else None

    @property
    def has_finished(self) -> bool:
        return not self.live and bool(self.record.last and self.record.last.has_finished)


class Queue:
    """The user's jobs. They are asked for less often, the longer they stay the same."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._lock = scheduler, threading.Lock()
        self._jobs: list[QueuedJob] | None = None  # None: the scheduler gives no answer
        self._asked = self._changed = -math.inf
        self._first_job = functools.cache(scheduler.first_job)

    def expire(self) -> None:
        self._asked = self._changed = -math.inf

    def _current(self) -> list[QueuedJob] | None:
        now = time.monotonic()
        pause = min(max((now - self._changed) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if now - self._asked >= pause:
            before, self._jobs = self._jobs, []
            try:
                self._jobs = self._scheduler.queued_jobs()
            except CommandError as error:
                if isinstance(error, NoAnswer):
                    say_once(f"warning: {error}")
                    self._jobs = None
            self._asked = time.monotonic()
            if self._jobs != before or self._changed < 0:
                self._changed = self._asked
        return self._jobs

    def find(self, name: str, first: str | None = None, ended: float = 0) -> QueuedJob | None:
        """Return the job, or the one that was submitted for the `first` when it `ended`."""
        with self._lock:
            if (jobs := self._current()) is None:
                return QueuedJob(name, (), f"unknown: {self._scheduler.name} is silent", False, 0)
            if own := next((job for job in jobs if name in job.names), None):
                return own
            near = [job for job in jobs if abs(job.submitted - ended) < _RESUBMITTED_WITHIN]
            near.sort(key=lambda job: abs(job.submitted - ended))
            return next((job for job in near[:8] if self._first_job(job.id) == first), None)


class Observer:
    def __init__(self, patience: float = PATIENCE) -> None:
        self._patience = patience
        self._queues = {kind.name: Queue(kind(os.environ)) for kind in cluster.SCHEDULERS}
        self._records: dict[Path, tuple[tuple[int, float], Record]] = {}
        self._live: set[Path] = set()

    def record(self, folder: Path) -> Record:
        """Read a run's record, unless it is as it was."""
        with (folder / state_folder.FILE).open("rb") as file:  # On NFS, only an open is current.
            found = os.fstat(file.fileno())
        version = found.st_size, found.st_mtime
        if folder not in self._records or self._records[folder][0] != version:
            self._records[folder] = version, Record(folder)
        return self._records[folder][1]

    def look(
        self, folders: Sequence[Path], stacks: bool = False, skip_errors: bool = False
    ) -> list[Run]:
        """Ask the runs side by side, since each takes a second or more."""
        found: list[Run] = []
        for start in range(0, len(folders), _AT_ONCE):
            some = folders[start : start + _AT_ONCE]
            calls = [functools.partial(self._look, folder, stacks) for folder in some]
            for outcome in [run_in_thread("observer.ask", call) for call in calls]:
                if skip_errors and isinstance(error := outcome.exception(), LaunchError):
                    warn(str(error))
                else:
                    found.append(outcome.result())
        return found

    def _look(self, folder: Path, stacks: bool) -> Run:
        try:
            began, first = time.monotonic(), self._patience if stacks else _USUAL_ANSWER
            live = status_channel.ask(folder, stacks, first)
            job = None
            if not live:
                time.sleep(min(max(state_folder.changed(folder) + _SETTLED - time.time(), 0), 1))
                job, is_away = self._job_of(folder)
                rest = 0 if is_away else self._patience - (time.monotonic() - began)
                live = status_channel.ask(folder, stacks, rest)
            (self._live.add if live else self._live.discard)(folder)
            return Run(folder, self.record(folder), live, None if live else job)
        except OSError as error:
            raise LaunchError(f"cannot ask {folder}: {error.strerror}.", 1) from error

    def _job_of(self, folder: Path) -> tuple[QueuedJob | None, bool]:
        """Return a run's job, and whether the scheduler says that its script is not running."""
        last = self.record(folder).last
        if not (last and (plan := last.plan) and plan.scheduler_job) or last.has_finished:
            return None, False
        if not (queue := self._queues.get(plan.scheduler or "")):
            return None, False
        if folder in self._live:
            queue.expire()
        job = queue.find(plan.scheduler_job, plan.job, last.last)
        return job, not job or job.waits

    def job(self, name: str) -> QueuedJob | None:
        """Return the user's job of this id, which need not have a run yet."""
        return next(filter(None, (queue.find(name) for queue in self._queues.values())), None)


class RunWatcher:
    """Follows what a command's JOB names, from before its first launch until none is to come."""

    def __init__(self, name: str | None, state_dir: str | None) -> None:
        self._name, self._state_dir, self.observer = name, state_dir, Observer()
        self.folders: list[Path] = []
        self.runs: list[Run] = []
        self.job: QueuedJob | None = None  # while none of its runs answers

    def find(self) -> None:
        """Look for the job's runs. Without a name, stay with the run that was the last at first."""
        try:
            if self._name or not self.folders:
                self.folders = state_folder.find(self._name, self._state_dir)
        except LaunchError:
            self.job = self.observer.job(self._name) if self._name and not self.folders else None
            if not self.job:
                raise

    def records(self) -> list[tuple[Path, Record]]:
        """Read the records, the earliest run's first."""
        try:
            found = [(folder, self.observer.record(folder)) for folder in self.folders]
        except OSError as error:
            raise LaunchError(f"cannot read {error.filename}: {error.strerror}.", 1) from error
        return sorted(found, key=lambda each: each[1].history.began)

    def update(self, stacks: bool = False) -> bool:
        """Ask again, and return whether anything is still to come."""
        self.find()
        self.runs = self.observer.look(self.folders, stacks)
        if self.runs:
            self.job = next((run.job for run in self.runs if run.job), None)
        is_live = any(run.live for run in self.runs)
        plans = (run.record.history.plan for run in self.runs)
        if self._name and not (is_live or self.job) and any(p and p.scheduler for p in plans):
            self.job = self.observer.job(self._name)  # Its script may start another run.
        return is_live or bool(self.job)
