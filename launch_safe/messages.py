"""How launch-safe speaks: plain prefixed lines on stderr, and errors that carry an exit code."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

EXIT_LOST = 1
EXIT_REFUSED = 2


class LaunchError(Exception):
    """The job cannot start. The text gives the cause and the fix."""

    def __init__(self, text: str, code: int = EXIT_REFUSED) -> None:
        super().__init__(text)
        self.code = code


def say(text: str) -> None:
    """Print in one write, so that lines of different processes stay apart."""
    lines = "".join(f"launch-safe: {line}\n" for line in text.splitlines())
    with contextlib.suppress(OSError):
        os.write(2, lines.encode(errors="backslashreplace"))


def warn(text: str) -> None:
    say(f"warning: {text}")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def listed(items: Iterable[object], limit: int = 8) -> str:
    """A list that stays one line long in a job of any size."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
