"""Keeps a loop's last checkpoint, which its script deletes before a save, until that save's commit.

`shutil.rmtree` raises an audit event, under whatever name the script has imported it. The folder is
renamed there, so the script sees it gone. It has its name again during the save.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import files, loop_checkpoints, manifest
from launch_safe.checkpoint.loop_checkpoints import kept_name
from launch_safe.runtime import background
from launch_safe.util import fs
from launch_safe.util.messages import warn
from launch_safe.util.paths import absolute

_LOOKS = ("os.listdir", "os.scandir", "os.rmdir")


def path_of(argument: object) -> Path | None:
    """Return the file that an audit event names; None for a descriptor."""
    if not isinstance(argument, (str, bytes, os.PathLike)):
        return None
    with contextlib.suppress(OSError, ValueError):
        return Path(os.path.realpath(os.fsdecode(argument)))
    return None


class LastCheckpoint:
    def __init__(self, save_is_due: Callable[[], bool]) -> None:
        self._save_is_due, self._pid = save_is_due, os.getpid()
        self._last: Path | None = None
        self._pending: Path | None = None  # a save that may still be in the background
        self._deleted: Path | None = None
        self._is_busy = self._is_uncommitted = False
        sys.addaudithook(self._on_event)
        atexit.register(self._at_exit)

    @contextlib.contextmanager
    def saving(self, target: Path) -> Iterator[None]:
        """Surround a save to `target`."""
        deleted, self._is_busy, self._is_uncommitted = self._deleted, True, True
        target = Path(os.path.realpath(absolute(target)))
        try:
            if deleted and not _has_room_beside(kept_name(deleted)):
                warn(f"there is no room for two checkpoints, so {deleted} goes before the save")
                self._delete(kept_name(deleted))
            is_back = (
                deleted is not None
                and deleted != target
                and not deleted.exists()
                and loop_checkpoints.put_back(deleted)
            )
            self._deleted = None if is_back else self._deleted
            yield
        finally:
            self._is_busy = False

        def committed() -> None:
            self._last, self._pending, self._is_uncommitted = target, None, False
            if deleted:
                self._delete(deleted if is_back else kept_name(deleted))

        self._pending = target
        background.after_commit(committed)

    def _delete(self, folder: Path) -> None:
        self._deleted = None
        with contextlib.suppress(OSError):  # The script, or another rank, has been quicker.
            files.delete(folder, folder.parent)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "shutil.rmtree" and self._is_script_calling():
            if path := path_of(arguments[0]):
                self._on_delete(path, is_link=os.path.islink(arguments[0]))
        elif self._deleted and event in _LOOKS and self._is_script_calling():
            is_in_folder = path_of(arguments[0]) == self._deleted.parent
            # A script that tidies up, for an upload perhaps, must find the folder as it left it.
            if is_in_folder and not (self._is_uncommitted or self._save_is_due()):
                self._delete(kept_name(self._deleted))

    def _is_script_calling(self) -> bool:
        return not self._is_busy and os.getpid() == self._pid

    def _on_delete(self, path: Path, is_link: bool) -> None:
        if self._pending and path in (self._last, self._pending):
            background.finish()
        if is_link or not (path == self._last if self._last else _is_newest(path)):
            return
        self._is_busy = True
        with contextlib.suppress(OSError):  # The script then deletes it, or gets its own error.
            if _set_aside(path):
                if self._deleted and self._deleted != path:  # Another rank has saved since.
                    self._delete(kept_name(self._deleted))
                self._deleted = path
                path.mkdir()  # For `rmtree` to remove.
        self._is_busy = False

    def _at_exit(self) -> None:
        """The exit code is unknown here, so a save that is due or begun counts as failed."""
        if self._deleted and os.getpid() == self._pid:
            if self._is_uncommitted or self._save_is_due() or hasattr(sys, "last_value"):
                loop_checkpoints.put_back(self._deleted)
            else:
                self._delete(kept_name(self._deleted))


def _set_aside(checkpoint: Path) -> bool:
    try:
        return fs.try_rename(checkpoint, kept_name(checkpoint))
    except OSError:
        if not loop_checkpoints.is_state(checkpoint):  # Another rank has just set it aside.
            return False
    shutil.rmtree(kept_name(checkpoint))  # A killed job has left it.
    return fs.try_rename(checkpoint, kept_name(checkpoint))


def _is_newest(path: Path) -> bool:
    """Before this process has saved: return whether it is the last commit in its folder."""
    if files.is_ours(path.name) or not loop_checkpoints.is_state(path):
        return False
    beside = loop_checkpoints.around(path.parent)
    times = {each: loop_checkpoints.saved_at(each, manifest.peek(each)) for each in beside}
    return path == max(times, key=times.__getitem__, default=None)


def _has_room_beside(checkpoint: Path) -> bool:
    with contextlib.suppress(OSError):
        needed = sum(fs.size(checkpoint / name) or 0 for name in files.walk(checkpoint))
        disk = shutil.disk_usage(checkpoint)
        return not disk.total or disk.free > needed
    return True
