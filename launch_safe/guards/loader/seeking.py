"""Brings a loader to a batch in mid-epoch: by its sampler, by its stream's state, or by a replay.

The batch that was fetched last before the save is fetched again, in the state of that time. Its
digest then shows whether the loader is where it was.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator

from launch_safe.distributed.job import say_once
from launch_safe.guards.loader.fetching import Fetcher
from launch_safe.protocol import shm
from launch_safe.protocol.training import NO_STATE, LoaderState
from launch_safe.runtime import digests
from launch_safe.runtime.generators import Generators
from launch_safe.util.log import debug
from launch_safe.util.messages import duration, say

_PROGRESS_INTERVAL = 10.0


class Seeker:
    def __init__(
        self,
        fetcher: Fetcher,
        create: Callable[[], Iterator[object]],
        saved: LoaderState | None,
        target: int,
        head: int,
    ) -> None:
        """`target`: the first fetch to give out. `head`: how many from the start precede it."""
        self._fetcher, self._create, self._target, self._head = fetcher, create, target, head
        self._last = last = saved.last_fetch if saved else None
        self._index = last.index if last else target
        self._until = max(saved.fetched if saved and last else 0, target, self._index + 1)
        self._same_workers = bool(saved and saved.num_workers == fetcher.loader.num_workers)

    def run(self, generators: Generators) -> str | None:
        """Position the fetcher. Return how its batches differ from an unbroken run's, or None."""
        fetcher = self._fetcher
        if not fetcher.is_stream:
            return self._seek(generators)
        if self._index and not (obstacle := self._obstacle()):
            began, initial = generators.capture(), fetcher.stream.state()
            try:
                if not self._seek(generators, initial):
                    return None
            except Exception:  # The replay raises it again, unless the seek was its cause.
                debug("the stream's seek fails", exc_info=True)
            obstacle = "its saved state leads to another batch"
            fetcher.ready.clear()
            fetcher.close(end_workers=True)
            generators.restore(began)
            self._rewind(initial)
        if self._index:
            say_once(
                f"reading the stream's first {self._index} batches again, since {obstacle}",
                topic=f"replay {shm.own().call}",
            )
        return self._replay()

    def _obstacle(self) -> str | None:
        if self._fetcher.stream.obstacle or not self._last:
            return self._fetcher.stream.obstacle or "the checkpoint has no state for it"
        if not self._same_workers:
            return "the number of workers has changed"
        states = [self._last.stream, *(worker.stream for worker in self._last.workers.values())]
        is_known = NO_STATE not in states and self._last.digest
        return None if is_known else "its state could not be saved"

    def _rewind(self, initial: str) -> None:
        if not self._fetcher.loader.num_workers:
            self._fetcher.stream.seek(initial)
            self._fetcher.stream.forget()

    def _seek(self, generators: Generators, initial: str = NO_STATE) -> str | None:
        fetcher, last, head = self._fetcher, self._last, []
        if self._head:
            began = generators.capture()
            fetcher.open(self._create)
            head = fetcher.take(self._head)
            fetcher.close(end_workers=True)
            generators.restore(began)
            if initial:
                self._rewind(initial)
        stream = last.stream if last and fetcher.is_stream else None
        fetcher.stream.seek(stream)
        fetcher.open(self._create, self._index, last if self._same_workers else None)
        difference = self._fetch_again(head)
        if stream:
            fetcher.stream.forget()
        return difference

    def _replay(self) -> str | None:
        fetcher, head = self._fetcher, list[object]()
        fetcher.open(self._create)
        began = reported = time.monotonic()
        while fetcher.fetched < self._index:
            if not (batches := fetcher.take(1)):
                fetcher.ready.extend(head)
                return f"the stream has ended after {fetcher.fetched} of {self._index} batches"
            head += batches[: self._head - len(head)]
            shm.own().progress_count += 1
            if (now := time.monotonic()) - reported >= _PROGRESS_INTERVAL:
                reported, done = now, fetcher.fetched
                left = duration((now - began) / done * (self._index - done))
                if os.environ.get("RANK", "0") == "0":
                    say(f"reading the stream again: {done} of {self._index} batches, {left} left")
        return self._fetch_again(head)

    def _fetch_again(self, head: list[object]) -> str | None:
        fetcher, last = self._fetcher, self._last
        if last:
            fetcher.generators.restore(last.random)
        batches = fetcher.take(self._until - self._index)
        fetcher.ready.extend([*head, *batches[self._target - self._index :]])
        if not last or not last.digest or (batches and digests.digest(batches[0]) == last.digest):
            return None
        return f"batch {last.index + 1} of the epoch is not the one that it was before the save"
