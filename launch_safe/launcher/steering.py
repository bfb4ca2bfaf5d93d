"""The lead's side of `launch-safe save`, `launch-safe stop` and a first Ctrl-C.

An order reaches rank 0 through shared memory, and the other ranks through its next decision.
"""

from __future__ import annotations

import contextlib
import itertools
import secrets
import threading
from collections import deque
from collections.abc import Callable, Collection
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path

from launch_safe.launcher import steering_policy, wrapper_link
from launch_safe.launcher.monitor.hangs import HangState
from launch_safe.launcher.steering_policy import TO_END, JobView
from launch_safe.protocol import events
from launch_safe.protocol.attempt import AttemptResult
from launch_safe.protocol.shm import Loop, NodeState, RankState, StopReason
from launch_safe.protocol.steering import BatchJob, Order, Progress, Replies, Reply
from launch_safe.runs import steering_channel
from launch_safe.util.log import debug
from launch_safe.util.messages import say
from launch_safe.util.threads import run_in_thread

_MOST_REPLIES = 32
_PUBLISH_TIMEOUT = 5.0


@dataclass
class Ticket:
    """One order, and how far it has come."""

    order: Order
    reply: Reply
    number: int = 0  # of a save, in `Control.save`

    @property
    def is_pending(self) -> bool:
        return self.reply.progress == Progress.PENDING


class Steering:
    """Any thread may call it. Only `serve` waits for the file system without a limit."""

    def __init__(
        self,
        shared: NodeState,
        guards: Collection[str],
        hang: Callable[[], HangState | None],
        folder: Path | None,
        job: BatchJob | None,
    ) -> None:
        self._shared, self._guards, self._hang = shared, guards, hang
        self._folder, self._job = folder, job
        self._lock, self._publishing = threading.Lock(), threading.Lock()
        self._token, self._count, self._numbers = "", 0, itertools.count(1)
        self._tickets: dict[str, Ticket] = {}
        self._commits: deque[events.Commit] = deque(maxlen=64)  # of this attempt
        self._stop: events.Stop | None = None
        self._commit_before_stop: events.Commit | None = None
        self._published: Replies | None = None
        self.for_good = False  # a stop has been accepted, so nothing may follow this attempt
        if folder:
            with contextlib.suppress(OSError):  # The record's writer warns of such a folder.
                steering_channel.create(folder, self._replies())

    def begin_attempt(self) -> None:
        with self._lock:
            self._token, self._stop = secrets.token_hex(8), None
            self._commits.clear()
        run_in_thread("steering.publish", self._publish)

    def note(self, event: events.Event) -> None:
        with self._lock:
            if isinstance(event, events.Commit):
                self._commits.append(event)
            elif isinstance(event, events.Stop):
                self._stop = event

    def end_attempt(self, result: AttemptResult) -> None:
        """Answer what is pending, and take no more orders: `for_good` is settled from here on."""
        with self._lock:
            self._follow()
            self._token = ""
            for ticket in self._tickets.values():
                if ticket.is_pending:
                    ticket.reply = self._last_reply(ticket, result)
        futures.wait([run_in_thread("steering.publish", self._publish)], _PUBLISH_TIMEOUT)

    def serve(self) -> None:
        """Take a request from the run's folder, and bring the replies there up to date."""
        request = steering_channel.read_request(self._folder) if self._folder else None
        with self._lock:
            is_current = request and self._token and request.token == self._token
            if request and is_current and request.id not in self._tickets:
                ticket = self._take(request.id, request.order)
                if ticket.is_pending:
                    say(f"received `launch-safe {request.order}`: {ticket.reply.text}")
            self._follow()
            self._count += any(ticket.is_pending for ticket in self._tickets.values())
        self._publish()

    def save_for_ctrl_c(self) -> Ticket | None:
        """Order a save, unless there can be none, or the script has its own use for SIGINT."""
        with self._lock:
            is_stopping = self._shared.control.stop or self._first.stop
            if is_stopping or not (self._token and self._first.plain_sigint):
                return None
            self._shared.control.is_unasked = True
            ticket = self._take(secrets.token_hex(8), Order.SAVE)
            self._shared.control.is_unasked = ticket.is_pending
            return ticket if ticket.is_pending else None

    def follow(self) -> None:
        with self._lock:
            self._follow()

    @property
    def _first(self) -> RankState:
        return next(iter(self._shared.ranks.values()))

    def _view(self) -> JobView:
        first, hang = self._first, self._hang() or HangState()
        return JobView(
            self._guards,
            Loop(first.loop),
            first.own_loop,
            first.stops_at_save,
            has_saved=bool(self._commits),
            has_trained=bool(first.call),
            phase=first.phase,
            is_stopping=bool(first.stop),
            is_ending=self._shared.control.ending,
            still_for=hang.idle,
            hangs=bool(hang.reported),
        )

    def _take(self, name: str, order: Order) -> Ticket:
        answered = [key for key, each in self._tickets.items() if not each.is_pending]
        for key in answered[:-_MOST_REPLIES]:
            del self._tickets[key]
        reply = steering_policy.decide(order, self._view())
        debug("asked to %s: %s", order, reply.text)
        self._tickets[name] = ticket = Ticket(order, reply)
        if ticket.is_pending and order == Order.SAVE:
            self._shared.control.save = ticket.number = next(self._numbers)
        elif ticket.is_pending:
            if not self.for_good:
                self.for_good, self._commit_before_stop = True, self._last_commit()
            wrapper_link.update(for_good=True)
            self._shared.ask_to_stop(StopReason.ORDERED)
        return ticket

    def _follow(self) -> None:
        if not (pending := [ticket for ticket in self._tickets.values() if ticket.is_pending]):
            return
        job = self._view()  # Before rank 0's answer is read: it answers, and then ends its loop.
        for ticket in pending:
            is_save = ticket.order == Order.SAVE
            ticket.reply = self._save_reply(ticket, job) if is_save else _stop_reply(job)
        if not any(ticket.is_pending and ticket.number for ticket in pending):
            self._shared.control.save = 0  # No later step obeys an order that has failed.

    def _save_reply(self, ticket: Ticket, job: JobView) -> Reply:
        first = self._first
        if first.save_number >= ticket.number:
            if first.save_step < 0:
                text = "the save was not guarded, so no commit is known. Look in the output folder"
                return Reply(Progress.FAILED, text)
            for commit in reversed(self._commits):
                if (commit.call, commit.step) == (first.save_call, first.save_step):
                    lacks = " without its optimizer" * first.saves_weights_only
                    return _done(f"step {commit.step} is saved{lacks}", commit)
            if not job.hangs:
                return Reply(Progress.PENDING, f"step {first.save_step} is being written")
        if job.is_ending:
            return ticket.reply  # `end_attempt` will know why.
        if job.loop != Loop.TRAINER and not job.is_stopping:
            return Reply(Progress.FAILED, "the training has ended before it could save")
        return steering_policy.decide(Order.SAVE, job)

    def _last_reply(self, ticket: Ticket, result: AttemptResult) -> Reply:
        is_stop = ticket.order == Order.STOP
        ended = "the job has ended for good" if is_stop else "the attempt has ended"
        if isinstance(self._stop, events.Unresumable):
            return Reply(Progress.FAILED, f"{ended}, and cannot be resumed: {self._stop.reason}")
        if result.failed:
            return Reply(Progress.FAILED, f"{ended}, but not with a save: {result.text}")
        if not result.stopped:
            progress = Progress.DONE if is_stop else Progress.FAILED
            return Reply(progress, f"{ended}: the script has finished first")
        commit, stop = self._last_commit(), self._stop
        is_of_stop = commit and stop and (commit.call, commit.step) == (stop.call, stop.step)
        is_scripts = commit and not commit.call and commit is not self._commit_before_stop
        if commit and (is_of_stop or is_scripts):
            return _done(f"{ended}, after a save", commit)
        text = f"{ended}. launch-safe has seen no commit, so check what the script has saved"
        return Reply(Progress.DONE if is_stop else Progress.FAILED, text)

    def _last_commit(self) -> events.Commit | None:
        return self._commits[-1] if self._commits else None

    def _replies(self) -> Replies:
        with self._lock:
            by_id = {name: ticket.reply for name, ticket in self._tickets.items()}
            return Replies(self._token, by_id, self._count, self._job, self.for_good)

    def _publish(self) -> None:
        with self._publishing, contextlib.suppress(OSError):  # The next call tries again.
            if self._folder and (replies := self._replies()) != self._published:
                steering_channel.publish(self._folder, replies)
                self._published = replies


def _done(text: str, commit: events.Commit) -> Reply:
    return Reply(Progress.DONE, text, commit.path, commit.step)


def _stop_reply(job: JobView) -> Reply:
    if job.hangs:
        text = f"the job hangs. It stops if it makes progress again, and is not restarted. {TO_END}"
        return Reply(Progress.FAILED, text)
    return Reply(Progress.PENDING, steering_policy.outlook(Order.STOP, job))
