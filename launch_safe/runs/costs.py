"""What a whole run has cost, and whether another time between its saves would have cost less."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from launch_safe.runs.summary import Attempt, Part

# Advice must gain this share of the time on the nodes, and change the interval by this factor.
_LEAST_GAIN, _LEAST_CHANGE = 0.01, 1.5


@dataclass(frozen=True)
class SaveInterval:
    """Its fields are the keys of `save_interval` in `report --json`. Times are in seconds."""

    used: float
    better: float
    steps: int | None  # about how many fit into `better`
    gain: float


@dataclass(frozen=True)
class Costs:
    """Its fields are keys of `report --json`."""

    time: dict[Part, float]
    goodput: float | None  # None if no training was seen
    node_hours: float | None
    gpu_hours: float | None  # None if a launch has not recorded its GPUs
    save_interval: SaveInterval | None

    @classmethod
    def of(cls, attempts: Sequence[Attempt]) -> Costs:
        parts = [attempt.parts for attempt in attempts]
        time = {part: sum(each[part] for each in parts) for part in Part}
        held = [sum(each.values()) - each[Part.QUEUED] for each in parts]

        def hours(counts: Sequence[int | None]) -> float | None:
            products = [n * seconds / 3600 for n, seconds in zip(counts, held) if n is not None]
            return sum(products) if len(products) == len(held) else None

        plans = [attempt.plan for attempt in attempts]
        return cls(
            time,
            time[Part.USEFUL] / sum(held) if time[Part.USEFUL] + time[Part.LOST] else None,
            hours([len(plan.hosts) if plan else None for plan in plans]),
            hours([plan.gpus if plan else None for plan in plans]),
            _save_interval(attempts, time, sum(held)),
        )


def _save_interval(
    attempts: Sequence[Attempt], time: dict[Part, float], held: float
) -> SaveInterval | None:
    """Compare the run's interval with Young's: √(2 * a save's pause * the time between failures).

    Each save costs its pause, and each failure half an interval. A run without a failure is given
    one, since the next run may have it.
    """
    summaries = [attempt.summary for attempt in attempts]
    saves, training = sum(s.checkpoints for s in summaries), time[Part.USEFUL] + time[Part.LOST]
    if not (saves and training and time[Part.SAVING]):
        return None
    pause, to_commit = time[Part.SAVING] / saves, sum(s.committing for s in summaries) / saves
    at_stops = sum(attempt.has_stopped and bool(attempt.commits) for attempt in attempts)
    failures = sum(a.summary.lost > 0 and not a.has_stopped for a in attempts)
    steps = sum(s.points[-1].step - s.points[0].step for a in attempts for s in a.stretches)
    used = training / max(saves - at_stops, 1)
    young = math.sqrt(2 * pause * training / max(failures, 1))
    # No save begins before the last is committed, or before another step.
    better = max(young, to_commit, training / steps if steps else 0)

    def cost(interval: float) -> float:
        return training / interval * pause + max(failures, 1) * interval / 2

    # A run that was lucky has less to gain than the estimate says.
    spent = time[Part.SAVING] - at_stops * pause + time[Part.LOST]
    gain = min(cost(used), spent) - cost(better)
    if gain < _LEAST_GAIN * held or max(used / better, better / used) < _LEAST_CHANGE:
        return None
    return SaveInterval(used, better, round(better * steps / training) or None, gain)
