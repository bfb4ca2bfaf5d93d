"""Text files as people save them: with any line ending, a byte-order mark, or in UTF-16."""

from __future__ import annotations

import codecs
import os
import re

from launch_safe.messages import LaunchError


def read(path: str, what: str, limit: int) -> bytes:
    """Its bytes as a Unix editor would have saved them. `what` names the file in errors."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise LaunchError(f"cannot read {what} {path}: {error.strerror}.") from error
    if len(data) > limit:
        raise LaunchError(
            f"{what} {path} is over the limit of {limit // 1000:,} kB. Check that it is the right "
            "file."
        )
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", "replace").encode()
    data = re.sub(rb"\r+\n?", b"\n", data).rstrip(b"\x1a")
    data = re.sub(b"(?m)^(?:%s)+" % codecs.BOM_UTF8, b"", data)  # `cat a b` leaves one inside.
    if b"\0" in data:
        line = data.count(b"\n", 0, data.index(b"\0")) + 1
        raise LaunchError(f"{what} {path}, line {line}: this is not text. Save it as UTF-8.")
    return data


def head(path: os.PathLike[str], limit: int = 1 << 16) -> bytes:
    """At most `limit` bytes. A larger file is cut, and so fails to parse."""
    with open(path, "rb") as file:
        return file.read(limit)
