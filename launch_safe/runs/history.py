"""What a run's events say to its next attempt."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from launch_safe.runs.events import Event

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

    def _call(self, event: Event) -> dict[str, Any]:
        call = self.calls.setdefault(str(event.get("call")), {"folders": []})
        if len(self.calls) > _MOST_CALLS:
            del self.calls[min(self.calls, key=lambda number: (len(number), number))]
        return call
