"""Words and setup files, as text for bash."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Iterable

from launch_safe import textfile
from launch_safe.messages import LaunchError, warn

_MAX_SETUP = 100_000


def quote(word: str) -> str:
    """Always one printable line: sbatch refuses a CRLF, and editors change what they hide."""
    if word.isprintable():
        return shlex.quote(word)
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def read_setup(path: str) -> str:
    """The file's lines, whichever editor saved them."""
    data = textfile.read(path, "--setup", _MAX_SETUP)
    # An open quote or here-document would swallow the line that starts the job.
    check = subprocess.run(["bash", "-nO", "extglob"], input=data, capture_output=True)
    complaint = re.search(r"line [0-9]+: .*", check.stderr.decode(errors="replace"))
    if complaint:
        raise LaunchError(f"bash cannot read --setup {path}: {complaint[0]}")
    if re.search(rb"(?m)^#SBATCH\b", data):
        warn(f"the #SBATCH lines of {path} have no effect. Give those flags before the `--`.")
    return os.fsdecode(data).rstrip("\n") + "\n"
