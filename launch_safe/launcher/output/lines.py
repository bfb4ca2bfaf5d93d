"""Cuts one rank's output into whole lines, and thins out its progress bars for a file."""

from __future__ import annotations

import re
import time

BAR_INTERVAL = 30.0
_LONGEST_LINE = 1 << 20
# tqdm draws `\r 50%|###   | 5/10 [00:01<00:01, 4.9it/s]`, and wipes it with spaces. A bar below
# another comes after a newline, and moves the cursor up again. Other text is never dropped.
_BAR = rb"\r([^\r\n]{0,1000}\[[0-9]+:[0-9:]+[^\r\n\]]{0,1000}\]) *"
_UP = rb"(?:\x1b\[A)"
_REDRAWN = re.compile(
    rb"(?:%s|\r +(?=\r|%s))(?:%s+(?:\n+|(?=\r))|(?=\r[^\n]))|\r%s+\n*" % (_BAR, _UP, _UP, _UP)
)
_DRAWING = re.compile(rb"(?:%s|\r +)%s*\r?" % (_BAR, _UP))


class Lines:
    def __init__(self, patience: float, thins_bars: bool, ends_lines: bool) -> None:
        """`patience`: the seconds that an unfinished line waits. `ends_lines`: it is then ended."""
        self._patience, self._thins_bars, self._ends_lines = patience, thins_bars, ends_lines
        self._pending = self._bar = self._shown = b""
        self._since = self._bar_time = time.monotonic()

    @property
    def is_waiting(self) -> bool:
        """For the end of a line."""
        return bool(self._pending)

    def feed(self, data: bytes) -> bytes:
        was_text = self._pending and not self._drawing()
        text = self._pending + data
        if self._thins_bars and b"\r" in text:
            text = _REDRAWN.sub(self._take_bar, text)
        whole, newline, self._pending = text.rpartition(b"\n")
        if newline or not was_text:
            self._since = time.monotonic()
        if self._thins_bars and b"\r" in whole and (self._bar or _DRAWING.match(whole)):
            whole = re.sub(rb"(?m)^\r(?!$)", b"", whole)
            self._bar = b"" if _DRAWING.search(b"\r" + whole) else self._bar
        return whole + newline + (self.rest() if len(self._pending) > _LONGEST_LINE else b"")

    def overdue(self) -> bytes:
        now = time.monotonic()
        if drawing := self._drawing():
            self._bar = drawing[1] or self._bar
        elif self._pending and now - self._since > self._patience:
            return self.rest()
        if self._bar and self._bar != self._shown and now - self._bar_time > BAR_INTERVAL:
            self._shown, self._bar_time = self._bar, now
            return self._bar + b"\n"
        return b""

    def rest(self) -> bytes:
        drawing = self._drawing()
        text, self._pending = self._pending, b""
        if drawing:
            return drawing[1] + b"\n" if drawing[1] else b""
        return text + b"\n" if text and self._ends_lines else text

    def _drawing(self) -> re.Match[bytes] | None:
        return _DRAWING.fullmatch(self._pending) if self._thins_bars else None

    def _take_bar(self, match: re.Match[bytes]) -> bytes:
        self._bar = match[1] or self._bar
        return b""
