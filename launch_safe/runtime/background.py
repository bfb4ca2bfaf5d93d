"""Decides whether a rank's save goes to the background, and follows the one that is in flight."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from launch_safe.checkpoint.save import Save
from launch_safe.protocol import config
from launch_safe.protocol.background import ALL_READY
from launch_safe.protocol.checkpoint import Cleanup
from launch_safe.runtime.stop import note_save

if TYPE_CHECKING:
    from launch_safe.background.buffer import Buffer
    from launch_safe.background.client import BackgroundSave


@dataclass(frozen=True)
class Offer:
    """A guard's wish to make a save in the background."""

    # Has upstream's large writes go to the save's buffer, for the time of a `with`.
    deferring: Callable[[BackgroundSave], contextlib.AbstractContextManager[None]]
    natives: Iterable[object]  # functions that use a path, unseen by Python
    obstacle: str | None = None  # why it must stay in the foreground all the same


_NOTICE = (
    "checkpoints are written in the background, so another process finds each a little after its "
    "step. --background-saves off ends that"
)
_pending: BackgroundSave | None = None
_then: list[Callable[[], None]] = []  # what must follow its commit
_buffer: Buffer | None = None
_obstacle: str | None = None  # one that will not go away
_has_been_used = False


def begin(save: Save, folder: Path, offer: Offer | None) -> BackgroundSave | None:
    """Return the background save, if every rank can make one. All ranks call it."""
    global _pending, _buffer, _obstacle, _has_been_used
    group, connection = save.group, None
    if offer and not (offer.obstacle or _obstacle) and folder != save.target:
        from launch_safe.background import buffer, client  # These import torch.

        try:
            _buffer = _buffer or buffer.Buffer()
            connection = client.connect()
        except Exception as error:
            _obstacle = str(error)
    if offer and (reason := offer.obstacle or _obstacle):
        _explain(save, reason)
    with contextlib.ExitStack() as stack:
        if connection:
            stack.enter_context(connection)
        if not group.agree(ALL_READY, True if connection else None, lambda r: len(r) == group.size):
            free_buffer()
            return None
        stack.pop_all()
    assert offer and connection and _buffer
    if not _has_been_used:
        _has_been_used = True
        atexit.register(_wait_at_exit)
        note_save(0, in_background=True)
    if config.current().background_saves == "auto":
        group.say_once(_NOTICE)
    _pending = client.BackgroundSave(save, str(folder), connection, _buffer, offer.natives)
    return _pending


def _explain(save: Save, reason: str) -> None:
    save.group.say_once(f"checkpoints are saved in the foreground, since {reason}", "foreground")


def is_wanted(by_default: bool) -> bool:
    """Return whether --background-saves asks for it. `by_default`: the answer under `auto`."""
    told = config.current()
    return bool(told.writer) and (told.background_saves == "on" or by_default)


def is_in_flight() -> bool:
    return bool(_pending)


def clean_up(save: Save, cleanup: Cleanup) -> None:
    """Refresh the manifest and rotate, once the save is committed. All ranks call it."""
    if _pending and _pending.save is save:
        _pending.clean_up(cleanup)
    else:
        save.clean_up(cleanup)


def after_commit(action: Callable[[], None]) -> None:
    """Run `action` now, or else when `finish` has seen the commit of the save in flight."""
    _then.append(action) if _pending else action()


def has_failed() -> bool:
    return bool(_pending and _pending.is_over() and _pending.outcome().error)


def finish_if_committed() -> None:
    """Called at each step. An error is left for a point at which all ranks raise it."""
    if _pending and _pending.is_over() and not has_failed():
        finish()


def finish() -> None:
    """Wait for the save in flight, and raise its error."""
    global _pending, _obstacle
    if not (save := _pending):
        return
    error, actions = save.close(), _then[:]
    _pending = None
    _then.clear()
    if save.shortage:
        _obstacle = save.shortage
        _explain(save.save, save.shortage)
        free_buffer()
    if error:
        raise error
    note_save(save.seconds)
    for action in actions:
        action()


def abandon() -> None:
    """Drop a save that has failed on this rank. One that it has handed over may still commit."""
    if _pending and not _pending.is_handed_over:
        finish()


def free_buffer() -> None:
    global _buffer
    if _buffer and not _pending:
        _buffer.close()
        _buffer = None


def _wait_at_exit() -> None:
    """Leave an error to the launcher: from here, it could not change the exit code."""
    if _pending:
        _pending.wait()


def _after_fork() -> None:
    """Leave the save to the parent. The fork's uses of the folder still wait for it."""
    global _pending, _buffer
    if _buffer:
        os.close(_buffer.descriptor)
    _pending = _buffer = None


os.register_at_fork(after_in_child=_after_fork)
