"""A launcher's dealings with the others during one attempt.

They run on a thread of their own: a store whose host has vanished blocks its callers, and the
launcher must still answer signals and end its ranks.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass

from launch_safe.coordination.job import EXITED, VERDICT, attempt_store
from launch_safe.launcher.meeting import FAREWELL, Meeting
from launch_safe.messages import EXIT_LOST, say

_TICK = 0.25


@dataclass(frozen=True)
class Verdict:
    """How an attempt ended. The first one proposed stands for the whole job."""

    code: int
    text: str = ""
    restartable: bool = False
    signal: int = 0  # the signal that a launcher received, if that ended it

    @property
    def failed(self) -> bool:
        return self.code != 0


SUCCESS = Verdict(0)


class Liaison:
    """For a launcher that is the whole job."""

    def __init__(self) -> None:
        self.verdict: Verdict | None = None
        self.all_stopped = False  # no rank of this attempt runs any more, on any node
        self.lost: str | None = None  # the first launcher that is gone
        self.speaks = True  # for the job

    def propose(self, verdict: Verdict) -> None:
        self.verdict = self.verdict or verdict

    def rank_exited(self, rank: int) -> None:
        """With code 0."""

    def finished(self) -> None:
        """All our ranks have exited with 0."""
        self.propose(SUCCESS)

    def stopped(self) -> None:
        self.all_stopped = True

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
        self.speaks = meeting.index == 0
        self._errands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._has_stopped = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def propose(self, verdict: Verdict) -> None:
        self._errands.put(lambda: self._keys.propose(VERDICT, _encode(verdict)))

    def rank_exited(self, rank: int) -> None:
        self._errands.put(lambda: self._keys.set(f"{EXITED}/{rank}"))
        self._errands.put(lambda: self._keys.set(EXITED, rank))

    def finished(self) -> None:
        def count() -> None:
            if self._keys.add("finished") == self._meeting.part.tasks:
                self._keys.propose(VERDICT, _encode(SUCCESS))

        self._errands.put(count)

    def stopped(self) -> None:
        self._has_stopped = True
        self._errands.put(lambda: self._keys.arrive("stopped", self._meeting.part.tasks))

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
        self.lost = name
        verdict = Verdict(EXIT_LOST, f"{name} is gone: it was killed, or its node is lost")
        if self._meeting.index == 0:
            self.propose(verdict)
        elif not self.verdict:
            self.verdict, self.speaks = verdict, True

    def _run(self) -> None:
        try:
            while errand := self._next_errand():
                errand()
                if not self.verdict and (data := self._keys.get(VERDICT)):
                    del data["failed"]
                    self.verdict = self.verdict or Verdict(**data)
                    self._wake()
                if self._has_stopped and self._keys.has("stopped"):
                    self.all_stopped = True
                    self._wake()
        except RuntimeError:
            if not self.lost:
                self._lose("the lead launcher")
            self._wake()

    def _next_errand(self) -> Callable[[], object] | None:
        try:
            return self._errands.get(timeout=0.02 if self._has_stopped else _TICK)
        except queue.Empty:
            return lambda: None


def _encode(verdict: Verdict) -> dict[str, object]:
    return {**asdict(verdict), "failed": verdict.failed}
