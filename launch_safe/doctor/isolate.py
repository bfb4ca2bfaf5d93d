"""Runs what may hang or crash apart from the rank, which must live to report it."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import signal
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn, TypeVar

from launch_safe.doctor.findings import Facts
from launch_safe.protocol import reports
from launch_safe.util.messages import say
from launch_safe.util.threads import start_thread

T = TypeVar("T")
Work = Callable[[], Iterator[Facts]]
_REMINDER = 20.0
_TICK = 0.1
_LONGEST_ERROR = 600


def within(seconds: float, activity: str, action: Callable[[], T]) -> T:
    """Do a disk operation in a thread. Raises an OSError with ETIMEDOUT if it takes too long."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    thread = start_thread("doctor.disk", run)
    thread.join(min(seconds, _REMINDER))
    if thread.is_alive() and seconds > _REMINDER:
        say(f"{socket.gethostname()} is still {activity} after {_REMINDER:.0f} s")
        thread.join(seconds - _REMINDER)
    if not outcome.done():
        raise OSError(errno.ETIMEDOUT, f"no answer within {seconds:g} s")
    return outcome.result()


class Child:
    """A fork that does `work` and then waits to be killed, so that no peer sees it leave.

    The rank itself never opens a GPU. So it can fork, and the device is free for each child.
    """

    def __init__(self, work: Work) -> None:
        self._pipe, theirs = Pipe()
        self._pid = os.fork()
        if not self._pid:
            self._pipe.close()
            _serve(work, theirs)
        theirs.close()

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            with contextlib.suppress(OSError):  # A stuck driver can keep it.
                within(5, "ending a check", self._reap)

    def _reap(self) -> int:
        pid, self._pid = self._pid, 0
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def watch(self, seconds: float, give_up: Callable[[], bool], speaks: bool) -> Facts:
        """All that `work` has yielded, merged, and then `done`, `error`, `late` or none of them."""
        facts: Facts = {"stage": "starting"}
        start, reminder = time.monotonic(), _REMINDER
        while not facts.keys() & {"done", "error", "late"}:
            waited = time.monotonic() - start
            if self._pipe.poll(_TICK):
                facts.update(self._receive())
            elif give_up():
                break
            elif waited > seconds:
                facts["late"] = True
            elif waited > reminder and speaks:
                say(f"still {facts['stage']} after {waited:.0f} s; the limit is {seconds:g} s")
                reminder += _REMINDER
        return facts

    def _receive(self) -> Facts:
        try:
            return json.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            code = self._reap()
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            return {"error": f"the process died: {cause}", "signal": max(-code, 0)}


def _one_line(error: Exception) -> str:
    plain = re.sub(r"\x1b\[[0-9;]*m", "", f"{type(error).__name__}: {error}")
    text = " ".join(plain.split()).rstrip(".")
    return text if len(text) <= _LONGEST_ERROR else f"{text[:_LONGEST_ERROR]} [cut]"


def _serve(work: Work, pipe: Connection) -> NoReturn:
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        last: Facts = {"done": True}
        try:
            for facts in work():
                pipe.send_bytes(json.dumps(facts).encode())
        except Exception as error:
            last = {"error": _one_line(error), "collateral": reports.is_collateral(error)}
        pipe.send_bytes(json.dumps(last).encode())
        pipe.poll(None)
    finally:
        os._exit(0)
