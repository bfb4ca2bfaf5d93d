"""How launch-safe speaks: plain prefixed lines on stderr, and errors that carry an exit code."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence

EXIT_LOST = 1
EXIT_REFUSED = 2
EXIT_STOPPED = 75  # EX_TEMPFAIL: try again later
EXIT_HUNG = 124  # as `timeout` has it

_before_saying: list[Callable[[], None]] = []


class LaunchError(Exception):
    """The job cannot start. The text gives the cause and the fix."""

    def __init__(self, text: str, code: int = EXIT_REFUSED) -> None:
        super().__init__(text)
        self.code = code


def before_saying(end_open_line: Callable[[], None]) -> None:
    _before_saying.append(end_open_line)


def show(text: str) -> None:
    """Print in one write, so that lines of different processes stay apart."""
    for prepare in _before_saying:
        prepare()
    data = text.encode(errors="backslashreplace")
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(2, data) :]


def say(text: str) -> None:
    show("".join(f"launch-safe: {line}\n" for line in text.splitlines() if line))


def warn(text: str) -> None:
    say(f"warning: {text}")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def duration(seconds: float) -> str:
    """As Slurm writes one: 1:02:03."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def listed(items: Iterable[object], limit: int = 8) -> str:
    """A list that stays one line long in a job of any size."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
