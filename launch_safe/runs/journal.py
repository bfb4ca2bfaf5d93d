"""Which run a launch belongs to, and that run's record.

A requeued job runs its batch script again from the top. That script may launch several trainings,
skip those that are done, and put the time into their arguments. So each launch looks among the
job's earlier runs for the one that is most like it, and takes it up.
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
from pathlib import Path

from launch_safe.messages import warn
from launch_safe.runs import events, folders, stamps
from launch_safe.runs.history import History

# Variables that differ between the attempts of one command.
_VOLATILE = re.compile(
    r"^_|^(OMPI|PMI|HYDRA|I_MPI|SSH|XDG|SRUN|SBATCH)|SLURM|LAUNCH_SAFE|"
    r"ADDR|PORT|HOST|NODE|DEVICE|TMP|SHLVL|OLDPWD|_IP$"
)
# From the closest likeness to the loosest.
_LIKENESS = (("command", "env"), ("shape", "env"), ("command",), ("shape",))
_SUPERSEDED = "superseded"  # in the folder of an older job that had the same id
_CLOCK_SKEW = 60.0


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
            "shape": _digest(self.place, *map(stamps.masked, (os.getcwd(), *self.script))),
            "env": _digest(*map(stamps.masked, steady)),
        }


class Journal:
    """Without a folder it lasts as long as this launcher does."""

    def __init__(
        self, run: str, folder: Path | None, history: History | None = None, certain: bool = True
    ) -> None:
        self.run, self.folder, self.certain = run, folder, certain
        self.history = history or History()
        self.attempt = self.history.attempts
        self._writer = events.Writer(folder / events.FILE) if folder else None

    def write(self, event: str, **fields: object) -> None:
        record = events.new(event, self.attempt, **fields)
        self.history.add(record)
        if self._writer:
            self._writer.write(record)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()


def open_run(launch: Launch, state_dir: str | None) -> Journal:
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    if launch.job:  # Not random, so that it stays the same where no record can be kept.
        name = f"{launch.job}-{launch.marks['shape'][:8]}"
    roots = folders.roots(state_dir)
    journal = None
    for root in roots:
        try:
            journal = _earlier_run(launch, root) or _new_run(launch, root, name)
            break
        except OSError as error:
            reason = f"{error.filename}: {error.strerror}"
    if not journal:
        warn(f"this run is not recorded ({reason}). Name a writable folder with --state-dir.")
        journal = Journal(name, None)
    journal.attempt = max(journal.attempt, launch.requeues)
    return journal


def _take(launch: Launch, folder: Path) -> bool:
    """False if another launch of the same batch script has the run."""
    try:
        with (folder / f"{folders.LAUNCH}{launch.requeues}").open("x") as file:
            file.write(" ".join(launch.aliases) + "\n")
    except FileExistsError:
        return False
    return True


def _new_run(launch: Launch, root: Path, name: str) -> Journal:
    root.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = root / (name if number == 1 else f"{name}-{number}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            _take(launch, folder)
            break
    return Journal(folder.name, folder)


def _earlier_run(launch: Launch, root: Path) -> Journal | None:
    found = folders.newest_first([root], glob.escape(launch.job) + "-*") if launch.job else []
    if not launch.requeues:
        # A cluster that is set up anew counts its jobs from 1 again.
        began = found and launch.began()
        for folder in found:
            if began and folders.changed(folder) < began - _CLOCK_SKEW:
                (folder / _SUPERSEDED).touch()
        return None
    marks = launch.marks
    runs = {
        folder: History(events.read(folder / events.FILE))
        for folder in found
        if not (folder / _SUPERSEDED).exists()
    }

    def alike(*keys: str) -> list[Path]:
        found = [f for f in runs if all(runs[f].plan.get(k) == marks[k] for k in ("script", *keys))]
        return sorted(found, key=lambda folder: runs[folder].began)

    for keys in _LIKENESS:
        matches = alike(*keys)
        for folder in matches:
            if not _take(launch, folder):
                continue
            # Another command that only looks like a finished one has its own work to do.
            if runs[folder].finished and "command" not in keys:
                return None
            return Journal(folder.name, folder, runs[folder], len(matches) == 1)
    # The job's only run of this script, with other arguments: such as the checkpoint to load.
    only = alike()
    if len(only) == 1 and not runs[only[0]].finished and _take(launch, only[0]):
        return Journal(only[0].name, only[0], runs[only[0]], certain=False)
    return None
