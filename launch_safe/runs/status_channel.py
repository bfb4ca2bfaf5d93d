"""How `launch-safe status` asks a running job, through two files in the run's folder.

So it needs neither torch nor a route to the nodes. Both files exist from the start and are
rewritten in place: a network disk may hide a new file for a minute, but shows new contents to
whoever opens an old one.
"""

from __future__ import annotations

import contextlib
import json
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launch_safe.util import fs

_QUESTION, _ANSWER = "question", "answer"
_LONGEST_ANSWER = 16 << 20


def _read(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if isinstance(data := json.loads(fs.read_head(path, _LONGEST_ANSWER)), dict):
            return data
    return {}


def ask(folder: Path, stacks: bool, timeout: float) -> dict[str, Any] | None:
    """None if the job does not answer."""
    name, deadline = secrets.token_hex(8), time.monotonic() + timeout
    while time.monotonic() < deadline and (folder / _QUESTION).exists():
        if (answer := _read(folder / _ANSWER)).get("id") == name:
            return answer["status"]
        if _read(folder / _QUESTION).get("id") in (None, answer.get("id")):  # Nobody is ahead.
            (folder / _QUESTION).write_text(json.dumps({"id": name, "stacks": stacks}))
        time.sleep(0.1)
    return None


class StatusServer:
    """The job's side."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._answered = folder, None
        with contextlib.suppress(OSError):
            for name in (_QUESTION, _ANSWER):
                (folder / name).write_text("")

    def serve(self, status: Callable[[bool], dict[str, Any]]) -> None:
        question = _read(self._folder / _QUESTION)
        if question.get("id", self._answered) != self._answered:
            self._answered = question["id"]
            answer = {"id": self._answered, "status": status(bool(question.get("stacks")))}
            with contextlib.suppress(OSError):
                (self._folder / _ANSWER).write_text(json.dumps(answer))

    def close(self) -> None:
        for name in (_QUESTION, _ANSWER):
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()
