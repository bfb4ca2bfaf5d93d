"""Notices when Python code of this process is about to use a file that is not written yet.

Python's audit events cover opening, listing, renaming and starting a program. `os.stat` and the
native code of libraries have none, so those functions are wrapped while something is watched, in
each module that has imported them.
"""

from __future__ import annotations

import functools
import os
import pathlib
import sys
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any

# Each event, and how many of its first arguments are paths.
_USES = {
    **dict.fromkeys(("open", "os.chdir", "os.chmod", "os.chown", "os.mkdir", "os.remove"), 1),
    **dict.fromkeys(("os.rmdir", "os.truncate", "os.utime", "os.listdir", "os.scandir"), 1),
    **{"shutil.rmtree": 1, "os.link": 2, "os.symlink": 2, "os.rename": 2, "native": 2},
}
_LISTS = {"os.listdir", "os.scandir"}
_MOVES = {"os.rename", "shutil.rmtree"}
_STARTS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn"}
_STATS = os.stat, os.lstat, os.access, os.statvfs
# shutil asks these sets what a function can do.
_ABILITIES = os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks

_thread = threading.local()
_current: Watch | None = None


class Watch:
    """Calls `action` with one of `paths` before that is used. One watch is open at a time."""

    def __init__(self, action: Callable[[str], None], natives: Iterable[object]) -> None:
        """`natives`: further functions whose first or second argument is a path."""
        global _current
        self.paths: set[str] = set()  # real ones
        self.are_missing = False  # so a listing of their folder counts too
        self.prefixes: tuple[str, ...] = ()  # a path that starts with one counts too
        self.has_ended: Callable[[], bool] = lambda: False  # for a fork, where nobody closes it
        self._action, _current = action, self
        places = *_bindings((*_STATS, *natives), len(sys.modules)), (pathlib.Path, "stat")
        found = (place for place in places if callable(getattr(*place, None)))
        self._wrapped = [(owner, name, *_wrap(owner, name)) for owner, name in found]
        _add_hook()

    def close(self) -> None:
        global _current
        _current = None
        for owner, name, original, wrapper in self._wrapped:
            if vars(owner).get(name) is wrapper:
                setattr(owner, name, original)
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
        if event in _LISTS and isinstance(arguments[0], int):
            arguments = (f"/proc/self/fd/{arguments[0]}",)
        for used in filter(None, map(_real_path, arguments)):
            if f"{used}/".startswith((f"{path}/", *self.prefixes)) or (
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


@functools.lru_cache(1)
def _bindings(functions: tuple[object, ...], modules: int) -> list[tuple[Any, str]]:
    """Find the modules' names for these functions. It looks again when there are more `modules`."""
    wanted, found = set(map(id, functions)), dict[object, tuple[Any, str]]()
    for title, module in list(sys.modules.items()):
        # The import system calls `posix`. A lazy module would import at any access of its own.
        if title != "posix" and issubclass(type(module), types.ModuleType):
            names = list(object.__getattribute__(module, "__dict__").items())
            found |= {(id(module), n): (module, n) for n, value in names if id(value) in wanted}
    return list(found.values())


def _wrap(owner: Any, name: str) -> tuple[Any, Any]:
    """Return the function, and what has taken its place."""
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def watched(*args: Any, **kwargs: Any) -> Any:
        _on_event("native", args or tuple(kwargs.values()))
        return original(*args, **kwargs)

    setattr(owner, name, watched)
    for able in _ABILITIES:
        if original in able:
            able.add(watched)
    return original, watched


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if (event in _USES or event in _STARTS) and (watch := _current):
        watch.notice(event, arguments)


@functools.cache
def _add_hook() -> None:
    """A hook cannot be removed, so a process gets it only with its first background save."""
    sys.addaudithook(_on_event)
