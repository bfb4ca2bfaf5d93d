"""Carries `launch-safe save` and `stop` to a running job, through two files in the run's folder.

As in `status_channel`, both exist from the start and are rewritten in place. They also keep their
size, which a network file system may cache. Only their owner can open them.

The request file holds one request, and the other the replies to all recent ones. So a command whose
request was overwritten writes it again, and the lead obeys each id once.
"""

from __future__ import annotations

import contextlib
import glob
import os
from pathlib import Path
from typing import TypeVar

from launch_safe.protocol import codec
from launch_safe.protocol.steering import Replies, Request
from launch_safe.runs.identity import SUPERSEDED, RunRecord

T = TypeVar("T")

REQUEST, REPLIES = "request", "replies"
_SIZES = {REQUEST: 512, REPLIES: 16 << 10}
_LONGEST = 1 << 20
_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK


def _read(kind: type[T], path: Path) -> T | None:
    """Return None for a file that is blank or half written, or that another user has put there."""
    with open(os.open(path, os.O_RDONLY | _FLAGS), "rb") as file:
        if os.fstat(file.fileno()).st_uid == path.parent.stat().st_uid:
            with contextlib.suppress(ValueError, RecursionError):
                return codec.loads(kind, file.read(_LONGEST))
    return None


def _write(path: Path, message: Request | Replies | None, flags: int = 0) -> None:
    with open(os.open(path, os.O_WRONLY | _FLAGS | flags, 0o600), "wb") as file:
        size = max(_SIZES[path.name], min(os.fstat(file.fileno()).st_size, _LONGEST))
        file.write((codec.dumps(message) if message else "").ljust(size).encode())


# The lead's side


def create(folder: Path, replies: Replies) -> None:
    _write(folder / REQUEST, None, os.O_CREAT)
    publish(folder, replies)


def publish(folder: Path, replies: Replies) -> None:
    _write(folder / REPLIES, replies, os.O_CREAT)


def read_request(folder: Path) -> Request | None:
    with contextlib.suppress(OSError):
        return _read(Request, folder / REQUEST)
    return None


def find_stop(record: RunRecord, job: str, cluster: str) -> Path | None:
    """Return the file of a stop that forbids this launch of a batch job.

    It forbids the stopped run and new ones. A run that had begun beside it may still resume.
    """
    if not (own := record.folder):
        return None
    for folder in [own] if record.history.plan else own.parent.glob(glob.escape(job) + "-*"):
        with contextlib.suppress(OSError):
            found = read_replies(folder)
            is_stop = found and found.for_good and found.job and found.job.cluster == cluster
            if is_stop and not (folder / SUPERSEDED).exists():
                return folder / REPLIES
    return None


# The commands' side. These raise `OSError`.


def read_replies(folder: Path) -> Replies | None:
    return _read(Replies, folder / REPLIES)


def send(folder: Path, request: Request, replies: Replies) -> None:
    """Write the request, unless the file holds one that the lead has yet to take."""
    ahead = _read(Request, folder / REQUEST)
    if not ahead or ahead.id in replies.by_id or ahead.token != replies.token:
        _write(folder / REQUEST, request)


def withdraw(folder: Path, request: Request) -> None:
    if read_request(folder) == request:
        _write(folder / REQUEST, None)
