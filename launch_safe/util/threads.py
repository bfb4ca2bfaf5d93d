"""Starts every thread of launch-safe, so that each has a name and none dies in silence.

A name is `owner.task`, such as `agent.heartbeat`. All are daemons: one may be blocked on a store or
a file system that never answers, and the process must still be able to exit.
"""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from launch_safe.util.log import debug
from launch_safe.util.messages import say_once, warn

T = TypeVar("T")


class Closed(RuntimeError):
    """What a thread works with has closed. It ends the thread without a warning."""


class Thread(threading.Thread):  # noqa: TID251
    def __init__(self, name: str, work: Callable[[], object]) -> None:
        super().__init__(name=name, daemon=True)
        self._work, self.stopping = work, threading.Event()

    def run(self) -> None:
        try:
            self._work()
        except Closed as error:
            debug("the thread ends: %s", error)
        except Exception as error:
            debug("the thread dies", exc_info=True)
            warn(f"launch-safe's thread {self.name} has died: {error!r}")

    def stop(self, timeout: float | None = None) -> None:
        """Set `stopping`, and wait for the thread's end. Called by its owner."""
        self.stopping.set()
        self.join(timeout)


def start_thread(name: str, work: Callable[[], object]) -> Thread:
    thread = Thread(name, work)
    thread.start()
    return thread


def run_in_thread(name: str, work: Callable[[], T]) -> Future[T]:
    """Start a call that may block for ever. Its result or its error goes to the future."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    start_thread(name, run)
    return outcome


def repeat(name: str, action: Callable[[], None], seconds: float) -> Thread:
    """Call `action` periodically, until it raises `Closed`, is stopped, or the process exits.

    Any other error is reported once, and the calls continue. The thread is joined at exit, because
    one that is inside torch while Python shuts down aborts the process.
    """

    def run() -> None:
        while not thread.stopping.wait(seconds):
            try:
                action()
            except Closed:
                raise
            except Exception as error:
                debug("the task fails", exc_info=True)
                text = f"warning: the periodic task {name} failed, and is tried again: {error!r}"
                say_once(text, topic=f"{name} {type(error)}")

    thread = Thread(name, run)
    thread.start()
    atexit.register(thread.stop, 5)
    return thread
