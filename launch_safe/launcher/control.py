"""A launcher's dealings with the others during one attempt.

They run on a thread of their own: a store whose host has vanished blocks its callers, and the
launcher must still answer signals and end its ranks.
"""

from __future__ import annotations

import contextlib
import math
import queue
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import asdict
from typing import Any

from launch_safe.distributed.job import attempt_store
from launch_safe.distributed.store import StoreError
from launch_safe.launcher import signals
from launch_safe.launcher.rendezvous.params import SHUTDOWN_GRACE, RendezvousResult
from launch_safe.protocol.attempt import RESULT, AttemptResult, RestartDecision
from launch_safe.protocol.exit_codes import EXIT_LOST, LaunchError
from launch_safe.protocol.ranks import ANY_EXITED, DIED, EXITED
from launch_safe.util.messages import say
from launch_safe.util.polling import pause, poll
from launch_safe.util.threads import start_thread

_TICK = 0.25
_STORE = "the process of the job's store"


class LocalControl:
    """For a launcher that is the whole job."""

    def __init__(self) -> None:
        self.verdict: AttemptResult | None = None
        self.outcome: RestartDecision | None = None
        self.all_stopped = False  # no rank of this attempt runs any more, on any node
        self.lost: str | None = None  # the first launcher that is gone
        self._accounts: list[dict[str, Any]] = []

    def propose(self, verdict: AttemptResult) -> None:
        self.verdict = self.verdict or verdict

    def rank_exited(self, rank: int) -> None:
        """With code 0."""

    def rank_died(self) -> None:
        """In any other way, also of a signal that we sent."""

    def finished(self, stop: int) -> None:
        """All our ranks have ended well. `stop`: why they did so early, or 0."""
        self.propose(AttemptResult.of_stop(stop))

    def stopped(self, account: dict[str, Any] | None) -> None:
        self.all_stopped, self._accounts = True, [account] if account else []

    def accounts(self) -> list[dict[str, Any]]:
        """On the lead: those that launchers have given so far."""
        return self._accounts

    def conclude(self, outcome: RestartDecision) -> None:
        """On the lead."""

    def say_once(self, text: str, topic: str) -> None:
        say(text)

    def check_lifelines(self) -> None:
        """Called from the launcher's own loop, which nothing blocks."""

    def close(self) -> None:
        """The attempt is over."""


class ControlClient(LocalControl):
    def __init__(self, meeting: RendezvousResult, attempt: int, wake: Callable[[], None]) -> None:
        super().__init__()
        self._meeting, self._wake = meeting, wake
        self._keys = attempt_store(meeting.store, attempt)
        self._errands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._stopped_at: float | None = None
        self._thread = start_thread("control.requests", self._run)

    def propose(self, verdict: AttemptResult) -> None:
        self._errands.put(lambda: self._keys.propose(RESULT, verdict))

    def rank_exited(self, rank: int) -> None:
        self._errands.put(lambda: self._keys.set(EXITED.of(rank), True))
        self._errands.put(lambda: self._keys.set(ANY_EXITED, rank))

    def rank_died(self) -> None:
        self._errands.put(lambda: self._keys.set(DIED))

    def finished(self, stop: int) -> None:
        def count() -> None:
            keys = self._keys
            if stop:
                keys.set("stop", stop)
            if keys.add("finished") == self._meeting.part.tasks:
                keys.propose(RESULT, AttemptResult.of_stop(keys.get("stop")))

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

    def conclude(self, outcome: RestartDecision) -> None:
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
        self._thread.join(_TICK if self.lost else SHUTDOWN_GRACE)

    def _lose(self, name: str) -> None:
        """It is said at once: a scheduler may be about to kill us for that launcher's death."""
        is_news, self.lost = not self.lost and not self.outcome, name
        verdict = AttemptResult(EXIT_LOST, f"{name} is gone: it was killed, or its node is lost")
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
                if not self.verdict and (data := keys.get(RESULT)):
                    self.verdict = self.verdict or data
                    self._wake()
                if self._stopped_at and is_lead and keys.has("stopped"):
                    self.all_stopped = True
                    self._wake()
                if self.verdict and not is_lead and (data := keys.get("outcome")):
                    self.outcome = RestartDecision(**data)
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


# After a signal, the lead gets this long to answer, so that the whole job ends in good order.
_SIGNAL_PATIENCE = 5.0


def from_lead(meeting: RendezvousResult | None, key: str, make: Callable[[], Any]) -> Any:
    """What `make` returns on the lead."""
    if not meeting:
        return make()
    keys = meeting.store
    if meeting.index == 0:
        keys.set(key, make())
    try:
        return poll(lambda: keys.get(key), num_waiters=meeting.part.tasks)
    except RuntimeError as error:
        raise LaunchError("the lead launcher is gone.", EXIT_LOST) from error


def await_lead(meeting: RendezvousResult | None, key: str, make: Callable[[], Any]) -> Any:
    """Like `from_lead`, but give up on a signal or when the lead is lost.

    A thread asks, because a store whose host has vanished blocks its caller.
    """
    if not meeting or meeting.index == 0:
        return from_lead(meeting, key, make)
    answer = futures.Future[Any]()

    def ask() -> None:
        try:
            answer.set_result(from_lead(meeting, key, make))
        except Exception as error:
            answer.set_exception(error)

    start_thread("control.await-lead", ask)
    signalled_at = None
    while not futures.wait([answer], timeout=0.1).done:
        if meeting.lifelines.closed:
            raise LaunchError("the lead launcher is gone.", EXIT_LOST)
        if number := signals.ending():
            signalled_at = signalled_at or time.monotonic()
            if time.monotonic() - signalled_at > _SIGNAL_PATIENCE:
                text = f"received {signals.name(number)} while the lead launcher does not answer."
                raise LaunchError(text, 128 + number)
    return answer.result()
