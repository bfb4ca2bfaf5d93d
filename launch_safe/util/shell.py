"""Quotes words for bash."""

import os
import shlex
from collections.abc import Iterable


def shell_quote(word: str) -> str:
    """Return one printable line: sbatch refuses a CRLF, and editors change what they hide."""
    if word.isprintable():
        return shlex.quote(word)
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"


def shell_join(words: Iterable[str]) -> str:
    return " ".join(map(shell_quote, words))
