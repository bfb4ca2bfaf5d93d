"""A run's events, summed up by attempt."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from launch_safe.runs.events import Event


@dataclass
class Attempt:
    number: int
    began: float
    cause: str = "start"
    starting: float = 0.0  # seconds outside `train()`: imports, data, loading a checkpoint
    training: float = 0.0
    saving: float = 0.0
    first_step: int | None = None
    last_step: int | None = None
    steps_redone: int = 0
    checkpoints: int = 0
    ending: str | None = None  # None while it runs, and if it was killed outright


def _ending(event: Event) -> str | None:
    if event["event"] == "stop":
        return f"stopped by {event.get('reason')}"
    if event["event"] == "failure":
        return str(event.get("reason"))
    if event["event"] == "end":
        return "finished" if event.get("code") == 0 else f"exit code {event.get('code')}"
    return None


def attempts(events: Iterable[Event]) -> list[Attempt]:
    found: dict[int, Attempt] = {}
    reached: dict[object, int] = {}  # the furthest step of each `train()` call
    call, step, last, is_training = None, 0, 0.0, False
    for event in events:
        name, number = event["event"], event["attempt"]
        if number not in found:
            found[number] = Attempt(number, event["time"])
            last, is_training, call = event["time"], False, None
        attempt, passed = found[number], max(event["time"] - last, 0)
        last += passed
        saving = event.get("seconds", 0) if name == "commit" else 0
        attempt.saving += saving
        # A hand-written loop tells of its saves and its stop, and not of its start.
        is_training = is_training or (name in ("commit", "stop") and not call)
        if name == "end" and attempt.ending:
            pass  # It has stopped or failed, and is winding down.
        elif is_training:
            attempt.training += max(passed - saving, 0)
        elif name != "end" or attempt.first_step is None:
            attempt.starting += passed
        if name == "attempt":
            attempt.cause = event.get("cause", attempt.cause)
        elif name == "train":
            is_training, call, step = True, event.get("call"), event.get("step") or 0
            attempt.first_step = step if attempt.first_step is None else attempt.first_step
        elif name == "trained":
            is_training = False
        attempt.checkpoints += name == "commit"
        if call and (now := event.get("step")) is not None and name != "resume":
            attempt.steps_redone += max(min(now, reached.get(call, 0)) - step, 0)
            attempt.last_step = step = max(step, now)
            reached[call] = max(reached.get(call, 0), step)
        ending = _ending(event)
        attempt.ending = (attempt.ending or ending) if name == "end" else (ending or attempt.ending)
    return list(found.values())
