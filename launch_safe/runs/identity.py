"""Finds the run that a launch belongs to, and opens that run's record.

A requeued job runs its batch script again from the top. That script may launch several trainings,
skip those that are done, and put time stamps into their arguments. So each launch looks among the
job's earlier runs for the closest match, and resumes that one.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import itertools
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath

from launch_safe import __version__, cluster
from launch_safe.protocol import events
from launch_safe.protocol.config import Launch
from launch_safe.protocol.steps import StepStart, StepState
from launch_safe.runs import state_folder
from launch_safe.runs.history import History, read_history
from launch_safe.util.log import debug
from launch_safe.util.messages import warn

# Variables that differ between the attempts of one command.
_VOLATILE = re.compile(
    "".join(f"{kind.volatile}|" for kind in cluster.SCHEDULERS if kind.volatile)
    + r"^_|^(OMPI|PMI|HYDRA|I_MPI|SSH|XDG|ENROOT)|LAUNCH_SAFE|"
    r"ADDR|PORT|HOST|NODE|DEVICE|TMP|SHLVL|OLDPWD|_IP$|_PID$"
)
_TIMESTAMP = re.compile(
    r"(?:[A-Z][a-z]{2}[-_]?)?[0-9]{2,}(?:[-_:.T ][0-9]{2,}){2,}"  # 2026-01-31_09-30, Jan31_09-30-00
    r"|[0-9]{4,}[-_T][0-9]{4,}"  # 0131_0930
    r"|20[2-9][0-9](?:0[1-9]|1[0-2])[0-3][0-9]+"  # 20260131093000
    r"|(?:1[7-9]|2[0-9])[0-9]{8,}"  # 1769851800
)
# The fingerprints that must agree, from the closest match to the loosest.
_MATCHES = (("command", "env"), ("shape", "env"), ("command",), ("shape",))
SUPERSEDED = "superseded"  # in the folder of an older job that had the same id
_CLOCK_SKEW = 60.0
_MOST_OTHERS = 256  # Bounds what goes into the ranks' environment.


@dataclass(frozen=True)
class Invocation:
    """One `launch-safe` command, and the job that it runs in."""

    script: Sequence[str]  # with its arguments
    env: Mapping[str, str]
    job: str | None = None  # the same across requeues
    place: str = ""  # the cluster, and the task if each task is a job of its own
    requeues: int = 0
    aliases: Sequence[str] = ()  # what else the scheduler calls this job
    began: Callable[[], float | None] = lambda: None  # asks the scheduler
    step: StepStart | None = None  # from the srun wrapper

    @property
    def is_new_step(self) -> bool:
        return bool(self.step and self.step.number)

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """The digests, with the names and the order of `events.Plan`."""
        steady = sorted(f"{k}={v}" for k, v in self.env.items() if not _VOLATILE.search(k))
        return {
            "script": _digest(self.place, self.script[0]),
            "command": _digest(os.getcwd(), *self.script),
            "shape": _digest(self.place, *map(without_timestamps, (os.getcwd(), *self.script))),
            "env": _digest(*map(without_timestamps, steady)),
        }

    def matches(self, history: History, *names: str) -> bool:
        return all(getattr(history.plan, name, None) == self.fingerprints[name] for name in names)

    def plan(self, run: str, ranks: int, hosts: list[str], guards: list[str]) -> events.Plan:
        about = (run, self.job, self.requeues, self.script[0], ranks, hosts, guards, __version__)
        script, command, shape, env = self.fingerprints.values()
        return events.Plan(*about, script, command, shape, env, self.is_new_step or None)


class RunRecord:
    """A run's events. Without a folder, they last only as long as this launcher does."""

    def __init__(
        self, run: str, folder: Path | None, history: History | None = None, certain: bool = True
    ) -> None:
        self.run, self.folder, self.certain = run, folder, certain
        self.history = history or History()
        self.attempt = self.history.attempts
        self.others: dict[str, bool] = {}  # as `Launch` has them
        self._writer = state_folder.Writer(folder / state_folder.FILE) if folder else None
        self._lock = threading.Lock()

    def write(self, event: events.Event, when: float | None = None) -> None:
        """Record an event, from any thread."""
        debug("event %s", event.name)
        with self._lock:
            entry = state_folder.Entry(round(when or time.time(), 3), self.attempt, event)
            self.history.add(entry)
            if self._writer:
                self._writer.write(entry)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()


def open_run(launch: Invocation, state_dir: str | None) -> RunRecord:
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    if launch.job:  # Not random, so that it stays the same where no record can be kept.
        name = f"{launch.job}-{launch.fingerprints['shape'][:8]}"
    last = launch.step.last if launch.step else StepState()
    for root in state_folder.roots(state_dir):
        try:
            runs, superseded = _runs_of_job(launch, root)
            record = _same_run(launch, root, last) or _earlier_run(launch, runs)
            record = record or _new_run(launch, root, name)
            record.others = _others(launch, runs, superseded, record.run)
            state_folder.index(root / record.run, launch.aliases)
            break
        except OSError as error:
            reason = f"{error.filename}: {error.strerror}"
    else:
        warn(f"this run is not recorded ({reason}). Name a writable folder with --state-dir.")
        record = RunRecord(last.run or name, None)
    # A lead that could not report leaves `last` behind, and this attempt must still resume.
    least = launch.requeues + (launch.step.number if launch.step else 0)
    record.attempt = max(record.attempt, least, last.attempt + 1)
    return record


def describe(launch: Invocation, record: RunRecord) -> Launch:
    """Tell the ranks what they need to recognize their checkpoints."""
    digests, history = launch.fingerprints, record.history
    return Launch(
        id=launch.step.launch if launch.step else secrets.token_hex(8),
        job=_digest(launch.job, digests["script"]) if launch.job else "",
        requeues=launch.requeues,
        command=digests["command"],
        shape=digests["shape"],
        env=digests["env"],
        since=history.began - _CLOCK_SKEW if history.from_start else 0.0,
        others=record.others,
        follows_loss=launch.is_new_step or history.clean_ends < launch.requeues,
    )


def _runs_of_job(launch: Invocation, root: Path) -> tuple[dict[Path, History], list[Path]]:
    """Return this job's runs if it was requeued, and those of older jobs with the same id."""
    if not launch.job:
        return {}, []
    found = state_folder.newest_first(root.glob(glob.escape(launch.job) + "-*"))
    if launch.requeues:
        superseded = [folder for folder in found if (folder / SUPERSEDED).exists()]
        return {each: read_history(each) for each in found if each not in superseded}, superseded
    # A cluster that is set up anew counts its jobs from 1 again.
    began = launch.began() if found else None
    for folder in found:
        if began and state_folder.changed(folder) < began - _CLOCK_SKEW:
            (folder / SUPERSEDED).touch()
    return {}, []


def _same_run(launch: Invocation, root: Path, last: StepState) -> RunRecord | None:
    """Return the run of the step before this one. Its lead may have had another state folder."""
    if not last.run:
        return None
    (folder := root / last.run).mkdir(parents=True, exist_ok=True)
    _claim(launch, folder)
    return RunRecord(last.run, folder, read_history(folder), last.certain)


def _earlier_run(launch: Invocation, runs: dict[Path, History]) -> RunRecord | None:
    def matching(*names: str) -> list[Path]:
        found = [folder for folder in runs if launch.matches(runs[folder], "script", *names)]
        # Of two that began in one millisecond, the later has the higher number after its name.
        return sorted(found, key=lambda f: (runs[f].began, len(f.name), f.name))

    def is_skipped(folder: Path) -> bool:
        """Return whether it has finished, and the batch script has come to a later run since."""
        later = (other for other in runs if runs[other].began > runs[folder].began)
        return runs[folder].finished and any(_claim_file(launch, each).exists() for each in later)

    for names in _MATCHES:
        matches = matching(*names)
        for folder in matches:
            if (names == ("command",) and is_skipped(folder)) or not _claim(launch, folder):
                continue
            # Another command that only looks like a finished one has its own work to do.
            if runs[folder].finished and "command" not in names:
                return None
            return RunRecord(folder.name, folder, runs[folder], len(matches) == 1)
    # The job's only run of this script, with other arguments: such as the checkpoint to load.
    only = matching()
    if len(only) == 1 and not runs[only[0]].finished and _claim(launch, only[0]):
        return RunRecord(only[0].name, only[0], runs[only[0]], certain=False)
    return None


def _new_run(launch: Invocation, root: Path, name: str) -> RunRecord:
    root.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = root / (name if number == 1 else f"{name}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            # A run whose record was emptied keeps its id, which older manifests are known by.
            if not launch.requeues or (folder / SUPERSEDED).exists() or read_history(folder).began:
                continue
        if _claim(launch, folder):
            break
    return RunRecord(folder.name, folder)


def _others(
    launch: Invocation, runs: dict[Path, History], superseded: list[Path], own: str
) -> dict[str, bool]:
    others = {
        folder.name: launch.matches(history, "command", "env")
        for folder, history in runs.items()
        if launch.matches(history, "shape") and folder.name != own
    }
    others.update(dict.fromkeys((folder.name for folder in superseded), True))
    return dict(itertools.islice(others.items(), _MOST_OTHERS))


def _claim_file(launch: Invocation, folder: Path) -> Path:
    return folder / f"{state_folder.LAUNCH}{launch.requeues}"


def _claim(launch: Invocation, folder: Path) -> bool:
    """Take a run. Return False if another launch of the same batch script has it."""
    with contextlib.suppress(FileExistsError), _claim_file(launch, folder).open("x") as file:
        file.write(" ".join(launch.aliases) + "\n")
        return True
    return False


def _digest(*words: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:16]


def without_timestamps(text: str) -> str:
    return _TIMESTAMP.sub("#", text)


def timestamp_variants(path: str) -> list[str]:
    """List the other existing paths that differ from `path` in their time stamps alone."""
    root, *parts = PurePath(path).parts
    found = [root]
    for part in parts:
        found = [os.path.join(parent, name) for parent in found for name in _names(parent, part)]
    return [other for other in found if other != path]


def _names(parent: str, like: str) -> list[str]:
    if (shape := without_timestamps(like)) == like:
        return [like]
    return [name for name in state_folder.listing(parent) if without_timestamps(name) == shape]
