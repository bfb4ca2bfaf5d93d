"""A training session: all that the guards of one rank know about one run of a training loop.

It knows no framework. Its owner is whatever object stands for the loop, such as a Trainer.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import dir_lock
from launch_safe.checkpoint.layouts.base import Layout
from launch_safe.checkpoint.save import Save
from launch_safe.distributed.group import Group
from launch_safe.protocol import config, reports, shm
from launch_safe.protocol.checkpoint import SaveMetadata, Training
from launch_safe.runtime import background, context
from launch_safe.runtime.stop import StopController, exit_stopped, has_stopped, note_save

# Points of the loop after which a guard makes a rank wait for the others.
STEP_END, SAVE_BEGIN, SAVE_END = _POINTS = "step end", "save begin", "save end"


@dataclass(frozen=True)
class Continuation:
    """A checkpoint that launch-safe, and not the script, has chosen to resume."""

    path: str
    is_over: bool  # the training had ended there


@dataclass
class TrainingSession:
    call: int = 0  # its number among the script's sessions, from 1
    is_running: bool = False
    has_begun: bool = False  # it has loaded its checkpoint, and is in the loop
    first_step: int = 0  # the one that it has loaded
    points: Counter[str] = field(default_factory=Counter)  # how often it has passed each

    # Resume
    is_recorded: bool = False  # the run's record gets its events
    resumed_from: str | None = None
    continuation: Continuation | None = None
    training: Training | None = None  # for its manifests
    progress: Callable[[], str] | None = None  # says whether it ends with the current save
    checks: dict[str, bool] = field(default_factory=dict)  # whether each part is as it was saved
    outcome: object = None  # of an earlier attempt, which makes this loop needless

    # Saves
    earlier: set[str] = field(default_factory=set)  # what its folder held at its start
    locked: set[Path] = field(default_factory=set)
    saving: tuple[Path, str] | None = None  # during a save: the staging, and its real path
    last_save: Save | None = None
    awaits_callbacks: bool = False  # which may still change `last_save`
    # Every rank calls these in each save, after upstream has written, to add files to the staging.
    on_save: list[Callable[[Group, Path], None]] = field(default_factory=list)
    unstepped: int = 0  # batches whose gradients no optimizer step has used yet

    # Stop
    stop: StopController | None = None
    interrupted: bool = False  # it will be resumed, so its newest checkpoint must outlast it

    def metadata(self, layout: Layout, step: int | None, ranks: int) -> SaveMetadata:
        training = None
        if self.training and self.progress:
            training = replace(self.training, progress=self.progress())
        facts = layout.kind, step, ranks, context.run_id(), self.call
        return SaveMetadata(*facts, context.checksums(), training, config.current().shard_copies)


# Those that run, and each other owner's last, in order. An owner need not be hashable.
_sessions: list[tuple[weakref.ref[Any], TrainingSession]] = []
_thread = threading.local()
# The paths of checkpoints that rotation must spare, since another launch may resume them.
spared: set[str] = set()


@contextlib.contextmanager
def begin(owner: object) -> Iterator[TrainingSession]:
    """Run a session. Every rank calls this as its training loop begins."""
    if has_stopped():
        exit_stopped()
    background.finish()  # The loop may begin with a load.
    before, state = of(owner), shm.own()  # Shared memory, since a rank may run several scripts.
    if not before.is_running:  # A loop that starts itself again keeps its number.
        state.call, state.step = state.call + 1, 0
        state.own_loop = state.stops_at_save = False
    session = TrainingSession(before.call if before.is_running else state.call, is_running=True)
    _sessions.append((weakref.ref(owner), session))
    try:
        yield session
    finally:
        # The callbacks refer to the owner, which must be free to go.
        session.progress = session.stop = None
        session.on_save.clear()
        session.is_running = session.awaits_callbacks = False
        for folder in session.locked:
            dir_lock.release(folder)
        over = session if before.is_running else before
        _sessions[:] = [(weakref.ref(o), each) for o, each in known() if each is not over]


def of(owner: object) -> TrainingSession:
    """Return the owner's latest session. A script may save before any has begun."""
    if not any(other is owner for other, _ in known()):
        _sessions.append((weakref.ref(owner), TrainingSession()))
    return [session for other, session in known() if other is owner][-1]


def known() -> list[tuple[Any, TrainingSession]]:
    """List the sessions with their owners. Any thread may call this."""
    pairs = [(reference(), session) for reference, session in list(_sessions)]
    return [(owner, session) for owner, session in pairs if owner is not None]


def running() -> list[tuple[Any, TrainingSession]]:
    """List those that run now, the outermost first: a callback may train another model."""
    return [(owner, session) for owner, session in known() if session.is_running]


def position() -> dict[str, int]:
    """Return how often each running session has passed each point. Ranks in step agree on it."""
    return {f"{point} {s.call}": s.points[point] for _, s in running() for point in _POINTS}


@contextlib.contextmanager
def staged(save: Save, offer: background.Offer | None = None) -> Iterator[Path]:
    """Run `save`, and record it. Yield the folder to write into.

    With an `offer` on every rank, the commit follows in the background.
    """
    background.finish()
    began, deferred = time.monotonic(), None
    try:
        with shm.phase(shm.Phase.SAVING), save.staged() as folder:
            deferred = background.begin(save, folder, offer)
            _thread.save = save
            with contextlib.ExitStack() as stack:
                if offer and deferred:
                    stack.callback(deferred.end_writes)
                    stack.enter_context(offer.deferring(deferred))
                yield folder
            if deferred:
                deferred.hand_over(began)
    except BaseException:
        background.abandon()
        raise
    finally:
        _thread.save = None
    if not deferred:
        note_save(seconds := time.monotonic() - began)
        reports.event(save.event(seconds))
    elif deferred.shortage:
        background.finish()


def current_save() -> Save | None:
    """Return the save whose staging this thread is writing into."""
    return getattr(_thread, "save", None)
