"""Sums up a run's events by attempt, and divides each attempt's time into parts."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from launch_safe.protocol import events
from launch_safe.protocol.codec import TextEnum
from launch_safe.protocol.steps import bad_nodes
from launch_safe.runs.state_folder import Entry

# These say nothing of what the ranks were doing at their time.
_UNTIMED = (events.Fault, events.Output)


class Part(TextEnum):
    """What a run's time went into. The values are the keys of `time` in `report --json`."""

    USEFUL = "useful"  # training that was kept, with its evaluations
    LOST = "lost"  # training that no checkpoint kept, and a hang that ended it
    SAVING = "saving"
    STARTING = "starting"
    ENDING = "ending"  # from a stop, a failure or the last training to the next start or the exit
    QUEUED = "queued"  # between launches


class Span(NamedTuple):
    part: Part
    start: float
    end: float


class Point(NamedTuple):
    time: float
    step: int
    loss: float | None = None  # NaN where the training has diverged


@dataclass
class Stretch:
    """One training within one attempt. A hand-written loop's has the `call` 0."""

    call: int
    steps: int | None  # the one at which it is to end
    points: list[Point]  # from its start, with steps that never fall
    end: float
    kept: int | None = None  # the last step that was not lost, if any were

    def time_of(self, step: int) -> float:
        """Estimate when it came to a step."""
        for before, after in zip(self.points[:1] + self.points, self.points):
            if after.step >= step:
                share = (after.step - step) / (after.step - before.step or math.inf)
                return after.time - share * (after.time - before.time)
        return self.points[-1].time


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
    queued: float = 0.0  # the wait before it
    lost: float = 0.0  # a part of `training`


@dataclass
class Attempt:
    summary: AttemptSummary
    plan: events.Plan | None  # of its launch
    last: float  # the time of its last event
    spans: list[Span] = field(default_factory=list)  # with no gap, up to the next attempt
    stretches: list[Stretch] = field(default_factory=list)
    commits: list[tuple[float, events.Commit]] = field(default_factory=list)
    failure: tuple[float, events.Failure] | None = None
    is_launch: bool = False  # it is the first of its launch
    has_stopped: bool = False
    unfinished: bool = False  # a training was under way at its last event

    @property
    def parts(self) -> dict[Part, float]:
        found = dict.fromkeys(Part, 0.0)
        for span in self.spans:
            found[span.part] += span.end - span.start
        return found

    @property
    def has_finished(self) -> bool:
        return self.summary.ending == "finished"


def attempts_of(entries: Iterable[Entry]) -> list[Attempt]:
    grouped: dict[int, list[Entry]] = {}
    for entry in entries:
        if not isinstance(entry.event, _UNTIMED):
            grouped.setdefault(entry.attempt, []).append(entry)
    found: list[Attempt] = []
    for own in grouped.values():
        found.append(_read(own, found[-1].plan if found else None))
    _compare_steps(found)
    for attempt, following in itertools.zip_longest(found, found[1:]):
        _divide_time(attempt, following)
    return found


def reasons_of_bad_nodes(entries: Sequence[Entry]) -> dict[str, list[str]]:
    faults = [entry.event for entry in entries if isinstance(entry.event, events.Fault)]
    bad = bad_nodes({fault.node: fault.count for fault in faults})
    return {node: [fault.reason for fault in faults if fault.node == node] for node in bad}


def _read(entries: Sequence[Entry], plan: events.Plan | None) -> Attempt:
    """Read one attempt. Its spans do not yet tell saves and lost steps from the other training."""
    summary = AttemptSummary(entries[0].attempt, entries[0].time)
    attempt = Attempt(summary, plan, summary.began)
    has_own_loop = any(type(each.event) is events.Train and not each.event.call for each in entries)
    for entry in entries:
        event, now = entry.event, max(entry.time, attempt.last)
        # Without a `train` event, a hand-written loop shows only in its saves and its stop.
        if type(event) in (events.Commit, events.Stop) and not (attempt.stretches or has_own_loop):
            attempt.unfinished = True
        attempt.spans.append(Span(_part_before(event, attempt), attempt.last, now))
        attempt.last, summary.ending = now, _ending(event, summary.ending)
        if attempt.stretches and attempt.spans[-1].part == Part.USEFUL:
            attempt.stretches[-1].end = now
        _note(attempt, event, entry.time)
        if attempt.stretches:
            _note_step(attempt.stretches[-1], event, now)
    if attempt.stretches:
        summary.first_step = attempt.stretches[0].points[0].step
        summary.last_step = attempt.stretches[-1].points[-1].step
    return attempt


def _part_before(event: events.Event, attempt: Attempt) -> Part:
    if isinstance(event, events.End) and attempt.summary.ending:
        return Part.ENDING
    if attempt.unfinished:
        return Part.USEFUL
    is_last = isinstance(event, (events.End, events.Result))
    return Part.ENDING if is_last and attempt.stretches else Part.STARTING


def _note(attempt: Attempt, event: events.Event, when: float) -> None:
    summary = attempt.summary
    if isinstance(event, events.Plan):
        attempt.plan, attempt.is_launch = event, not event.new_step
    elif isinstance(event, events.Attempt):
        summary.cause = event.cause or summary.cause
    elif isinstance(event, events.Train):
        steps = int(event.steps) if 0 < event.steps < math.inf else None
        start = Point(attempt.last, event.step)
        attempt.stretches.append(Stretch(event.call, steps, [start], attempt.last))
        attempt.unfinished = True
    elif isinstance(event, events.Trained):
        attempt.unfinished = False
    elif isinstance(event, events.Verified):
        summary.verified, summary.differs = event.same, event.differs
    elif isinstance(event, events.Commit):
        attempt.commits.append((when, event))
        summary.checkpoints += 1
        summary.saving += event.paused
        summary.committing += event.seconds
    elif isinstance(event, events.Stop):
        attempt.has_stopped = True
    elif isinstance(event, events.Failure):
        attempt.failure = attempt.last, event


def _note_step(stretch: Stretch, event: events.Event, now: float) -> None:
    step, last = getattr(event, "step", None), stretch.points[-1]
    is_of_another = getattr(event, "call", stretch.call) != stretch.call
    if step is None or is_of_another or isinstance(event, events.Resume):
        return
    if isinstance(event, (events.Hang, events.Commit)):  # It had come to that step before.
        now = min(max(now - event.seconds, last.time), now)
    loss = math.nan if getattr(event, "diverged", None) else getattr(event, "loss", None)
    if step > last.step or loss is not None:
        stretch.points.append(Point(now, max(step, last.step), loss))


def _compare_steps(attempts: Sequence[Attempt]) -> None:
    """Count the steps that were done again, and mark those that were therefore lost."""
    reached: dict[int, int] = {}  # the furthest step of each call
    for attempt in attempts:
        for stretch in attempt.stretches:
            first, last = stretch.points[0].step, stretch.points[-1].step
            attempt.summary.steps_redone += max(min(last, reached.get(stretch.call, 0)) - first, 0)
            reached[stretch.call] = max(reached.get(stretch.call, 0), last)
    resumed: dict[int, int] = {}  # the lowest step from which a later attempt went on
    for attempt in reversed(attempts):
        for stretch in reversed(attempt.stretches):
            first, last, kept = stretch.points[0].step, stretch.points[-1].step, None
            is_cut = stretch is attempt.stretches[-1] and _was_cut_off(attempt, attempts[-1])
            if stretch.call in resumed:
                kept = resumed[stretch.call]
            elif is_cut:
                saved = (c.step or 0 for _, c in attempt.commits if c.call == stretch.call)
                kept = max(saved, default=first)
            stretch.kept = kept if kept is not None and (kept < last or is_cut) else None
            resumed[stretch.call] = min(resumed.get(stretch.call, first), first)


def _was_cut_off(attempt: Attempt, latest: Attempt) -> bool:
    """Return whether it has failed, or was killed outright, in the middle of a training."""
    is_killed = attempt is not latest and not attempt.summary.ending
    return attempt.unfinished and bool(attempt.failure or is_killed)


def _divide_time(attempt: Attempt, following: Attempt | None) -> None:
    lost = [(s.time_of(s.kept), s.end) for s in attempt.stretches if s.kept is not None]
    if not attempt.stretches and attempt.failure and attempt.commits:
        lost.append((attempt.commits[-1][0], attempt.last))
    saves = [(when - c.seconds, when - c.seconds + c.paused) for when, c in attempt.commits]
    attempt.spans = _overlaid(attempt.spans, saves, lost)
    parts, summary = attempt.parts, attempt.summary
    summary.starting, summary.lost = parts[Part.STARTING], parts[Part.LOST]
    summary.training = parts[Part.USEFUL] + summary.lost
    if following and (began := following.summary.began) > attempt.last:
        part = Part.QUEUED if following.is_launch else Part.ENDING
        attempt.spans.append(Span(part, attempt.last, began))
        following.summary.queued = began - attempt.last if following.is_launch else 0.0


def _overlaid(
    spans: Sequence[Span], saves: list[tuple[float, float]], lost: list[tuple[float, float]]
) -> list[Span]:
    """Cut saves out of the spans, and lost time out of the training. Join neighbours alike."""
    layers = ((Part.SAVING, saves), (Part.LOST, lost))
    edges = sorted(
        (when, change, part)
        for part, times in layers
        for start, end in times
        for when, change in ((start, 1), (end, -1))
        if start < end
    )[::-1]
    found: list[Span] = []
    depth: Counter[Part] = Counter()
    for base, start, end in spans:
        while start < end:
            while edges and edges[-1][0] <= start:
                _, change, layer = edges.pop()
                depth[layer] += change
            part = Part.LOST if depth[Part.LOST] and base == Part.USEFUL else base
            part = Part.SAVING if depth[Part.SAVING] else part
            since = found.pop().start if found and found[-1].part == part else start
            start = min(edges[-1][0], end) if edges else end
            found.append(Span(part, since, start))
    return found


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
