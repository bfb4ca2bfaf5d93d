"""A rank's connection to its job, and the one way in which it waits for other processes."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from launch_safe.distributed.store import Store
from launch_safe.protocol import attempt, config, ranks, shm
from launch_safe.protocol.codec import Name
from launch_safe.protocol.config import JobConfig
from launch_safe.protocol.plan import TaskAssignment
from launch_safe.util import messages
from launch_safe.util.log import debug
from launch_safe.util.polling import longest_pause, poll

_MOST_NAMED = 8


class PeerFailed(RuntimeError):
    """A rank that this one waited for has failed."""

    from_peer = True


def attempt_store(store: Store, restart: int) -> Store:
    return store.under(ranks.RESTART.of(restart))


def publish_layout(store: Store, layout: list[TaskAssignment]) -> None:
    """Publish the plan, whole and in pieces that do not grow with the job. Called on the lead."""
    store.set(ranks.LAYOUT, layout)
    nodes: dict[int, ranks.Node] = {}
    for task in layout:
        nodes.setdefault(task.node, ranks.Node(task.host, [])).ranks.extend(task.ranks)
        for rank in task.ranks:
            store.set(ranks.HOST.of(rank), task.host)
    for number, node in nodes.items():
        store.set(ranks.NODE.of(number), node)


class Job:
    def __init__(self, config: JobConfig, rank: int) -> None:
        self.config, self.rank, self.world_size = config, rank, config.world_size
        self.leads_node = rank == config.leader
        # How many ranks wait as this one does. Those that others wait for poll more often.
        self.num_waiters = 1 if rank == 0 else config.nodes if self.leads_node else self.world_size
        self.root = Store.connect(config.address, config.port)
        self.store = attempt_store(self.root, config.restart)
        self.rounds = self.store.under(ranks.ROUNDS)
        self.spent: list[tuple[Store, Name]] = []  # keys that rank 0 deletes at the next exchange

    @cached_property
    def layout(self) -> Sequence[TaskAssignment]:
        """The whole plan. It grows with the job, so only one rank at a time should read it."""
        return self.root.fetch(ranks.LAYOUT)

    @cached_property
    def nodes_of_ranks(self) -> list[int]:
        return [task.node for task in self.layout for _ in task.ranks]

    def leaders(self) -> list[int]:
        return sorted({task.leader for task in self.layout})

    @cached_property
    def ranks_on_node(self) -> frozenset[int]:
        return frozenset(self.root.fetch(ranks.NODE.of(self.config.node)).ranks)

    def host_of(self, node: int) -> str:
        return self.root.fetch(ranks.NODE.of(node)).host

    def describe(self, numbers: Iterable[int]) -> str:
        """Name ranks for a message: `rank 3 (n2), rank 4 (n2)`."""
        numbers = list(numbers)
        named = [f"rank {r} ({self.root.get(ranks.HOST.of(r))})" for r in numbers[:_MOST_NAMED]]
        return messages.listed([*named, *numbers[_MOST_NAMED:]], _MOST_NAMED)

    def say_once(self, text: str, topic: str | None = None) -> None:
        """Print `text` on one rank, once in each attempt."""
        self.store.say_once(text, topic)

    def next_round(self, prefix: Name) -> Store:
        return self.rounds.next_round(prefix, self.rank)

    def has_exited(self, rank: int) -> bool:
        """Return whether that rank has exited with 0."""
        return self.store.has(ranks.EXITED.of(rank))

    def check_alive(self, activity: str) -> None:
        """Raise if the job has failed. A signal alone is no failure: the script may save on it."""
        result = self.store.get(attempt.RESULT)
        if result and result.failed and (not result.signal or self.store.has(ranks.DIED)):
            raise PeerFailed(f"{activity}: {result.text}")

    def wait(
        self,
        activity: str,
        keys: Store,
        done: Callable[[], bool],
        reminder: Callable[[float], str],
        check: Callable[[], None] | None = None,
        check_requests: int = 3,
    ) -> None:
        """Wait until `done`, with no timeout. Raise if the job fails meanwhile.

        One of the ranks that wait on `keys` prints `reminder`, which names who is missing.
        `check` runs now and then in place of `check_alive`, and takes `check_requests` requests.
        """
        interval = longest_pause(check_requests * self.num_waiters)
        next_check = time.monotonic() + interval

        def is_over() -> bool:
            nonlocal next_check
            if done():
                return True
            if time.monotonic() >= next_check:
                next_check = time.monotonic() + interval
                try:
                    check() if check else self.check_alive(activity)
                except Exception:
                    if not done():  # A rank may have done its part, and then failed or left.
                        raise
            return False

        def remind(waited: float) -> None:
            if keys.is_first_to_remind():
                messages.say(reminder(waited))

        debug("wait: %s", activity)
        poll(is_over, remind, num_waiters=self.num_waiters)
        debug("done: %s", activity)
        shm.own().progress_count += 1

    def once(self, name: str, action: Callable[[], None]) -> None:
        """Run `action` on the first rank to get here. The others wait for that one alone."""
        if self.rounds.is_first(ranks.ONCE_BEGUN.of(name)):
            try:
                action()
            finally:
                self.rounds.set(ranks.ONCE_DONE.of(name), True)
        self.wait(
            name,
            self.rounds,
            lambda: self.rounds.has(ranks.ONCE_DONE.of(name)),
            lambda waited: f"{name}: still running after {waited:.0f} s",
        )


_jobs: dict[int, Job | None] = {}


def current_job() -> Job | None:
    """Return this process's connection to its job; None in a one-rank job. A fork makes its own."""
    pid = os.getpid()
    if pid not in _jobs:
        given, rank = config.current().job, os.environ.get("RANK", "")
        _jobs[pid] = Job(given, int(rank)) if given and rank.isdigit() else None
    return _jobs[pid]


def say_once(text: str, topic: str | None = None) -> None:
    """Print `text` once in each attempt, in a job of any size. Any rank may call this alone."""
    (current_job() or messages).say_once(text, topic)
