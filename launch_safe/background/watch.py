"""Notices when Python code of this process is about to use a file that is not written yet.

Python's audit events cover opening, listing, renaming and starting a program. `os.stat` and the
native code of libraries have none, so those functions are wrapped while something is watched.
"""

from __future__ import annotations

import functools
import os
import pathlib
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

# Each event, and how many of its first arguments are paths.
_USES = {
    **dict.fromkeys(("open", "os.chdir", "os.chmod", "os.chown", "os.mkdir", "os.remove"), 1),
    **dict.fromkeys(("os.rmdir", "os.truncate", "os.utime", "os.listdir", "os.scandir"), 1),
    **{"shutil.rmtree": 1, "os.link": 2, "os.symlink": 2, "os.rename": 2},
}
_LISTS = {"os.listdir", "os.scandir"}
_MOVES = {"os.rename", "shutil.rmtree"}
_STARTS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn"}
_STATS = (os, "stat"), (os, "lstat"), (os, "access"), (pathlib.Path, "stat")
# shutil asks these sets what a function can do.
_ABILITIES = os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks

_thread = threading.local()
_current: Watch | None = None


class Watch:
    """Calls `action` with one of `paths` before that is used. One watch is open at a time."""

    def __init__(self, action: Callable[[str], None], natives: Iterable[tuple[Any, str]]) -> None:
        """`natives`: further functions whose first argument is a path, by owner and name."""
        global _current
        self.paths: set[str] = set()  # real ones
        self.are_missing = False  # so a listing of their folder counts too
        self.has_ended: Callable[[], bool] = lambda: False  # for a fork, where nobody closes it
        self._action, _current = action, self
        self._wrapped = [(owner, name, _wrap(owner, name)) for owner, name in (*_STATS, *natives)]
        _add_hook()

    def close(self) -> None:
        global _current
        _current = None
        for owner, name, wrapper in self._wrapped:
            if getattr(owner, name) is wrapper:
                setattr(owner, name, wrapper.__wrapped__)
            for able in _ABILITIES:
                able.discard(wrapper)

    def notice(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self.paths or getattr(_thread, "is_inside", False):
            return
        if self.has_ended():
            self.paths.clear()
        _thread.is_inside = True
        try:
            for path in list(self.paths):
                if event in _STARTS or self._concerns(path, event, arguments[: _USES[event]]):
                    self._action(path)
        finally:
            _thread.is_inside = False

    def _concerns(self, path: str, event: str, arguments: tuple[Any, ...]) -> bool:
        for used in filter(None, map(_real_path, arguments)):
            if f"{used}/".startswith(f"{path}/") or (
                path.startswith(f"{used}/")
                if event in _MOVES
                else event in _LISTS and self.are_missing and used == os.path.dirname(path)
            ):
                return True
        return False


def _real_path(argument: Any) -> str | None:
    try:
        return os.path.realpath(os.fsdecode(os.curdir if argument is None else argument))
    except (TypeError, ValueError, OSError):  # A descriptor, a stream, or the caller's mistake.
        return None


def _wrap(owner: Any, name: str) -> Any:
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def watched(*args: Any, **kwargs: Any) -> Any:
        _on_event("open", args or tuple(kwargs.values()))
        return original(*args, **kwargs)

    setattr(owner, name, watched)
    for able in _ABILITIES:
        if original in able:
            able.add(watched)
    return watched


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if (event in _USES or event in _STARTS) and (watch := _current):
        watch.notice(event, arguments)


@functools.cache
def _add_hook() -> None:
    """A hook cannot be removed, so a process gets it only with its first background save."""
    sys.addaudithook(_on_event)
