"""What a run's events say to its next attempt.

A run's events, summed up by attempt.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from launch_safe.protocol import codec
from launch_safe.protocol.config import CallHistory
from launch_safe.runs.event_file import Event

# These bound what goes into rank 0's environment.
_MOST_FOLDERS, _MOST_CALLS = 4, 64


class History:
    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.plan: Event = {}  # the latest
        self.began = 0.0
        self.from_start = False  # whether it begins with the job's first start
        self.attempts = 0
        self.finished = False
        self.resumable = True  # false after a stop whose save no later attempt can resume
        self.calls: dict[str, dict[str, Any]] = {}  # as `Brief` has them
        self.longest_save = 0.0
        self.last_commit: Event | None = None
        self.idle_launches = 0  # how many launches in a row, up to now, have saved nothing new
        # By call: the step at which it last began, and the step that a commit must exceed.
        self._starts: dict[int, int] = {}
        self._reached: dict[int, int] = {}
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        name, step = event["event"], event.get("step")
        self.attempts = max(self.attempts, event["attempt"] + 1)
        self.began = self.began or event["time"]
        if name == "plan":
            self.from_start = self.from_start or event.get("requeues") == 0
            self.plan, self.finished, self.resumable = event, False, True
            self.idle_launches += 1
        elif name == "unresumable":
            self.resumable = False
        elif name == "end":
            self.finished = event.get("code") == 0
        elif name == "train" and "folder" in event:
            call = self._call(event)
            if "ended" in call and not event.get("goes_on", True):  # Its checkpoints are void.
                call.clear()
                call.update(folders=[], since=event["time"])
            call.update(mark=event.get("mark"), training=event.get("training"))
            # The folder that holds the last checkpoint stays, however many attempts save none.
            folders = [event["folder"], *call.get("in", ()), *call["folders"]]
            call["folders"] = list(dict.fromkeys(folders))[:_MOST_FOLDERS]
        elif name == "trained":
            self._call(event)["ended"] = step
        elif name == "commit":
            self.last_commit = event
            self.longest_save = max(self.longest_save, event.get("seconds", 0))
            if event.get("call"):
                call = self._call(event)
                call.update({"saved": step, "in": call["folders"][:1]})
        self._note_progress(name, event.get("call") or 0, step or 0)

    def _note_progress(self, name: str, call: int, step: int) -> None:
        if name == "train":
            if step > self._starts.get(call, step):  # The launch before this one saved a new step.
                self.idle_launches, self._reached[call] = min(self.idle_launches, 1), step
            self._starts[call] = step
            self._reached[call] = max(self._reached.get(call, 0), step)
        # A stop is reported before its save, so it counts only where no commit will be reported.
        commits = call and "checkpoint" in self.plan.get("guards", ["checkpoint"])
        is_save = name == "commit" or (name == "stop" and not commits)
        # A hand-written loop has no call number, and its steps cannot be compared.
        if is_save and (not call or step > self._reached.get(call, 0)):
            self.idle_launches, self._reached[call] = 0, step

    def call_histories(self) -> dict[int, CallHistory]:
        return {
            int(number): codec.decode(
                CallHistory, {**call, "saved_in": next(iter(call.get("in", ())), None)}
            )
            for number, call in self.calls.items()
            if number.isdecimal() and call["folders"]
        }

    def _call(self, event: Event) -> dict[str, Any]:
        call = self.calls.setdefault(str(event.get("call")), {"folders": []})
        if len(self.calls) > _MOST_CALLS:
            del self.calls[min(self.calls, key=lambda number: (len(number), number))]
        return call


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


def summarize(events: Iterable[Event]) -> list[Attempt]:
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
