"""Decides whether a job can save or stop on request, and says why not. Pure functions."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from launch_safe.protocol.shm import Loop, Phase
from launch_safe.protocol.steering import Order, Progress, Reply

TO_END = "To end it without a save, use scancel or kill"
_OWN_SAVES = "this script saves only when its own code does. `launch-safe stop` waits for that"


@dataclass(frozen=True)
class JobView:
    """What the lead knows of the job. `shm.RankState` explains rank 0's fields."""

    guards: Collection[str]
    loop: Loop = Loop.NONE
    own_loop: bool = False
    stops_at_save: bool = False
    has_saved: bool = False  # in this attempt
    has_trained: bool = False  # a `train()` has begun
    phase: Phase = Phase.RUNNING
    is_stopping: bool = False  # the ranks have agreed to stop
    is_ending: bool = False  # the attempt has a result
    still_for: float = 0.0  # the seconds without progress
    hangs: bool = False  # and those have been reported


def decide(order: Order, job: JobView) -> Reply:
    """Refuse an order, or say what it waits for."""
    if obstacle := _obstacle(order, job):
        advice = f". {TO_END}" if order == Order.STOP else ""
        return Reply(Progress.FAILED, f"the job cannot {order}: {obstacle}{advice}")
    return Reply(Progress.PENDING, outlook(order, job))


def _obstacle(order: Order, job: JobView) -> str | None:
    for guard in ("stop", "checkpoint") if order == Order.SAVE else ("stop",):
        if guard not in job.guards:
            return f"its `{guard}` guard is off"
    if job.hangs:
        return f"it hangs, with no progress for {job.still_for:.0f} s"
    if job.is_stopping:
        return None
    if job.is_ending:
        return "its attempt is ending. If another follows, try again then"
    if job.loop == Loop.TRAINER:
        return None
    if job.loop == Loop.SEARCH:
        return "it runs a hyperparameter search, which cannot be resumed"
    if job.loop == Loop.SHOULD_STOP or job.stops_at_save:
        return _OWN_SAVES if order == Order.SAVE else None
    if job.own_loop:
        return "no way is known to resume this script's own loop: launch it with --resume-args"
    if job.has_trained:
        return "it is before the first step of a train(), or after the last"
    return "it is not training yet, so try again shortly; or it has no Trainer or Accelerate loop"


def outlook(order: Order, job: JobView) -> str:
    """Say what an order that has been accepted waits for."""
    deed = "saves" if order == Order.SAVE else "saves and stops"
    if job.is_stopping:
        return "the job is saving and stopping"
    if job.loop == Loop.SHOULD_STOP:
        return "the job stops at the script's next call of should_stop()"
    if job.loop != Loop.TRAINER:
        at_save = "the job stops at the script's next save"
        if not job.has_saved:
            at_save += f". It has made none in this attempt, and may never. {TO_END}"
        return at_save if job.stops_at_save else "the training has ended, and the script goes on"
    if job.phase == Phase.EVALUATING:
        return f"the job {deed} after its evaluation"
    return "the job is saving" if job.phase == Phase.SAVING else f"the job {deed} after this step"
