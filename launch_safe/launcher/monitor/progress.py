"""Follows rank 0's steps and loss on the lead, for the record and for `launch-safe status`.

It reads shared memory once a heartbeat, so it costs a step nothing.
"""

from __future__ import annotations

import math
import time
from collections import deque
from dataclasses import replace

from launch_safe.protocol import events
from launch_safe.protocol.attempt import TrainingStatus
from launch_safe.protocol.config import time_to_end
from launch_safe.protocol.shm import Phase, RankState

_LONGEST_INTERVAL = 60.0
_RECENT = 60  # samples
_IN_LOOP = (Phase.TRAINING, Phase.SAVING, Phase.EVALUATING)


def record_interval(trained: float, attempt: int) -> float:
    """Return the seconds between two events: few at first, so that a short run has a curve."""
    return min(trained / 30 + attempt / 2, _LONGEST_INTERVAL)


def loss_of(state: RankState) -> tuple[float | None, bool | None]:
    """Return `loss` and `diverged` as events have them. JSON has no NaN."""
    if not state.has_loss:
        return None, None
    loss = float(f"{state.loss:.6g}")
    return (loss, None) if math.isfinite(loss) else (None, True)


def requeues_needed(to_finish: float, left: float, span: float, margin: float) -> int | None:
    """Count the launches after this one, or return None if none would get to train.

    `span`: the seconds from a launch's first step to its deadline. A launch that cannot finish
    stops `margin` before that.
    """
    if to_finish <= left:
        return 0
    if span <= margin:
        return None
    rest = to_finish - max(left - margin, 0)
    return 1 + max(math.ceil((rest - span) / (span - margin)), 0)


class _Pace:
    """The times at which one training of one attempt was found at a new step."""

    def __init__(self, state: RankState) -> None:
        self.state, self.call, self.step = state, state.call, state.step
        self.first: tuple[float, int] | None = None  # after the first step, which may compile
        self.recent: deque[tuple[float, int]] = deque(maxlen=_RECENT)

    def is_of(self, state: RankState) -> bool:
        return state is self.state and state.call == self.call and state.step >= self.step

    def add(self, now: float, step: int) -> None:
        self.step, self.first = step, self.first or (now, step)
        self.recent.append((now, step))

    def since(self, sample: tuple[float, int]) -> float | None:
        now, step = self.recent[-1]
        return (step - sample[1]) / (now - sample[0]) if now > sample[0] else None


class ProgressWatch:
    def __init__(self, elapsed: float = 0.0) -> None:
        """`elapsed`: the seconds that earlier steps of this launch have taken."""
        self._elapsed, self._pace = elapsed, _Pace(RankState())
        self._began: float | None = None  # the time of this launcher's first step
        self._recorded = -math.inf

    def sample(self, state: RankState, attempt: int, now: float) -> events.Progress | None:
        """Look at rank 0, and return an event if one is due. `now` is the monotonic clock's."""
        in_loop = state.phase in _IN_LOOP or (state.own_loop and state.phase == Phase.RUNNING)
        if not (state.has_steps and in_loop):
            return None
        if not self._pace.is_of(state):
            self._pace = _Pace(state)
        if (step := state.step) == self._pace.step:
            return None
        self._pace.add(now, step)
        self._began = now if self._began is None else self._began
        if now - self._recorded < record_interval(now - self._began, attempt):
            return None
        self._recorded = now
        return events.Progress(self._pace.call, step, *loss_of(state))

    def describe(
        self, state: RankState, deadline: float, save_before: float | None, longest_save: float
    ) -> TrainingStatus:
        """Estimate what is left. Called on another thread than `sample`."""
        left = max(deadline - time.time(), 0) if deadline else None
        if not (state.has_steps and (state.step or state.phase in _IN_LOOP)):  # It may be loading.
            return TrainingStatus(time_to_limit=left)
        (loss, diverged), pace = loss_of(state), self._pace
        found = TrainingStatus(state.step, state.steps or None, loss, bool(diverged))
        found = replace(found, time_to_limit=left)
        if not (pace.is_of(state) and pace.recent and pace.first):
            return found
        found = replace(found, steps_per_second=pace.since(pace.recent[0]))
        # The mean has the saves and evaluations that the last minute may lack.
        if not (state.steps and (mean := pace.since(pace.first))):
            return found
        to_finish, needed = max(state.steps - state.step, 0) / mean, None
        if left is not None and self._began is not None:
            span = left + time.monotonic() - self._began + self._elapsed
            # About the margin that the ranks keep, which only they know exactly.
            margin = save_before or 1.5 * longest_save + time_to_end(span)
            needed = requeues_needed(to_finish, left, span, margin)
        return replace(found, time_to_finish=to_finish, requeues_needed=needed)
