"""Puts a time limit on all that may hang or crash, so that the rank lives to report it.

A file operation runs in a thread, work with torch in a child process, and each step of the ranks
has a timeout.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import signal
import socket
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn, TypeVar

from launch_safe.distributed.group import Group
from launch_safe.doctor.findings import hosts_by
from launch_safe.protocol import codec, reports
from launch_safe.protocol.codec import Exchange
from launch_safe.protocol.doctor import CHILD_FAILED, CHILD_REPORTS, ChildReport
from launch_safe.util.log import debug
from launch_safe.util.messages import listed, say
from launch_safe.util.threads import run_in_thread

T = TypeVar("T")

_REMINDER, _POLL_INTERVAL = 20.0, 0.1
# Beyond the time that a step's work may take. Other ranks get twice that, so rank 0 reports first.
_SLACK = 20.0
_LONGEST_ERROR = 600


def within(seconds: float, activity: str, action: Callable[[], T]) -> T:
    """Call `action` in a thread. Raise an OSError with ETIMEDOUT if it takes too long."""
    outcome = run_in_thread("doctor.disk", action)
    if futures.wait([outcome], min(seconds, _REMINDER)).not_done and seconds > _REMINDER:
        say(f"{socket.gethostname()} is still {activity} after {_REMINDER:.0f} s")
        futures.wait([outcome], seconds - _REMINDER)
    if not outcome.done():
        raise OSError(errno.ETIMEDOUT, f"no answer within {seconds:g} s")
    return outcome.result()


def limit_steps(group: Group, seconds: float) -> None:
    """Set the group's timeout for steps whose work may take `seconds`."""
    group.timeout = seconds + (2 * _SLACK if group.rank else _SLACK)


def gather(group: Group, step: Exchange[T, None], value: T | None) -> list[T]:
    """Wait for all ranks. Rank 0 gets the values that are not None in order, the others none."""
    values: dict[int, T] = {}
    group.agree(step, value, values.update)
    return [values[rank] for rank in sorted(values)]


class Child:
    """A fork that runs a generator and then waits to be killed, so that no peer sees it leave.

    The rank itself never opens a GPU. So it can fork, and the device is free for each child.
    """

    def __init__(self, work: Iterator[ChildReport]) -> None:
        self._pipe, theirs = Pipe()
        self._pid = os.fork()
        if not self._pid:
            self._pipe.close()
            _serve(work, theirs)
        theirs.close()

    def close(self) -> None:
        self._pipe.close()
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            with contextlib.suppress(OSError):  # A stuck driver can keep it.
                within(5, "ending a check", self._reap)

    def watch(self, group: Group, task: str, seconds: float) -> ChildReport:
        """Return the last report once the child ends, the time is up, or any rank's has failed."""
        job, failed, report = group.job, CHILD_FAILED.of(task), ChildReport()
        start, reminder = time.monotonic(), _REMINDER
        while not (report.done or report.error):
            waited = time.monotonic() - start
            if self._pipe.poll(_POLL_INTERVAL):
                report = self._receive(report)
                debug("%s: %s", task, report.stage)
            elif waited > seconds or (job and job.rounds.has(failed)):
                break
            elif waited > reminder and group.rank == 0:
                say(f"still {report.stage} after {waited:.0f} s; the limit is {seconds:g} s")
                reminder += _REMINDER
        if job and not report.done:
            job.rounds.set(failed)
        return replace(report, who=group.name)

    def _receive(self, last: ChildReport) -> ChildReport:
        try:
            return codec.loads(ChildReport, self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            code = self._reap()
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            return replace(last, error=f"the process died: {cause}", signal=max(-code, 0))

    def _reap(self) -> int:
        pid, self._pid = self._pid, 0
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve(work: Iterator[ChildReport], pipe: Connection) -> NoReturn:
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        report = ChildReport()
        try:
            for report in work:
                pipe.send_bytes(codec.dumps(report).encode())
            report = replace(report, done=True)
        except Exception as error:
            debug("the check fails", exc_info=True)
            is_collateral = reports.is_collateral(error)
            report = replace(report, error=_one_line(error), collateral=is_collateral)
        pipe.send_bytes(codec.dumps(report).encode())
        pipe.poll(None)
    finally:
        os._exit(0)


def _one_line(error: Exception) -> str:
    plain = re.sub(r"\x1b\[[0-9;]*m", "", f"{type(error).__name__}: {error}")
    text = " ".join(plain.split()).rstrip(".")
    return text if len(text) <= _LONGEST_ERROR else f"{text[:_LONGEST_ERROR]} [cut]"


def run_on_all(
    group: Group, task: str, work: Iterator[ChildReport], seconds: float
) -> list[ChildReport]:
    """Run `work` in a child of every rank. Rank 0 gets the last report of each."""
    with contextlib.closing(Child(work)) as child:
        return gather(group, CHILD_REPORTS.to(f"finish {task}"), child.watch(group, task, seconds))


def failure(results: list[ChildReport], seconds: float) -> str | None:
    """Describe what went wrong in the children: the cause, and not its effect on other ranks."""
    if failed := [result for result in results if result.error]:
        cause = min(failed, key=lambda result: result.collateral)
        return f"{cause.who} failed while {cause.stage}: {cause.error}"
    stages = hosts_by((result.stage, result.who) for result in results if not result.done)
    stuck = [f"{listed(who)} still {stage}" for stage, who in reversed(stages.items())]
    return f"no end after {seconds:g} s, with {'; '.join(stuck)}" if stuck else None
