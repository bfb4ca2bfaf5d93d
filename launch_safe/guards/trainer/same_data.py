"""Warns when ranks, or attempts, have different datasets where they should have one.

Accelerate gives each rank a share of the row numbers. If those mean other rows on each rank, some
rows are trained twice and others never, and a rank's held-out rows are another's training data.
"""

from __future__ import annotations

import contextlib
import time
from typing import Any

from launch_safe.distributed.group import Group
from launch_safe.guards.loader import can_follow, tracker
from launch_safe.protocol import training
from launch_safe.protocol.training import DataSummary
from launch_safe.runtime import digests

_FEW, _MANY, _LONGEST = 8, 4096, 3.0  # rows for a summary; rows and seconds for an overlap
_CAUSE = (
    "The likely cause is a split or a shuffle without a seed, such as train_test_split() or "
    "random_split(), or files that are listed in no fixed order."
)


def summarize(data: Any) -> DataSummary:
    length, rows = digests.length(data), _row_digests(data, _FEW)
    return DataSummary(length, digests.digest(rows) if rows else None)


def _row_digests(data: Any, count: int) -> list[str]:
    found, deadline = [], time.monotonic() + _LONGEST
    with contextlib.suppress(Exception):  # A dataset can be anything.
        read, length = digests.row_reader(data), len(data)
        for n in range(min(count, length) if read else 0):
            found.append(digests.digest(read and read(n * length // min(count, length))) or "")
            if len(found) > _FEW and time.monotonic() > deadline:
                break
    return found


def change(saved: DataSummary, now: DataSummary) -> str | None:
    """Say how the data differ from those of a checkpoint."""
    if saved.length != now.length:
        return (
            f"has {now.length or 'no number of'} rows in place of {saved.length or 'none'}. So the "
            "place in the data follows from the step, and rows may be repeated or left out."
        )
    if saved.digest and now.digest and saved.digest != now.digest:
        return f"has other rows (digest {now.digest}, was {saved.digest}). {_CAUSE}"
    return None


def compare_ranks(group: Group, data: Any, own: DataSummary, loader: Any) -> None:
    """All ranks call it."""
    samplers = tracker.samplers(loader) if can_follow(loader) else []
    is_shared = any(getattr(each, "num_processes", 1) > 1 for each in samplers)

    def odd_one(given: dict[int, DataSummary]) -> int | None:
        return next((rank for rank in sorted(given) if given[rank] != given.get(0)), None)

    if not (other := group.agree(training.COMPARE_DATA, own if is_shared else None, odd_one)):
        return
    rows = (own.length or 0, _row_digests(data, _MANY)) if group.rank in (0, other) else None
    if not group.agree(training.COMPARE_ROWS, rows, lambda two: are_shards(two[0], two[other])):
        group.say_once(
            f"warning: rank 0 and rank {other} have different training datasets, so rows are "
            f"repeated or left out in each epoch. {_CAUSE}"
        )


def are_shards(one: tuple[int, list[str]], other: tuple[int, list[str]]) -> bool:
    """Return whether two datasets have no rows in common, from each one's length and some rows."""
    (length, rows), (other_length, other_rows) = one, other
    if not rows or not other_rows:
        return abs(length - other_length) <= 1
    expected = len(set(rows)) * len(set(other_rows)) / max(length, other_length)
    return expected >= 3 and len(set(rows) & set(other_rows)) < 0.05 * expected
