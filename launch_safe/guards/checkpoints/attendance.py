"""Finds out whether all ranks are making a call that upstream also allows on one.

A rank that has started a collective which the caller has not joined is past the call, and will
not come. Each rank publishes its count of collectives whenever that stands still for a moment.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import time
from collections import Counter

from launch_safe.coordination.job import EXITED, Job
from launch_safe.coordination.store import Store
from launch_safe.coordination.team import JobTeam
from launch_safe.coordination.waiting import longest_pause, poll, repeat
from launch_safe.guards import collectives
from launch_safe.messages import say

_INTERVAL = 0.25
_REQUESTS_PER_LOOK = 12
_calls: Counter[str] = Counter()


@functools.cache
def start(job: Job) -> None:
    before: dict[str, int] | None = None
    published = before
    # A connection of its own, which the main thread cannot hold up.
    connect = functools.cache(lambda: Job(job.ticket, job.rank).rounds)

    def publish() -> None:
        nonlocal before, published
        with contextlib.suppress(ValueError, AttributeError):  # There is no group just now.
            now = collectives.in_world_groups()
            if now == before != published:
                connect().set(f"collectives/{job.rank}", now)
                published = now
            before = now

    repeat(publish, _INTERVAL)


def _gone_ahead(job: Job, keys: Store, own: dict[str, int]) -> int | None:
    """A rank that is not here and cannot come."""
    if (exited := job.store.get(EXITED)) is not None:
        return exited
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
    own, start_time = collectives.in_world_groups(), time.monotonic()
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
        witness = _gone_ahead(job, keys, own)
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
