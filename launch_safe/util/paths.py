"""Reads the paths that the user gives."""

from __future__ import annotations

import os
from pathlib import PurePath


def absolute(path: str | os.PathLike[str]) -> str:
    """Make `path` absolute, and resolve links only as far as its last `..`.

    `os.path.abspath` removes `link/..` as text, and so names another folder than the kernel
    opens. Later links stay, since each node may point them at a disk of its own.
    """
    parts = PurePath(path).parts
    resolved = max((n + 1 for n, part in enumerate(parts) if part == os.pardir), default=0)
    if resolved:
        parts = (os.path.realpath(PurePath(*parts[:resolved])), *parts[resolved:])
    return os.path.abspath(PurePath(*parts))


def is_script(word: str) -> bool:
    """Return whether Python could run it: a file, or a folder with a `__main__.py`."""
    return os.path.isfile(word) or os.path.isfile(os.path.join(word, "__main__.py"))
