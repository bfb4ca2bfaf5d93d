"""Prints messages as plain prefixed lines on stderr, and formats their parts."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence

_said: set[str] = set()
_before_saying: list[Callable[[], None]] = []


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


def say_once(
    text: str, topic: str | None = None, is_first: Callable[[str], bool] = lambda _: True
) -> None:
    """Print `text` once for each topic. `is_first` chooses among processes that would all do so."""
    if (topic := topic or text) not in _said:
        _said.add(topic)
        if is_first(topic):
            say(text)


def warn(text: str) -> None:
    say(f"warning: {text}")


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    """Format seconds as 1:02:03."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def listed(items: Iterable[object], limit: int = 8) -> str:
    """Join items into a list that stays one line long in a job of any size."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
