"""Lets `launch-safe status` ask a running job, through two files in the run's folder.

So it needs neither torch nor a route to the nodes. Both files exist from the start and are
rewritten in place: a network file system may hide a new file for a minute, but shows new contents
to whoever opens an old one.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from launch_safe.protocol import codec
from launch_safe.protocol.attempt import JobStatus, StatusReply, StatusRequest
from launch_safe.util import fs

T = TypeVar("T")

_REQUEST, _REPLY = "question", "answer"
_LONGEST_REPLY = 16 << 20


def _read(kind: type[T], path: Path) -> T | None:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        return codec.loads(kind, fs.read_head(path, _LONGEST_REPLY))
    return None


def is_open(folder: Path) -> bool:
    """Return whether the run's job is running, or was killed."""
    return os.path.exists(folder / _REQUEST)


def ask(folder: Path, stacks: bool, timeout: float) -> JobStatus | None:
    """Return the job's status, or None if it does not answer.

    The job answers once a second, so all who wait take the next answer, whoever has asked for it.
    """
    own, deadline = StatusRequest(secrets.token_hex(8), stacks), time.monotonic() + timeout
    old = _read(StatusReply, folder / _REPLY)
    while time.monotonic() < deadline and (folder / _REQUEST).exists():
        reply = _read(StatusReply, folder / _REPLY)
        if reply and (reply.id == own.id or not (stacks or reply == old)):
            return reply.status if stacks else replace(reply.status, stacks=None)
        ahead = _read(StatusRequest, folder / _REQUEST)
        if not ahead or (reply and reply.id == ahead.id):
            (folder / _REQUEST).write_text(codec.dumps(own))
        time.sleep(0.1)
    return None


class StatusServer:
    """The lead's side. `describe` is told whether stacks are wanted."""

    def __init__(self, folder: Path, describe: Callable[[bool], JobStatus]) -> None:
        self._folder, self._describe, self._answered = folder, describe, ""
        with contextlib.suppress(OSError):
            for name in (_REQUEST, _REPLY):
                (folder / name).write_text("")

    def serve(self) -> None:
        request = _read(StatusRequest, self._folder / _REQUEST)
        if request and request.id != self._answered:
            self._answered = request.id
            reply = StatusReply(request.id, self._describe(request.stacks))
            with contextlib.suppress(OSError):
                (self._folder / _REPLY).write_text(codec.dumps(reply))

    def close(self) -> None:
        for name in (_REQUEST, _REPLY):
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()
