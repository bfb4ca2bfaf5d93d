"""What the `stop` guard for Trainer and `should_stop` share."""

from __future__ import annotations

import math
import time

from launch_safe.coordination import board, brief, reports
from launch_safe.coordination.pace import Pace


def new_pace() -> Pace:
    told = brief.current()
    return Pace(told.save_before, told.longest_save)


def time_left(pace: Pace) -> float:
    deadline = board.orders().deadline or math.inf
    pace.span = deadline - brief.current().started
    return deadline - time.time()


def note_step(pace: Pace, seconds: float) -> None:
    own = board.own()
    pace.steps.append(seconds)
    if seconds > own.longest_step:
        own.longest_step = seconds
    own.beats += 1


def announce(reason: int, step: int) -> None:
    board.own().stop = reason
    reports.event("stop", reason=board.REASONS[reason], step=step, call=board.own().call)
