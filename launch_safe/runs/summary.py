"""Sums up a run's events by attempt, for `launch-safe report`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from launch_safe.protocol import events
from launch_safe.protocol.steps import bad_nodes
from launch_safe.runs.state_folder import Entry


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
