"""Tells slow work from a hang, in a job that has made no progress for a while. Pure functions."""

from __future__ import annotations

from collections.abc import Sequence

from launch_safe.coordination import board
from launch_safe.launcher.watch import ranks
from launch_safe.launcher.watch.likeness import Group
from launch_safe.launcher.watch.ranks import Sign


def _running(groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if group.state == ranks.RUNS]


def slow_phase(groups: Sequence[Group]) -> str | None:
    """Return the long phase that explains the wait. None if there is none, or no rank works."""
    running = sorted(_running(groups), key=lambda group: group.is_blocked)
    if all(group.is_blocked for group in running):
        return None
    phases = [group.phase for group in running if group.phase in board.LONG_PHASES]
    phases += ["importing" for group in running if group.is_importing]
    return phases[0] if phases else None


def may_hang(signs: Sequence[Sign]) -> bool:
    """Return whether the ranks' stacks are worth a look."""
    return len(signs) > 1 or any(s.phase != board.RUNNING or s.state != ranks.RUNS for s in signs)


def is_hung(groups: Sequence[Group]) -> bool:
    """Outside Trainer's loop, ranks that are all at work on something of their own are not."""
    return not slow_phase(groups) and any(
        group.state != ranks.RUNS or group.phase == board.TRAINING or group.in_collective
        for group in groups
        if group.state != ranks.HAS_EXITED
    )


def remark(groups: Sequence[Group]) -> str:
    """Return a line on the kind of hang, or nothing."""
    if not all(group.is_blocked for group in groups):
        return ""
    if len(groups) == 1 and groups[0].is_stalled:
        return "all ranks have queued a collective at the same place: a GPU or a link may be stuck"
    return "this is a deadlock: every rank waits for another"


def left_too_early(signs: Sequence[Sign]) -> list[Sign]:
    """Return the ranks that have exited before a collective that now holds up all the others.

    gloo mostly fails at once then. NCCL waits for its timeout, or for a minute between nodes.
    """
    live = [sign for sign in signs if sign.state != ranks.HAS_EXITED]
    if not all(sign.stalled and sign.state == ranks.RUNS for sign in live):
        return []
    entered = max((sign.collectives for sign in live if sign.stalled_in_world), default=0)
    return [s for s in signs if s.state == ranks.HAS_EXITED and s.collectives < entered]
