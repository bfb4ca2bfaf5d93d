"""A hand-written training loop: its steps, the times of its saves, and its stop after one of them.

The step counter of such a loop is the script's own variable, so nothing is saved or loaded behind
its back. A stop is decided at a save of the script's, and ends it before its next step. The lines
between may write files that its resume needs, or show that the training is over.
"""

from __future__ import annotations

import atexit
import math
import os
import sys
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from launch_safe.checkpoint import files
from launch_safe.distributed.group import Group
from launch_safe.protocol import config, events, reports, shm, training, variables
from launch_safe.protocol.resume_words import HOW_TO_GIVE
from launch_safe.protocol.shm import Phase, StopReason
from launch_safe.runtime import background, stop
from launch_safe.runtime.last_checkpoint import LastCheckpoint
from launch_safe.util import fs
from launch_safe.util.messages import duration, say, say_once


def stop_may_come() -> bool:
    """Return whether the job has a scheduler, a deadline, restarts or a request to stop."""
    told = config.current()
    return bool(
        stop.stop_request() or shm.control().deadline or told.launch.job or told.may_restart
    )


def _stops_by_itself() -> bool:
    return bool(shm.own().loop == shm.Loop.SHOULD_STOP)


@dataclass
class SaveTimes:
    """Decides whether a save is the last that fits before the deadline. It reads no clock."""

    # From each commit, or from the first step, to the next commit: the steps and the seconds.
    intervals: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=8))

    @property
    def longest(self) -> float:
        return max((seconds for _, seconds in self.intervals), default=0.0)

    def decide(self, request: int, left: float, margin: float, to_go: int | None) -> int:
        """Return the reason to stop after this save, or 0. `to_go`: the steps to the end."""
        if not self.intervals or (to_go is not None and to_go <= 0):
            return 0
        if request or left == math.inf:
            return request
        steps, seconds = map(sum, zip(*self.intervals))
        if to_go is not None and 1.05 * to_go * seconds / steps + margin < left:
            return 0
        return StopReason.DEADLINE if left < 1.1 * self.longest + margin else 0


class Loop:
    """Each rank has one, and rank 0's decides."""

    def __init__(self) -> None:
        self.step = self.steps = 0  # the last one finished, and the one at which it ends if known
        self.has_begun = False
        self.can_resume = config.current().can_resume_loop
        self.last_checkpoint: LastCheckpoint | None = None
        self._may_stop, self._shows_phase = map(variables.guard_is_on, ("stop", "progress"))
        self._times, self._pid = SaveTimes(), os.getpid()
        self._stepped_at = self._saved_at = 0.0
        self._saved_step, self._saved_to = 0, Path()
        self._stop_reason, self._has_stopped = 0, False

    def begin(self) -> None:
        """Call it before the first step, once `step` is the one that the script goes on from."""
        self.has_begun, self._saved_step = True, self.step
        self._stepped_at = self._saved_at = time.monotonic()
        if variables.guard_is_on("checkpoint"):
            self.last_checkpoint = LastCheckpoint(self._save_is_due)
        if not shm.own().call:  # After a Trainer, the record's steps stay that one's.
            reports.event(events.Train(0, self.step, self.steps, "", None, bool(self.step)))
        atexit.register(self._at_exit)

    def end_step(self) -> None:
        state, now = shm.own(), time.monotonic()
        self.step += 1
        if self.step > self.steps:  # The script counts otherwise.
            self.steps = 0
        state.longest_step = max(state.longest_step, now - self._stepped_at)
        self._stepped_at = now
        if not state.call:
            state.own_loop, state.step, state.steps = True, self.step, self.steps
        if self._shows_phase:
            state.enter(Phase.RUNNING if self.step == self.steps else Phase.TRAINING)
        if state.stops_at_save != (stops := self._stops_at_save()):
            state.stops_at_save = stops
            if stops:
                stop.hold_signals()
                self._publish_next_save()
        background.finish_if_committed()

    def _stops_at_save(self) -> bool:
        return self.can_resume and not _stops_by_itself() and self._may_stop

    def _save_is_due(self) -> bool:
        shortest = min((steps for steps, _ in self._times.intervals), default=1)
        return self.step - self._saved_step >= shortest

    def _publish_next_save(self) -> None:
        if config.is_rank_0():
            shm.own().next_save = time.time() + self._times.longest

    def saved(self, group: Group, path: Path, decides: bool, ranks: int) -> None:
        """Note a save, and decide whether to stop. All of `group` call it.

        `decides`: this is the main process. `ranks`: how many the job has.
        """
        is_new = self.step > self._saved_step and self.has_begun
        if is_new:
            self._times.intervals.append(
                (self.step - self._saved_step, time.monotonic() - self._saved_at)
            )
            self._saved_step, self._saved_at, self._saved_to = self.step, time.monotonic(), path
            self._publish_next_save()
        if not self._may_stop:
            return
        reason = group.agree(
            training.STOP_AT_SAVE, None, lambda _: self._decide() if decides and is_new else 0
        )
        if reason or self._stop_reason:
            background.finish()
        if reason and not self._stop_reason:
            self._stop_reason, state = reason, shm.own()
            state.stops_alone = group.size < ranks
            state.stop, state.saved = reason, True  # From here on, the launcher bounds the time.

    def _decide(self) -> int:
        told, request, deadline = config.current(), stop.stop_request(), shm.control().deadline
        if _stops_by_itself() or self._stop_reason:
            return 0
        if not self.can_resume:
            if stop_may_come():
                say_once(
                    "warning: no way is known to resume this script from its checkpoints, so it is "
                    f"not stopped for a time limit or a signal. {HOW_TO_GIVE}."
                )
            return 0
        left = (deadline or math.inf) - time.time()
        margin = told.save_before or config.time_to_end(deadline - told.started)
        to_go = self.steps - self.step if self.steps else None
        if reason := self._times.decide(request, left, margin, to_go):
            text = f"{shm.REASONS[reason]}: stopping after the script's save of step {self.step}"
            if reason == StopReason.DEADLINE:
                text += f", since its next takes {duration(self._times.longest)} to come"
            say(text)
        return reason

    def exit_if_stopped(self) -> None:
        """Call it before any work on a further step."""
        if self._stop_reason:
            if not self._has_stopped:
                self._has_stopped = shm.own().is_leaving = True
                reports.event(events.Stop(shm.REASONS[self._stop_reason], self.step, 0))
            stop.exit_stopped()

    def _at_exit(self) -> None:
        if os.getpid() != self._pid or self._has_stopped or getattr(sys, "last_value", None):
            return
        state = shm.own()
        if self._stop_reason:  # No step has followed, so that save was the script's last.
            state.stop, state.saved, state.stops_alone = 0, False, False
        record = self._saved_to / files.MANIFEST
        if 0 < self.steps == self.step and not state.call and (size := fs.size(record)):
            reports.event(events.Result({os.path.abspath(record): size}, on_each_node=False))
