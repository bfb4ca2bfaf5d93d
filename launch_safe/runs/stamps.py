"""Time stamps, which make the commands and folders of one run differ between its attempts."""

from __future__ import annotations

import re

_STAMP = re.compile(
    r"(?:[A-Z][a-z]{2}[-_]?)?[0-9]{2,}(?:[-_:.T ][0-9]{2,}){2,}"  # 2026-01-31_09-30, Jan31_09-30-00
    r"|[0-9]{4,}[-_T][0-9]{4,}"  # 0131_0930
    r"|[0-9]{6,}"  # 1769851800
)


def masked(text: str) -> str:
    return _STAMP.sub("#", text)
