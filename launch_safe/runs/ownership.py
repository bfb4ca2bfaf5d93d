"""Decide which checkpoints a `train()` call wrote in earlier attempts. Pure functions.

Each training gets a random id. Its manifests carry that id, and an attempt that resumes it keeps
the id. The run's record names the id for each call. Where the record does not, the digests in the
manifests decide: those of the job, the command, the environment, the settings and the data.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from launch_safe.protocol.checkpoint import Training
from launch_safe.protocol.config import Launch

# What a manifest says of its training. At `UNFINISHED` another save was due, so a training whose
# latest checkpoint says so has not completed. `UNKNOWN` covers a training that needs no other save.
ENDED, UNFINISHED, UNKNOWN = "ended", "unfinished", "unknown"


@dataclass(frozen=True)
class Saved:
    """One checkpoint, as its manifest describes it."""

    place: str  # its name, or its folder in a search over several folders
    run: str
    call: int
    time: float
    training: Training | None

    @property
    def id(self) -> str:
        return self.training.id if self.training else f"{self.run}:{self.call}"

    @property
    def has_ended(self) -> bool:
        return bool(self.training and self.training.progress == ENDED)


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


def latest_of_each(checkpoints: Iterable[Saved]) -> list[Saved]:
    """Return the last commit of each training."""
    return list({saved.id: saved for saved in sorted(checkpoints, key=lambda s: s.time)}.values())


def may_be_of(launch: Launch, saved: Saved) -> bool:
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


def _is_from_this_start(launch: Launch, theirs: Training) -> bool:
    """Return whether another command wrote it since the batch script last began."""
    return theirs.launch != launch.id and theirs.requeues >= launch.requeues


@dataclass(frozen=True)
class LaterCall:
    """A `train()` call in a later attempt, which looks for its checkpoints."""

    launch: Launch
    run: str
    counted: int  # its number in this attempt; lower than before if the script skips calls
    own: Training
    recorded: RecordedCall

    def find(self, checkpoints: Iterable[Saved]) -> Saved | None:
        """Return the last commit of its training, among those of its output folder."""
        latest = latest_of_each(checkpoints)
        found = [saved for saved in latest if self.is_recorded(saved) or self._matches(saved)]
        return max(found, key=self._preference, default=None)

    def find_elsewhere(self, checkpoints: Iterable[Saved]) -> Saved | None:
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

    def doubtful(self, checkpoints: Iterable[Saved]) -> list[Saved]:
        """Return the last commits of this job's earlier trainings that have not ended."""

        def is_of_job(saved: Saved) -> bool:
            if theirs := saved.training:
                is_earlier = theirs.launch != self.launch.id
                is_earlier = is_earlier and theirs.requeues < self.launch.requeues
                return theirs.job == self.own.job and is_earlier
            job = self.run.partition("-")[0]  # Under a scheduler, a run's id starts with the job's.
            return bool(self.launch.job) and saved.run.startswith(f"{job}-")

        return [
            saved
            for saved in latest_of_each(checkpoints)
            if is_of_job(saved) and saved.time >= self.launch.since and not saved.has_ended
        ]

    def is_recorded(self, saved: Saved) -> bool:
        """Return whether the record gives this training to this call."""
        known, theirs = self.recorded, saved.training
        if known.anew:
            return False
        if not theirs:  # Written by 0.1.0, whose manifests name only the run and the call.
            is_named = known.training in (None, saved.id) and saved.time >= known.since
            return is_named and (saved.run, saved.call) == (self.run, known.number)
        if theirs.id != known.training or _is_from_this_start(self.launch, theirs):
            return False
        # A record that was cut short takes whatever follows an ended training for that training.
        is_cut = saved.has_ended and known.ended is None
        return not is_cut or (self._is_alike(theirs) and theirs.shape == self.own.shape)

    def is_exact(self, saved: Saved) -> bool:
        theirs, own = saved.training, self.own
        same_launch = theirs and (theirs.command, theirs.env) == (own.command, own.env)
        return bool(theirs and same_launch and self._is_alike(theirs))

    def _matches(self, saved: Saved) -> bool:
        """Return whether the manifest alone shows that this call wrote it."""
        theirs, own = saved.training, self.own
        if not theirs or (theirs.job, theirs.settings) != (own.job, own.settings):
            return False
        if theirs.launch != self.launch.id and not may_be_of(self.launch, saved):
            return False
        same_mark = theirs.mark == own.mark
        # A higher number means that the script skips calls, or that it is a later call's.
        may_be_later = theirs.after_call and (theirs.after_twin or not same_mark)
        if saved.call < self.counted or (saved.call > self.counted and may_be_later):
            return False
        return same_mark or (theirs.progress == UNFINISHED and theirs.env == own.env)

    def _is_alike(self, theirs: Training) -> bool:
        return (theirs.mark, theirs.settings) == (self.own.mark, self.own.settings)

    def _preference(self, saved: Saved) -> tuple[bool, bool, bool, int, float]:
        is_alike = bool(saved.training and self._is_alike(saved.training))
        return is_alike, self.is_recorded(saved), self.is_exact(saved), -saved.call, saved.time
