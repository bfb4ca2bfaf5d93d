"""The `caches` guard for `torch.utils.cpp_extension`, which also builds DeepSpeed's ops.

In torch 2.1 to 2.13 a build holds an empty file named `lock`, and others wait in silence until
it is gone: for ever, if the builder was killed.

Here a builder also holds a claim, which shows that it lives. A lock is never broken, for nothing
proves that a process on another node is dead, and a dead one's compiler may still run. Those who
find no sign of life build in a subfolder, under that folder's own lock.
"""

from __future__ import annotations

import contextlib
import json
import time
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from launch_safe import textfile
from launch_safe.checkpoint import claim, names
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.coordination.waiting import poll
from launch_safe.guards import rank
from launch_safe.guards.patching import Wrapper, bind, wraps

# How long a build may take that has no claim, because it runs without this guard.
_UNCLAIMED = 600.0
_QUIET = 2.0

# Other libraries use torch's lock for their own ends.
_in_build = ContextVar("in_build", default=False)


class _Abandoned(Exception):
    def __init__(self, spare: Path) -> None:
        self.spare = spare


def pass_dead_locks(module: Any) -> None:
    if not hasattr(module, "FileBaton"):
        return
    versions = module.JIT_EXTENSION_VERSIONER.entries

    @wraps(module, "_jit_compile")
    def _compile(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, *args, **kwargs)
        name = call.arguments["name"]
        version, token = versions.get(name), _in_build.set(True)
        try:
            while True:
                try:
                    return original(*call.args, **call.kwargs)
                except _Abandoned as abandoned:
                    abandoned.spare.mkdir(exist_ok=True)
                    call.arguments["build_directory"] = str(abandoned.spare)
                # torch would take the new folder for a new version, and rename the extension.
                versions.pop(name, None)
                if version:
                    versions[name] = version
        finally:
            _in_build.reset(token)

    @wraps(module.FileBaton, "try_acquire")
    def _acquire(original: Wrapper, baton: Any) -> Any:
        acquired = original(baton)
        if acquired and _in_build.get():
            folder = Path(baton.lock_file_path).parent
            with contextlib.suppress(OSError, CheckpointError):  # The build can do without.
                (folder / claim.FILE).unlink(missing_ok=True)
                claim.take(folder, "extension build")
        return acquired

    @wraps(module.FileBaton, "release")
    def _release(original: Wrapper, baton: Any) -> None:
        if _in_build.get():
            claim.release(Path(baton.lock_file_path).parent)
        original(baton)

    @wraps(module.FileBaton, "wait")
    def _wait(original: Wrapper, baton: Any) -> None:
        if _in_build.get():
            wait = _Wait(Path(baton.lock_file_path))
            poll(wait.is_over, wait.remind)
        else:
            original(baton)


def _read_claim(folder: Path) -> bytes | None:
    try:
        return textfile.head(folder / claim.FILE)
    except OSError:
        return None


def _holder(folder: Path) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return "process {pid} on {host}".format(**json.loads(_read_claim(folder) or ""))
    return "an unknown process"


class _Wait:
    def __init__(self, lock: Path) -> None:
        self._lock, self._folder = lock, lock.parent
        self._start = time.monotonic()
        self._last_alive: float | None = None

    def remind(self, waited: float) -> None:
        rank.say_once(
            f"waiting for {_holder(self._folder)} to build an extension and release {self._lock} "
            f"({waited:.0f} s so far)",
            topic=f"{self._lock} {waited // 30}",
        )

    def is_over(self) -> bool:
        try:
            made = self._lock.stat().st_mtime
        except OSError:
            return True
        # Named for this very lock, so that all ranks and all later starts share one build.
        spare = self._folder / f"{names.OURS}build-{made:.0f}"
        if spare.is_dir() or self._is_abandoned(made):
            rank.say_once(
                f"warning: {_holder(self._folder)} left {self._lock} and shows no sign of life. "
                f"Using {spare} instead. Remove {self._folder} when no job needs it."
            )
            raise _Abandoned(spare)
        if _QUIET < (waited := time.monotonic() - self._start) < 30:  # Then `poll` reminds.
            self.remind(waited)
        return False

    def _is_abandoned(self, made: float) -> bool:
        if (before := _read_claim(self._folder)) is not None:
            if claim.alive([self._folder]) or _read_claim(self._folder) != before:
                self._last_alive = time.monotonic()
                return False
            return True
        if self._last_alive:  # A disk that lags still shows the lock of a build that has ended.
            return time.monotonic() - self._last_alive > _UNCLAIMED
        return max(time.time() - made, time.monotonic() - self._start) > _UNCLAIMED
