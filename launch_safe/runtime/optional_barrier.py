"""A barrier for calls that upstream also allows on one rank: it finds out whether all will come.

A rank that has started a collective which the caller has not joined is past the call, and will
not come. So is one that has passed a point of the training loop, after which a guard makes it wait.
Each rank publishes its counts of both whenever they are unchanged for a moment.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import time
from collections import Counter

from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.distributed.group import StoreGroup
from launch_safe.distributed.job import Job
from launch_safe.distributed.store import Store
from launch_safe.protocol import ranks
from launch_safe.runtime import collectives, session
from launch_safe.util.threads import repeat

_INTERVAL = 0.25
_REQUESTS_PER_CHECK = 12
_CERTAIN_AFTER = 10.0  # for a call that needs all ranks: how long one must have been ahead

_calls: Counter[str] = Counter()


def _counts() -> dict[str, int]:
    return collectives.in_world_groups() | session.position()


@functools.cache
def start(job: Job) -> None:
    """Begin to publish this rank's counts."""
    before: dict[str, int] | None = None
    published = before
    # A connection of its own, which the main thread cannot hold up.
    connect = functools.cache(lambda: Job(job.config, job.rank).rounds)

    def publish() -> None:
        nonlocal before, published
        with contextlib.suppress(ValueError, AttributeError):  # There is no group just now.
            now = _counts()
            if now == before != published:
                connect().set(ranks.POSITION_COUNTS.of(job.rank), now)
                published = now
            before = now

    repeat("optional_barrier.counts", publish, _INTERVAL)


def _rank_ahead(job: Job, keys: Store) -> int | None:
    """Return a rank that is not here and cannot come."""
    if (exited := job.store.get(ranks.ANY_EXITED)) is not None:
        return exited
    own = _counts()  # Read each time, since another thread may make collectives too.
    # One such rank is enough, so a few that are spread over the job are asked, not all.
    others = {0, *range(1, job.world_size, max(job.world_size // 8, 1)), job.world_size - 1}
    for rank in sorted(others - {job.rank}):
        theirs = job.rounds.get(ranks.POSITION_COUNTS.of(rank)) or {}
        ahead = any(count > own.get(group, count) for group, count in theirs.items())
        if ahead and not keys.has(ranks.PRESENT.of(rank)):
            return rank
    return None


def _wait(job: Job, keys: Store, title: str, timeout: float | None) -> int | None:
    """Return None once all ranks have come, or else one that has not. All get the same answer."""
    collectives.note_caught()
    start_time = time.monotonic()
    ahead_since: float | None = None

    def absent() -> list[int]:
        return [rank for rank in range(job.world_size) if not keys.has(ranks.PRESENT.of(rank))]

    def check() -> None:
        nonlocal ahead_since
        job.check_alive(title)
        now, ahead = time.monotonic(), _rank_ahead(job, keys)
        ahead_since = None if ahead is None else ahead_since or now
        if ahead_since and (timeout or now - ahead_since >= _CERTAIN_AFTER):
            keys.propose(ranks.ABSENT, ahead)
        elif timeout and now - start_time >= timeout and keys.is_first(ranks.TIMED_OUT):
            for rank in absent()[:1]:
                keys.propose(ranks.ABSENT, rank)

    def reminder(waited: float) -> str:
        return f"{title}: still waiting for {job.describe(absent())} after {waited:.0f} s"

    keys.set(ranks.PRESENT.of(job.rank), True)
    if keys.add(ranks.PRESENT_COUNT) == job.world_size:
        keys.propose(ranks.ABSENT, None)
    job.wait(title, keys, lambda: keys.has(ranks.ABSENT), reminder, check, _REQUESTS_PER_CHECK)
    if (missing := keys.fetch(ranks.ABSENT)) is None:
        keys.delete(ranks.PRESENT.of(job.rank))
    return missing


def optional(job: Job, title: str, timeout: float) -> StoreGroup | None:
    """Return the group of all ranks, if they all come within `timeout` seconds."""
    # Ranks at one point of the script have the same counts, whatever some did alone before.
    point = f"{title} {sorted(collectives.in_world_groups().items())}"
    _calls[point] += 1
    name = hashlib.sha256(f"{point} {_calls[point]}".encode()).hexdigest()[:16]
    keys = job.rounds.under(ranks.OPTIONAL_BARRIER.of(name))
    if _wait(job, keys, title, timeout) is not None:
        return None
    return StoreGroup(job, title, keys.under(ranks.GROUP))


def require_all(job: Job, title: str, deed: str, fix: str) -> StoreGroup:
    """Return the group of all ranks, or raise if one will never come to this call."""
    absent = _wait(job, job.next_round(ranks.OPTIONAL_BARRIER), title, None)
    if absent is not None:
        caller, other = job.describe([job.rank]), job.describe([absent])
        raise CheckpointError(f"{caller} {deed}, and {other} continued without it. {fix}")
    return StoreGroup(job, title)
