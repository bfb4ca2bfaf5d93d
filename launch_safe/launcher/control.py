"""Coordinates a launcher with the others after the rendezvous: in each attempt, and at the exit.

Requests to the store run on other threads. A store whose host has vanished blocks its callers, and
the launcher must still answer signals and end its ranks.
"""

from __future__ import annotations

import contextlib
import math
import os
import queue
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from launch_safe.distributed.job import attempt_store
from launch_safe.distributed.store import StoreError
from launch_safe.launcher import signals, wrapper_link
from launch_safe.launcher.rendezvous import SHUTDOWN_GRACE, RendezvousResult, index_in
from launch_safe.protocol import attempt, ranks
from launch_safe.protocol.attempt import AttemptResult, NodeReport, RestartDecision
from launch_safe.protocol.codec import Key
from launch_safe.protocol.exit_codes import EXIT_LOST, LaunchError
from launch_safe.protocol.rendezvous import EXIT_PORT
from launch_safe.protocol.shm import StopReason
from launch_safe.protocol.steps import Outcome
from launch_safe.util import network
from launch_safe.util.log import debug
from launch_safe.util.messages import say
from launch_safe.util.polling import pause, poll
from launch_safe.util.threads import run_in_thread, start_thread

T = TypeVar("T")

_TICK = 0.25
_STORE = "the process of the job's store"
# After a signal, the lead gets this long to answer, so that the whole job ends in good order.
_SIGNAL_TIMEOUT = 5.0


def broadcast(rendezvous: RendezvousResult, key: Key[T], make: Callable[[], T]) -> T:
    """Return what `make` returns on the lead. Followers give up on a signal, or if it is lost."""
    if rendezvous.is_lead:
        rendezvous.store.set(key, value := make())
        return value
    debug("wait for the lead's %s", key.name)
    answer = run_in_thread("control.broadcast", lambda: _poll_lead(rendezvous, key))
    signalled_at = None
    while not futures.wait([answer], timeout=0.1).done and not rendezvous.liveness.closed:
        if number := signals.ending():
            signalled_at = signalled_at or time.monotonic()
            if time.monotonic() - signalled_at > _SIGNAL_TIMEOUT:
                text = f"received {signals.name(number)} while the lead launcher does not answer."
                raise LaunchError(text, 128 + number)
    if not answer.done() or (received := answer.result()) is None:
        raise LaunchError("the lead launcher is gone.", EXIT_LOST)
    return received


def _poll_lead(rendezvous: RendezvousResult, key: Key[T]) -> T | None:
    with contextlib.suppress(StoreError):
        return poll(lambda: rendezvous.store.get(key), num_waiters=rendezvous.local.tasks)
    return None


class LocalControl:
    """The state of one attempt, for a launcher that is the whole job."""

    def __init__(self) -> None:
        self.result: AttemptResult | None = None
        self.decision: RestartDecision | None = None
        self.all_exited = False  # no rank of this attempt runs any more, on any node
        self.lost: str | None = None  # the first launcher that is gone
        self._reports: list[NodeReport] = []

    def propose(self, result: AttemptResult) -> None:
        self.result = self.result or result

    def rank_exited(self, rank: int) -> None:
        """Announce that a rank has exited with 0."""

    def rank_died(self) -> None:
        """Announce that a rank has ended in any other way, also of a signal that we sent."""

    def writer_died(self, host: str) -> None:
        """Announce that our writer process is gone, so that no other waits for it."""

    def finished(self, stop: StopReason | None) -> None:
        """Announce that all our ranks have ended well. `stop`: why they did so early."""
        self.propose(AttemptResult.of_stop(stop))

    def send_report(self, report: NodeReport) -> None:
        """Announce that none of our ranks runs any more."""
        self.all_exited, self._reports = True, [report]

    def reports(self) -> list[NodeReport]:
        """Return the reports that have come so far. Called on the lead."""
        return self._reports

    def publish(self, decision: RestartDecision) -> None:
        """Tell the followers what comes next. Called on the lead."""

    def say(self, text: str, topic: str) -> None:
        """Print for the whole job. Several launchers print each topic once between them."""
        say(text)

    def check_liveness(self) -> None:
        """Notice a lost launcher. Called from the supervisor's loop, which nothing blocks."""

    def close(self) -> None:
        """Send what is left to send."""


class ControlClient(LocalControl):
    """The state of one attempt, in the store. `wake` is called when an attribute changes."""

    def __init__(
        self, rendezvous: RendezvousResult, restart: int, wake: Callable[[], None]
    ) -> None:
        super().__init__()
        self._rendezvous, self._tasks, self._wake = rendezvous, rendezvous.local.tasks, wake
        self._store = attempt_store(rendezvous.store, restart)
        self._requests: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._reported_at: float | None = None
        self._thread = start_thread("control.requests", self._run)

    def propose(self, result: AttemptResult) -> None:
        self._requests.put(lambda: self._store.propose(attempt.RESULT, result))

    def rank_exited(self, rank: int) -> None:
        self._requests.put(lambda: self._store.set(ranks.EXITED.of(rank), True))
        self._requests.put(lambda: self._store.set(ranks.ANY_EXITED, rank))

    def rank_died(self) -> None:
        self._requests.put(lambda: self._store.set(ranks.DIED, True))

    def writer_died(self, host: str) -> None:
        self._requests.put(lambda: self._store.set(ranks.WRITER_DIED, host))

    def finished(self, stop: StopReason | None) -> None:
        def count() -> None:
            if stop:
                self._store.set(attempt.STOP_REASON, stop)
            if self._store.add(attempt.FINISHED) == self._tasks:
                reason = self._store.get(attempt.STOP_REASON)
                self._store.propose(attempt.RESULT, AttemptResult.of_stop(reason))

        self._requests.put(count)

    def send_report(self, report: NodeReport) -> None:
        def arrive() -> None:
            if report != NodeReport(report.host):  # The lead need not read empty ones.
                self._store.set(attempt.REPORT.of(self._store.add(attempt.REPORT_COUNT)), report)
            self._store.arrive(attempt.ALL_EXITED, self._tasks)

        self._reported_at = time.monotonic()
        self._requests.put(arrive)

    def reports(self) -> list[NodeReport]:
        with contextlib.suppress(StoreError):
            numbers = range(1, self._store.add(attempt.REPORT_COUNT, 0) + 1)
            return list(filter(None, (self._store.get(attempt.REPORT.of(n)) for n in numbers)))
        return []

    def publish(self, decision: RestartDecision) -> None:
        with contextlib.suppress(StoreError):  # Then the others have noticed that it is gone.
            self._store.set(attempt.DECISION, decision)

    def say(self, text: str, topic: str) -> None:
        def say_once() -> None:
            if not self.lost:  # A scheduler's SIGTERM would then be announced as a stop.
                self._rendezvous.store.say_once(text, topic)

        self._requests.put(say_once)

    def check_liveness(self) -> None:
        if (closed := self._rendezvous.liveness.closed) and not self.lost:
            self._lose(closed[0])

    def close(self) -> None:
        self._requests.put(None)
        self._thread.stop(_TICK if self.lost else SHUTDOWN_GRACE)

    def _lose(self, name: str) -> None:
        """Report a loss at once: a scheduler may be about to kill us for that launcher's death."""
        is_news, self.lost = not self.lost and not self.decision, name
        result = AttemptResult(EXIT_LOST, f"{name} is gone: it was killed, or its node is lost")
        if is_news and self._prints_loss():
            say(f"{result.text}; the {wrapper_link.scope()} has ended")
        if is_news and (plan := self._rendezvous.plan):
            node = plan.node_names[index_in(name)]
            wrapper_link.update(outcome=Outcome.LOST, lost=node)
        if self._rendezvous.is_lead and name != _STORE:
            self.propose(result)
            self.rank_died()
        elif not self.result:
            self.result = result

    def _prints_loss(self) -> bool:
        """Choose without the store: the lead, and for the lead's own loss node 1's first launcher.

        In a job of one node, launcher 1 takes that place.
        """
        local, index = self._rendezvous.local, self._rendezvous.index
        is_next = local.assignment.node == 1 and local.leads_node if local.nodes > 1 else index == 1
        return index == 0 or is_next

    def _run(self) -> None:
        store, is_lead = self._store, self._rendezvous.is_lead
        try:
            while request := self._next_request():
                request()
                if not self.result and (result := store.get(attempt.RESULT)):
                    self.result = self.result or result
                    self._wake()
                if self._reported_at and is_lead and store.has(attempt.ALL_EXITED):
                    self.all_exited = True
                    self._wake()
                if self.result and not is_lead and (decision := store.get(attempt.DECISION)):
                    self.decision = decision
                    self._wake()
        except StoreError as error:
            debug("the store is lost: %s", error)
            if is_lead or not self.lost:
                self._lose(_STORE if is_lead else "the lead launcher")
            self._wake()

    def _next_request(self) -> Callable[[], object] | None:
        """Wait for a request, or until the next poll of the store is due."""
        waited = time.monotonic() - self._reported_at if self._reported_at else math.inf
        num_waiters = 1 if self._rendezvous.is_lead else self._tasks
        timeout = max(min(max(waited / 10, 0.01), _TICK), pause(waited, num_waiters))
        try:
            return self._requests.get(timeout=timeout)
        except queue.Empty:
            return lambda: None


class JointExit:
    """Makes all launchers exit at the same moment. Each makes one before its ranks start.

    With srun's --kill-on-bad-exit, the first task to exit with an error has the step sent SIGTERM.
    A shell that still waits for its launcher dies of that, and srun then reports 143 in place of
    the job's code. So all must be gone within the time of that round trip.

    A process that has imported torch takes too long to exit, so each launcher replaces itself with
    a shell. Those of the followers wait on a connection to the lead, which closes when it exits.
    """

    def __init__(self, rendezvous: RendezvousResult, one_node: bool) -> None:
        self._address = rendezvous.local.address
        # Nothing is accepted: the connections wait in the backlog, and take none of our files.
        self._listener = listener = network.listen([0], one_node) if rendezvous.is_lead else None
        port = listener.getsockname()[1] if listener else 0
        self._port = broadcast(rendezvous, EXIT_PORT, lambda: port)

    def exit(self, code: int) -> None:
        """Exit with `code`, unless the lead is gone or there is no shell. The lead goes last."""
        line = f"exit {code}"
        if not self._listener:
            if not (connection := network.connect(self._address, self._port)):
                return
            connection.setblocking(True)
            limit = struct.pack("ll", int(2 * SHUTDOWN_GRACE), 0)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
            os.dup2(connection.fileno(), 0)
            line = f"read _ 2>/dev/null; {line}"
        for number in (signal.SIGTERM, *signals.PASSED_ON):
            signal.signal(number, signal.SIG_IGN)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, AttributeError):
                stream.flush()
        with contextlib.suppress(OSError):
            os.execve("/bin/sh", ["sh", "-c", line], {})
