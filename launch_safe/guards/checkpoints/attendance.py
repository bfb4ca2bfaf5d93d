"""Finds out whether all ranks are making a call that upstream also allows on one.

A rank that has started a collective which the caller has not joined is past the call, and will
not come. So is one that has passed a point of Trainer's loop, after which a guard makes it wait.
Each rank publishes its counts of both whenever they stand still for a moment.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import time
from collections import Counter
from collections.abc import Iterator

from launch_safe.coordination.job import EXITED, Job
from launch_safe.coordination.store import Store
from launch_safe.coordination.team import JobTeam
from launch_safe.coordination.waiting import longest_pause, poll, repeat
from launch_safe.guards import collectives
from launch_safe.messages import say

_INTERVAL = 0.25
_REQUESTS_PER_LOOK = 12
_calls: Counter[str] = Counter()

STEP_END, SAVE_BEGIN, SAVE_END = "step end", "save begin", "save end"
_passed: dict[int, dict[str, int]] = {}  # by the number of each running `train()` call


@contextlib.contextmanager
def counting(call: int) -> Iterator[None]:
    """Count the points that one `train()` call passes. A failed one may leave uneven counts."""
    _passed[call] = dict.fromkeys((STEP_END, SAVE_BEGIN, SAVE_END), 0)
    try:
        yield
    finally:
        _passed.pop(call, None)


def pass_point(point: str) -> None:
    if _passed:
        _passed[next(reversed(_passed))][point] += 1


def _counts() -> dict[str, int]:
    points = {f"{p} {call}": n for call, counts in list(_passed.items()) for p, n in counts.items()}
    return collectives.in_world_groups() | points


@functools.cache
def start(job: Job) -> None:
    before: dict[str, int] | None = None
    published = before
    # A connection of its own, which the main thread cannot hold up.
    connect = functools.cache(lambda: Job(job.ticket, job.rank).rounds)

    def publish() -> None:
        nonlocal before, published
        with contextlib.suppress(ValueError, AttributeError):  # There is no group just now.
            now = _counts()
            if now == before != published:
                connect().set(f"collectives/{job.rank}", now)
                published = now
            before = now

    repeat(publish, _INTERVAL)


def _gone_ahead(job: Job, keys: Store) -> int | None:
    """A rank that is not here and cannot come."""
    if (exited := job.store.get(EXITED)) is not None:
        return exited
    own = _counts()  # Read each time, since another thread may make collectives too.
    # One witness is enough, so a few ranks spread over the job are asked, not all.
    others = {0, *range(1, job.world_size, max(job.world_size // 8, 1)), job.world_size - 1}
    for rank in sorted(others - {job.rank}):
        theirs = job.rounds.get(f"collectives/{rank}") or {}
        ahead = any(count > own.get(group, count) for group, count in theirs.items())
        if ahead and not keys.has(f"here/{rank}"):
            return rank
    return None


def _meet(
    job: Job, keys: Store, title: str, patience: float | None, certainty: float
) -> int | None:
    """None if all have come. Else a rank that has not, once that has held for `certainty` s."""
    start_time = time.monotonic()
    since: float | None = None
    interval = max(_INTERVAL, longest_pause(_REQUESTS_PER_LOOK * job.crowd))
    next_look = start_time + interval

    def absent() -> list[int]:
        return [rank for rank in range(job.world_size) if not keys.has(f"here/{rank}")]

    def outcome() -> list[int | None] | None:
        nonlocal since, next_look, patience
        if decided := keys.get("outcome"):
            return decided
        now = time.monotonic()
        if patience and now - start_time >= patience:
            patience = None
            if keys.first_to("give up") and (missing := absent()):
                return keys.propose("outcome", missing[:1])
        if now < next_look:
            return None
        next_look = now + interval
        job.check_alive(title)
        witness = _gone_ahead(job, keys)
        since = None if witness is None else since or now
        if since and now - since >= certainty:
            return keys.propose("outcome", [witness])
        return None

    def remind(waited: float) -> None:
        if keys.first_to_remind():
            say(f"{title}: still waiting for {job.describe(absent())} after {waited:.0f} s")

    keys.set(f"here/{job.rank}")
    if keys.add("count") == job.world_size:
        keys.propose("outcome", [None])
    missing = (poll(outcome, remind, crowd=job.crowd) or [None])[0]
    if missing is None:
        keys.delete(f"here/{job.rank}")
    return missing


def optional(job: Job, title: str, patience: float) -> JobTeam | None:
    """The team, if all ranks come within `patience` seconds."""
    # Ranks at one point of the script have the same counts, whatever some did alone before.
    point = f"{title} {sorted(collectives.in_world_groups().items())}"
    _calls[point] += 1
    name = hashlib.sha256(f"{point} {_calls[point]}".encode()).hexdigest()[:16]
    keys = job.rounds.under(f"attendance/{name}")
    return (
        JobTeam(job, title, keys.under("team"))
        if _meet(job, keys, title, patience, 0) is None
        else None
    )


def absentee(job: Job, title: str) -> int | None:
    """For a call that needs all ranks: None once all have come, or one that never will."""
    return _meet(job, job.next_round("attendance"), title, None, certainty=10.0)
