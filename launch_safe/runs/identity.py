"""Which run a launch belongs to, and that run's record.

A requeued job runs its batch script again from the top. That script may launch several trainings,
skip those that are done, and put the time into their arguments. So each launch looks among the
job's earlier runs for the one that is most like it, and takes it up.

Time stamps, which make the commands and folders of one run differ between its attempts.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import itertools
import os
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from launch_safe.protocol import config
from launch_safe.runs import event_file, folders
from launch_safe.runs.history import History
from launch_safe.util.messages import warn

# Variables that differ between the attempts of one command.
_VOLATILE = re.compile(
    r"^_|^(OMPI|PMI|HYDRA|I_MPI|SSH|XDG|SRUN|SBATCH|ENROOT)|SLURM|LAUNCH_SAFE|"
    r"ADDR|PORT|HOST|NODE|DEVICE|TMP|SHLVL|OLDPWD|_IP$|_PID$"
)
# From the closest likeness to the loosest.
_LIKENESS = (("command", "env"), ("shape", "env"), ("command",), ("shape",))
_SUPERSEDED = "superseded"  # in the folder of an older job that had the same id
_CLOCK_SKEW = 60.0
_MOST_OTHERS = 256  # Bounds what goes into the ranks' environment.


def _digest(*words: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:16]


@dataclass(frozen=True)
class Launch:
    script: Sequence[str]  # with its arguments
    env: Mapping[str, str]
    job: str | None = None  # the same across requeues
    place: str = ""  # the cluster, and the task if each task is a job of its own
    requeues: int = 0
    aliases: Sequence[str] = ()  # what else the scheduler calls this job
    began: Callable[[], float | None] = lambda: None  # asks the scheduler

    @property
    def marks(self) -> dict[str, str]:
        steady = sorted(f"{k}={v}" for k, v in self.env.items() if not _VOLATILE.search(k))
        return {
            "script": _digest(self.place, self.script[0]),
            "command": _digest(os.getcwd(), *self.script),
            "shape": _digest(self.place, *map(without_timestamps, (os.getcwd(), *self.script))),
            "env": _digest(*map(without_timestamps, steady)),
        }


class RunRecord:
    """Without a folder it lasts as long as this launcher does."""

    def __init__(
        self, run: str, folder: Path | None, history: History | None = None, certain: bool = True
    ) -> None:
        self.run, self.folder, self.certain = run, folder, certain
        self.history = history or History()
        self.attempt = self.history.attempts
        self.others: dict[str, bool] = {}  # as `config.Launch` has them
        self._writer = event_file.Writer(folder / event_file.FILE) if folder else None

    def write(self, event: str, **fields: object) -> None:
        record = event_file.new(event, self.attempt, **fields)
        self.history.add(record)
        if self._writer:
            self._writer.write(record)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()


def open_run(launch: Launch, state_dir: str | None) -> RunRecord:
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    if launch.job:  # Not random, so that it stays the same where no record can be kept.
        name = f"{launch.job}-{launch.marks['shape'][:8]}"
    roots = folders.roots(state_dir)
    journal = None
    for root in roots:
        try:
            runs, superseded = _runs_of_job(launch, root)
            journal = _earlier_run(launch, runs) or _new_run(launch, root, name)
            journal.others = _others(launch, runs, superseded, journal.run)
            folders.index(root / journal.run, launch.aliases)
            break
        except OSError as error:
            reason = f"{error.filename}: {error.strerror}"
    if not journal:
        warn(f"this run is not recorded ({reason}). Name a writable folder with --state-dir.")
        journal = RunRecord(name, None)
    journal.attempt = max(journal.attempt, launch.requeues)
    return journal


def describe(launch: Launch, journal: RunRecord) -> config.Launch:
    """Tell the ranks what they need to recognize their checkpoints."""
    marks, history = launch.marks, journal.history
    return config.Launch(
        id=secrets.token_hex(8),
        job=_digest(launch.job, marks["script"]) if launch.job else "",
        requeues=launch.requeues,
        command=marks["command"],
        shape=marks["shape"],
        env=marks["env"],
        since=history.began - _CLOCK_SKEW if history.from_start else 0.0,
        others=journal.others,
    )


def _take(launch: Launch, folder: Path) -> bool:
    """False if another launch of the same batch script has the run."""
    try:
        with (folder / f"{folders.LAUNCH}{launch.requeues}").open("x") as file:
            file.write(" ".join(launch.aliases) + "\n")
    except FileExistsError:
        return False
    return True


def _new_run(launch: Launch, root: Path, name: str) -> RunRecord:
    root.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = root / (name if number == 1 else f"{name}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            # A run whose record was emptied keeps its id, which older manifests are known by.
            if not launch.requeues or (folder / _SUPERSEDED).exists() or _history(folder).began:
                continue
        if _take(launch, folder):
            break
    return RunRecord(folder.name, folder)


def _history(folder: Path) -> History:
    with contextlib.suppress(OSError):
        return History(event_file.read(folder / event_file.FILE))
    return History()


def _runs_of_job(launch: Launch, root: Path) -> tuple[dict[Path, History], list[Path]]:
    """Return this job's runs if it was requeued, and those of older jobs with the same id."""
    found = folders.newest_first([root], glob.escape(launch.job) + "-*") if launch.job else []
    # A cluster that is set up anew counts its jobs from 1 again.
    began = found and not launch.requeues and launch.began()
    for folder in found:
        if began and folders.changed(folder) < began - _CLOCK_SKEW:
            (folder / _SUPERSEDED).touch()
    if not launch.requeues:
        return {}, []
    superseded = [folder for folder in found if (folder / _SUPERSEDED).exists()]
    return {folder: _history(folder) for folder in found if folder not in superseded}, superseded


def _others(
    launch: Launch, runs: dict[Path, History], superseded: list[Path], own: str
) -> dict[str, bool]:
    marks = launch.marks
    others = {
        folder.name: all(history.plan.get(key) == marks[key] for key in ("command", "env"))
        for folder, history in runs.items()
        if history.plan.get("shape") == marks["shape"] and folder.name != own
    }
    others.update(dict.fromkeys((folder.name for folder in superseded), True))
    return dict(itertools.islice(others.items(), _MOST_OTHERS))


def _earlier_run(launch: Launch, runs: dict[Path, History]) -> RunRecord | None:
    marks = launch.marks

    def alike(*keys: str) -> list[Path]:
        found = [f for f in runs if all(runs[f].plan.get(k) == marks[k] for k in ("script", *keys))]
        return sorted(found, key=lambda folder: runs[folder].began)

    def is_skipped(folder: Path) -> bool:
        """Whether it has finished, and the batch script has come to a later run since."""
        later = (other for other in runs if runs[other].began > runs[folder].began)
        taken = f"{folders.LAUNCH}{launch.requeues}"
        return runs[folder].finished and any((other / taken).exists() for other in later)

    for keys in _LIKENESS:
        matches = alike(*keys)
        for folder in matches:
            if keys == ("command",) and is_skipped(folder):
                continue
            if not _take(launch, folder):
                continue
            # Another command that only looks like a finished one has its own work to do.
            if runs[folder].finished and "command" not in keys:
                return None
            return RunRecord(folder.name, folder, runs[folder], len(matches) == 1)
    # The job's only run of this script, with other arguments: such as the checkpoint to load.
    only = alike()
    if len(only) == 1 and not runs[only[0]].finished and _take(launch, only[0]):
        return RunRecord(only[0].name, only[0], runs[only[0]], certain=False)
    return None


_STAMP = re.compile(
    r"(?:[A-Z][a-z]{2}[-_]?)?[0-9]{2,}(?:[-_:.T ][0-9]{2,}){2,}"  # 2026-01-31_09-30, Jan31_09-30-00
    r"|[0-9]{4,}[-_T][0-9]{4,}"  # 0131_0930
    r"|20[2-9][0-9](?:0[1-9]|1[0-2])[0-3][0-9]+"  # 20260131093000
    r"|(?:1[7-9]|2[0-9])[0-9]{8,}"  # 1769851800
)


def without_timestamps(text: str) -> str:
    return _STAMP.sub("#", text)


def timestamp_variants(path: str) -> list[str]:
    """List the other paths on this disk that differ from `path` in their time stamps alone."""
    root, *parts = PurePath(path).parts
    found = [root]
    for part in parts:
        found = [os.path.join(parent, name) for parent in found for name in _names(parent, part)]
    return [other for other in found if other != path]


def _names(parent: str, like: str) -> list[str]:
    if without_timestamps(like) == like:
        return [like]
    with contextlib.suppress(OSError):
        return [
            name
            for name in os.listdir(parent)
            if without_timestamps(name) == without_timestamps(like)
        ]
    return []
