"""A launcher's dealings with the others during one attempt.

They run on a thread of their own: a store whose host has vanished blocks its callers, and the
launcher must still answer signals and end its ranks.
"""

from __future__ import annotations

import contextlib
import math
import queue
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from launch_safe.coordination import board
from launch_safe.coordination.job import DIED, EXITED, VERDICT, attempt_store
from launch_safe.coordination.store import StoreError
from launch_safe.coordination.waiting import pause
from launch_safe.launcher.rendezvous.meeting import FAREWELL, Meeting
from launch_safe.launcher.watch.failures import Failure
from launch_safe.messages import EXIT_LOST, EXIT_STOPPED, say

_TICK = 0.25
_STORE = "the process of the job's store"


@dataclass(frozen=True)
class Verdict:
    """How an attempt ended. The first one proposed stands for the whole job.

    So failures are ordered by the store, which hears of a cause before its effects, and not by
    the hosts' clocks.
    """

    code: int
    text: str = ""
    restartable: bool = False
    signal: int = 0  # the signal that a launcher received, if that ended it
    stopped: bool = False  # the ranks saved and stopped, as they were asked to
    failure: dict[str, Any] | None = None
    point: list[Any] | None = None  # where in the training, and of what

    @property
    def failed(self) -> bool:
        return self.code != 0 and not self.stopped

    @classmethod
    def of(cls, failure: Failure) -> Verdict:
        point = [failure.call, failure.step, failure.type or failure.how] if failure.step else None
        text = f"{failure.name} {failure.how}"
        return cls(failure.code, text, True, failure=asdict(failure), point=point)

    @classmethod
    def of_stop(cls, reason: int) -> Verdict:
        """For ranks that have all ended well. `reason` is 0 if they finished."""
        if not reason:
            return cls(0)
        number = signal.SIGTERM if reason == board.TERMINATED else 0
        code = 128 + number if number else EXIT_STOPPED
        return cls(code, f"stopped by {board.REASONS[reason]}", signal=number, stopped=True)


@dataclass(frozen=True)
class Outcome:
    """What the lead makes of a verdict."""

    code: int
    again: bool = False


class Liaison:
    """For a launcher that is the whole job."""

    def __init__(self) -> None:
        self.verdict: Verdict | None = None
        self.outcome: Outcome | None = None
        self.all_stopped = False  # no rank of this attempt runs any more, on any node
        self.lost: str | None = None  # the first launcher that is gone
        self._accounts: list[dict[str, Any]] = []

    def propose(self, verdict: Verdict) -> None:
        self.verdict = self.verdict or verdict

    def rank_exited(self, rank: int) -> None:
        """With code 0."""

    def rank_died(self) -> None:
        """In any other way, also of a signal that we sent."""

    def finished(self, stop: int) -> None:
        """All our ranks have ended well. `stop`: why they did so early, or 0."""
        self.propose(Verdict.of_stop(stop))

    def stopped(self, account: dict[str, Any] | None) -> None:
        self.all_stopped, self._accounts = True, [account] if account else []

    def accounts(self) -> list[dict[str, Any]]:
        """On the lead: those that launchers have given so far."""
        return self._accounts

    def conclude(self, outcome: Outcome) -> None:
        """On the lead."""

    def say_once(self, text: str, topic: str) -> None:
        say(text)

    def check_lifelines(self) -> None:
        """Called from the launcher's own loop, which nothing blocks."""

    def close(self) -> None:
        """The attempt is over."""


class StoreLiaison(Liaison):
    def __init__(self, meeting: Meeting, attempt: int, wake: Callable[[], None]) -> None:
        super().__init__()
        self._meeting, self._wake = meeting, wake
        self._keys = attempt_store(meeting.store, attempt)
        self._errands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._stopped_at: float | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def propose(self, verdict: Verdict) -> None:
        self._errands.put(lambda: self._keys.propose(VERDICT, _encode(verdict)))

    def rank_exited(self, rank: int) -> None:
        self._errands.put(lambda: self._keys.set(f"{EXITED}/{rank}"))
        self._errands.put(lambda: self._keys.set(EXITED, rank))

    def rank_died(self) -> None:
        self._errands.put(lambda: self._keys.set(DIED))

    def finished(self, stop: int) -> None:
        def count() -> None:
            keys = self._keys
            if stop:
                keys.set("stop", stop)
            if keys.add("finished") == self._meeting.part.tasks:
                keys.propose(VERDICT, _encode(Verdict.of_stop(keys.get("stop"))))

        self._errands.put(count)

    def stopped(self, account: dict[str, Any] | None) -> None:
        def arrive() -> None:
            if account:
                self._keys.set(f"account/{self._keys.add('accounts')}", account)
            self._keys.arrive("stopped", self._meeting.part.tasks)

        self._stopped_at = time.monotonic()
        self._errands.put(arrive)

    def accounts(self) -> list[dict[str, Any]]:
        keys = self._keys
        try:
            numbers = range(1, keys.add("accounts", 0) + 1)
            return list(filter(None, (keys.get(f"account/{number}") for number in numbers)))
        except StoreError:
            return []

    def conclude(self, outcome: Outcome) -> None:
        with contextlib.suppress(StoreError):  # Then the others have noticed that it is gone.
            self._keys.set("outcome", asdict(outcome))

    def say_once(self, text: str, topic: str) -> None:
        def attempt() -> None:
            if self._meeting.store.first_to(f"say {topic}"):
                say(text)

        self._errands.put(attempt)

    def check_lifelines(self) -> None:
        closed = self._meeting.lifelines.closed
        if closed and not self.lost:
            self._lose(closed[0])

    def close(self) -> None:
        self._errands.put(None)
        self._thread.join(_TICK if self.lost else FAREWELL)

    def _lose(self, name: str) -> None:
        """It is said at once: a scheduler may be about to kill us for that launcher's death."""
        is_news, self.lost = not self.lost and not self.outcome, name
        verdict = Verdict(EXIT_LOST, f"{name} is gone: it was killed, or its node is lost")
        if is_news and self._is_witness():
            say(f"{verdict.text}; the job has ended")
        if self._meeting.index == 0 and name != _STORE:
            self.propose(verdict)
            self.rank_died()
        elif not self.verdict:
            self.verdict = verdict

    def _is_witness(self) -> bool:
        """Without the lead nobody can agree on a speaker, so it is the next node's first rank's."""
        share = self._meeting.part.share
        first_there = share.node == 1 and share.first_rank == share.leader
        return self._meeting.index == 0 or (
            first_there if self._meeting.part.nodes > 1 else self._meeting.index == 1
        )

    def _run(self) -> None:
        keys, is_lead = self._keys, self._meeting.index == 0
        try:
            while errand := self._next_errand():
                errand()
                if not self.verdict and (data := keys.get(VERDICT)):
                    del data["failed"]
                    self.verdict = self.verdict or Verdict(**data)
                    self._wake()
                if self._stopped_at and is_lead and keys.has("stopped"):
                    self.all_stopped = True
                    self._wake()
                if self.verdict and not is_lead and (data := keys.get("outcome")):
                    self.outcome = Outcome(**data)
                    self._wake()
        except RuntimeError:
            if is_lead:
                self._lose(_STORE)
            elif not self.lost:
                self._lose("the lead launcher")
            self._wake()

    def _next_errand(self) -> Callable[[], object] | None:
        waited = time.monotonic() - self._stopped_at if self._stopped_at else math.inf
        crowd = self._meeting.part.tasks if self._meeting.index else 1
        timeout = max(min(max(waited / 10, 0.01), _TICK), pause(waited, crowd))
        try:
            return self._errands.get(timeout=timeout)
        except queue.Empty:
            return lambda: None


def _encode(verdict: Verdict) -> dict[str, object]:
    return {**asdict(verdict), "failed": verdict.failed}
