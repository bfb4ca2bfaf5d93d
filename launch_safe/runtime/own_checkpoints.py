"""Finds the checkpoints that a `train()` call wrote in earlier attempts. Runs on rank 0.

Each training gets a random id. Its manifests carry that id, and an attempt that resumes it keeps
the id. The run's record names the id for each call. Where the record does not, the digests in the
manifests decide: those of the job, the command, the environment, the settings and the data.

`LaterCall` has those rules, as pure functions. `Search` reads the manifests, and warns.
"""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from launch_safe.checkpoint import layouts, manifest, validate
from launch_safe.protocol import config
from launch_safe.protocol.checkpoint import CallIdentity, Origin, Training
from launch_safe.runs import identity
from launch_safe.runtime import context
from launch_safe.util.messages import warn
from launch_safe.util.paths import absolute

# What a manifest says of its training. At `UNFINISHED` another save was due, so a training whose
# latest checkpoint says so has not completed. `UNKNOWN` covers a training that needs no other save.
ENDED, UNFINISHED, UNKNOWN = "ended", "unfinished", "unknown"

_earlier: list[tuple[str, Training]] = []  # this process's calls, each with its masked folder


@dataclass(frozen=True)
class RecordedCall:
    """What the run's record says of a call."""

    number: int
    training: str | None = None  # its id; older records have none
    anew: bool = False  # the recorded call of that number has ended, and was another training
    since: float = 0.0  # its earlier checkpoints are void
    saved: int | None = None  # the step of its last commit
    ended: int | None = None  # the step at which it returned
    folder: str | None = None  # where it last saved
    elsewhere: list[str] = field(default_factory=list)  # the folders to try after `output_dir`
    warning: str | None = None


def _has_ended(saved: Origin) -> bool:
    return bool(saved.training and saved.training.progress == ENDED)


def latest_of_each(checkpoints: Iterable[Origin]) -> list[Origin]:
    """Return the last commit of each training."""
    by_age = sorted(checkpoints, key=lambda saved: saved.time)
    return list({saved.training_id: saved for saved in by_age}.values())


def may_be_of(launch: config.Launch, saved: Origin) -> bool:
    """Return whether an earlier attempt of this launch may have written it, in any call."""
    theirs = saved.training
    if not theirs or not launch.job or (theirs.job, theirs.shape) != (launch.job, launch.shape):
        return False
    if _is_from_this_start(launch, theirs) or saved.time < launch.since:
        return False
    if (theirs.command, theirs.env) == (launch.command, launch.env):
        return not launch.others.get(saved.run)
    is_free = saved.run not in launch.others and not theirs.after_launch
    return is_free and theirs.progress == UNFINISHED


def _is_from_this_start(launch: config.Launch, theirs: Training) -> bool:
    """Return whether another command wrote it since the batch script last began."""
    return theirs.launch != launch.id and theirs.requeues >= launch.requeues


@dataclass(frozen=True)
class LaterCall:
    """A `train()` call in a later attempt, which looks for its checkpoints."""

    launch: config.Launch
    run: str
    counted: int  # its number in this attempt; lower than before if the script skips calls
    own: Training
    recorded: RecordedCall

    def find(self, checkpoints: Iterable[Origin]) -> Origin | None:
        """Return the last commit of its training, among those of its output folder."""
        latest = latest_of_each(checkpoints)
        found = [saved for saved in latest if self.is_recorded(saved) or self._matches(saved)]
        return max(found, key=self._preference, default=None)

    def find_elsewhere(self, checkpoints: Iterable[Origin]) -> Origin | None:
        """Do the same for other folders, where a similar training is more likely another's."""
        latest = latest_of_each(checkpoints)
        if named := [saved for saved in latest if self.is_recorded(saved)]:
            return max(named, key=self._preference)
        found = self.find(latest)
        if not found or not found.training or found.training.progress != UNFINISHED:
            return None
        alike = [
            saved
            for saved in latest
            if saved.training and saved.call == found.call and self._is_alike(saved.training)
            if (saved.training.job, saved.training.shape) == (self.own.job, self.own.shape)
        ]
        return found if alike == [found] else None

    def doubtful(self, checkpoints: Iterable[Origin]) -> list[Origin]:
        """Return the last commits of this job's earlier trainings that have not ended."""

        def is_of_job(saved: Origin) -> bool:
            if theirs := saved.training:
                is_earlier = theirs.launch != self.launch.id
                is_earlier = is_earlier and theirs.requeues < self.launch.requeues
                return theirs.job == self.own.job and is_earlier
            job = self.run.partition("-")[0]  # Under a scheduler, a run's id starts with the job's.
            return bool(self.launch.job) and saved.run.startswith(f"{job}-")

        return [
            saved
            for saved in latest_of_each(checkpoints)
            if is_of_job(saved) and saved.time >= self.launch.since and not _has_ended(saved)
        ]

    def is_recorded(self, saved: Origin) -> bool:
        """Return whether the record gives this training to this call."""
        known, theirs = self.recorded, saved.training
        if known.anew:
            return False
        if not theirs:  # Written by 0.1.0, whose manifests name only the run and the call.
            is_named = known.training in (None, saved.training_id) and saved.time >= known.since
            return is_named and (saved.run, saved.call) == (self.run, known.number)
        if theirs.id != known.training or _is_from_this_start(self.launch, theirs):
            return False
        # If the record lost its last lines, it does not know that this training has ended, and
        # would give it to the script's next one. So the digests must agree as well.
        is_cut = _has_ended(saved) and known.ended is None
        return not is_cut or (self._is_alike(theirs) and theirs.shape == self.own.shape)

    def is_exact(self, saved: Origin) -> bool:
        theirs, own = saved.training, self.own
        same_launch = theirs and (theirs.command, theirs.env) == (own.command, own.env)
        return bool(theirs and same_launch and self._is_alike(theirs))

    def _matches(self, saved: Origin) -> bool:
        """Return whether the manifest alone shows that this call wrote it."""
        theirs, own = saved.training, self.own
        if not theirs or (theirs.job, theirs.settings) != (own.job, own.settings):
            return False
        if theirs.launch != self.launch.id and not may_be_of(self.launch, saved):
            return False
        same_mark = theirs.mark == own.mark
        # A higher number means that the script skips finished calls, or that it is a later call's:
        # as when fold 2 followed fold 1 in one folder (`after_call`), and nothing tells them apart.
        may_be_later = theirs.after_call and (theirs.after_twin or not same_mark)
        if saved.call < self.counted or (saved.call > self.counted and may_be_later):
            return False
        return same_mark or (theirs.progress == UNFINISHED and theirs.env == own.env)

    def _is_alike(self, theirs: Training) -> bool:
        return (theirs.mark, theirs.settings) == (self.own.mark, self.own.settings)

    def _preference(self, saved: Origin) -> tuple[bool, bool, bool, int, float]:
        is_alike = bool(saved.training and self._is_alike(saved.training))
        return is_alike, self.is_recorded(saved), self.is_exact(saved), -saved.call, saved.time


def saved_in(folder: str) -> Iterator[Origin]:
    """Read the manifests on this node's file system, the highest step first."""
    with contextlib.suppress(OSError):
        for name in validate.candidates(Path(folder), layouts.TRAINER):
            if saved := manifest.origin(Path(folder, name)):
                yield saved


class Search:
    def __init__(self, folder: str, counted: int, mark: str, settings: str) -> None:
        """`counted`: the call's number in this attempt. The digests are `Training`'s."""
        self._folder, given = absolute(folder), config.current().launch
        own = Training(
            id=secrets.token_hex(8),
            job=given.job or context.run_id(),
            launch=given.id,
            requeues=given.requeues,
            command=given.command,
            shape=given.shape,
            env=given.env,
            mark=mark,
            settings=settings,
            after_launch=False,
            after_call=False,
            after_twin=False,
            progress=UNKNOWN,
        )
        is_later = config.is_later_attempt()
        known = recall(counted, self._folder, mark) if is_later else RecordedCall(counted)
        self._call = LaterCall(given, context.run_id(), counted, own, known)
        self._found: Origin | None = None
        self._doubtful: list[str] = []  # paths

    def choose_here(self, origins: dict[str, Origin | None]) -> list[str]:
        """Pick the call's checkpoints among those that any node has in the output folder."""
        saved = list(filter(None, origins.values()))
        self._found = self._call.find(saved)
        self._doubt(self._folder, saved)
        return self._resumable(origins)

    def other_folders(self) -> list[str]:
        """List the earlier names of the output folder, the one with the latest commit first."""
        call = self._call
        if not config.current().certain:
            return []
        saved: list[Origin] = []
        for folder in identity.timestamp_variants(self._folder):
            # Other jobs' folders cost one manifest each.
            highest = next(saved_in(folder), None)
            if highest and highest.training and highest.training.job == call.own.job:
                saved += [replace(each, place=folder) for each in saved_in(folder)]
        found = call.find_elsewhere(saved)
        if not found:
            for folder in dict.fromkeys(each.place for each in call.doubtful(saved)):
                self._doubt(folder, list(saved_in(folder)))
        self._found = found
        ours = [each for each in saved if found and each.training_id == found.training_id]
        ours.sort(key=lambda each: -each.time)
        return list(dict.fromkeys([*(each.place for each in ours), *call.recorded.elsewhere]))

    def choose_there(self, origins: dict[str, Origin | None]) -> list[str]:
        """Pick the call's checkpoints in one of `other_folders`."""
        if not self._found:
            latest = latest_of_each(filter(None, origins.values()))
            self._found = next(filter(self._call.is_recorded, latest), None)
        return self._resumable(origins)

    def conclude(self, path: Path | None) -> CallIdentity:
        """Return what all ranks must know. `path` is the call's own checkpoint, if it has one."""
        call, found = self._call, self._found if path else None
        known, own = call.recorded, call.own
        is_recorded = found and call.is_recorded(found)
        if known.warning and (is_recorded or not found):
            warn(known.warning)
        if found and path:
            theirs = found.training or own
            flags = {key: value for key, value in vars(theirs).items() if key.startswith("after_")}
            own = replace(own, id=found.training_id, **flags)
            step = layouts.TRAINER.step_of(path.name)
            is_last = _has_ended(found) and found.place == path.name
            is_over = step == known.ended if is_recorded and known.ended is not None else is_last
            if not is_recorded and not call.is_exact(found):
                warn(
                    f"the run's record does not name {path}. It is resumed because this job saved "
                    "it with the same settings, though its command, environment or data differed."
                )
            elif is_over and theirs.env != own.env:
                warn(
                    f"this train() is taken for the one that ended at {path}, though the "
                    "environment differs. If it is another training, give it a folder of its own."
                )
        else:
            own, is_over = self._new_training(), False
            if known.saved is not None:
                warn(
                    f"an earlier attempt saved step {known.saved} in {known.folder}, but this one "
                    "finds no such checkpoint with an optimizer's state: it was deleted, replaced "
                    "by another training's, or is on another node's disk. This one starts again."
                )
        _earlier.append((identity.without_timestamps(self._folder), own))
        if found:
            return CallIdentity(found.call, own, is_over, [])
        return CallIdentity(known.number, own, is_over, self._doubtful)

    def _new_training(self) -> Training:
        own, masked = self._call.own, identity.without_timestamps(self._folder)
        here = [other for folder, other in _earlier if folder == masked]
        ours = {other.id for _, other in _earlier}
        in_folder = saved_in(self._folder) if self._call.launch.job else ()
        return replace(
            own,
            after_launch=any(
                saved.training and saved.training.job == own.job and saved.training_id not in ours
                for saved in in_folder
            ),
            after_call=bool(here),
            after_twin=any((t.mark, t.settings) == (own.mark, own.settings) for t in here),
        )

    def _resumable(self, origins: dict[str, Origin | None]) -> list[str]:
        wanted, since = self._found and self._found.training_id, self._call.recorded.since
        return [
            name
            for name, saved in origins.items()
            if saved and saved.has_optimizer and saved.training_id == wanted
            if saved.training or saved.time >= since
        ]

    def _doubt(self, folder: str, saved: list[Origin]) -> None:
        ours = {other.id for _, other in _earlier} | {self._found and self._found.training_id}
        self._doubtful += [
            os.path.join(folder, each.place)
            for each in self._call.doubtful(saved)
            if each.training_id not in ours and each.call >= self._call.counted
        ]


def recall(number: int, output_dir: str, own_mark: str) -> RecordedCall:
    """Find the recorded call that is most like this one."""
    told, here = config.current(), absolute(output_dir)
    calls = told.calls

    def similarity(n: int) -> tuple[bool, bool, bool]:
        folders = calls[n].folders
        alike = identity.without_timestamps(here) in map(identity.without_timestamps, folders)
        return here in folders, alike, calls[n].mark == own_mark

    if number not in calls:
        return RecordedCall(number)
    later = sorted(n for n in calls if n >= number)
    number = max(later, key=similarity)
    known, (same_folder, alike, same_mark) = calls[number], similarity(number)
    is_new = not any(here in call.folders for call in calls.values())
    ended, warning = known.ended, None
    # To take an ended call for this one would be to skip a training.
    ours = same_mark and alike if ended is not None else same_folder or is_new
    if ended is not None and same_folder and not ours:
        warning = (
            f"an earlier attempt trained in {here} with other data or settings. This starts again."
        )
    elif ended is not None and ours and sum(similarity(n) == similarity(number) for n in later) > 1:
        warning = (
            f"this train() is taken for call {number}, which has ended. If the script skips what "
            "it has finished, that is wrong: give each training a folder of its own."
        )
    return RecordedCall(
        number,
        training=known.training,
        anew=ended is not None and not ours,
        since=known.since,
        saved=known.saved if ours else None,
        ended=ended if ours else None,
        folder=known.saved_in or known.folders[0],
        elsewhere=list(known.folders) if ours and is_new and told.certain else [],
        warning=warning,
    )
