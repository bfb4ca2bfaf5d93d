"""Time stamps, which make the commands and folders of one run differ between its attempts."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import PurePath

_STAMP = re.compile(
    r"(?:[A-Z][a-z]{2}[-_]?)?[0-9]{2,}(?:[-_:.T ][0-9]{2,}){2,}"  # 2026-01-31_09-30, Jan31_09-30-00
    r"|[0-9]{4,}[-_T][0-9]{4,}"  # 0131_0930
    r"|20[2-9][0-9](?:0[1-9]|1[0-2])[0-3][0-9]+"  # 20260131093000
    r"|(?:1[7-9]|2[0-9])[0-9]{8,}"  # 1769851800
)


def masked(text: str) -> str:
    return _STAMP.sub("#", text)


def look_alikes(path: str) -> list[str]:
    """List the other paths on this disk that differ from `path` in their time stamps alone."""
    root, *parts = PurePath(path).parts
    found = [root]
    for part in parts:
        found = [os.path.join(parent, name) for parent in found for name in _names(parent, part)]
    return [other for other in found if other != path]


def _names(parent: str, like: str) -> list[str]:
    if masked(like) == like:
        return [like]
    with contextlib.suppress(OSError):
        return [name for name in os.listdir(parent) if masked(name) == masked(like)]
    return []
