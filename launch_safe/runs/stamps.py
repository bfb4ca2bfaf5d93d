"""Time stamps, which make the commands and folders of one run differ between its attempts."""

from __future__ import annotations

import re

_STAMP = re.compile(
    r"(?:[A-Z][a-z]{2}[-_]?)?[0-9]{2,}(?:[-_:.T ][0-9]{2,}){2,}"  # 2026-01-31_09-30, Jan31_09-30-00
    r"|[0-9]{4,}[-_T][0-9]{4,}"  # 0131_0930
    r"|20[2-9][0-9](?:0[1-9]|1[0-2])[0-3][0-9]+"  # 20260131093000
    r"|(?:1[7-9]|2[0-9])[0-9]{8,}"  # 1769851800
)


def masked(text: str) -> str:
    return _STAMP.sub("#", text)
