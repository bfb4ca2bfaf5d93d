"""Text files as people save them: with any line ending, a byte-order mark, or in UTF-16."""

from __future__ import annotations

import codecs
import os
import re
import shlex
from collections.abc import Iterable

from launch_safe.protocol.exit_codes import LaunchError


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


def shell_quote(word: str) -> str:
    """Always one printable line: sbatch refuses a CRLF, and editors change what they hide."""
    if word.isprintable():
        return shlex.quote(word)
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"


def shell_join(words: Iterable[str]) -> str:
    return " ".join(map(shell_quote, words))
