"""Stands between torch's iterator and its reader, and notes the state before each fetch.

torch still loads every batch. This file only chooses the state in which its iterator begins.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from launch_safe.guards.loader.streams import Stream
from launch_safe.guards.loader.workers import Fetched, WorkerInit
from launch_safe.guards.patching import shadowed
from launch_safe.protocol.training import FetchState, WorkerState
from launch_safe.runtime import digests
from launch_safe.runtime.generators import Generators, encoded, set_state, state_of


@dataclass(frozen=True)
class PersistentWorkers:
    """What they carry from one epoch to the next."""

    seed: str | None = None  # None until they have been started
    states: dict[int, WorkerState] = field(default_factory=dict)


class Fetcher:
    """Iterates over one epoch of a torch loader."""

    def __init__(
        self, loader: Any, persistent: PersistentWorkers, per_batch: int, reads_ahead: bool
    ) -> None:
        """`per_batch`: how many fetches make one batch of all ranks, where one rank reads."""
        self.loader, self.per_batch, self._reads_ahead = loader, per_batch, reads_ahead
        self.generators = Generators(True, dataset=loader.dataset, collator=loader.collate_fn)
        self.stream = Stream(loader.dataset)
        self.is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        self.began_with, self._seed = persistent, persistent.seed
        self.fetched, self._next_worker = 0, 0
        self.ready: deque[object] = deque()  # fetched during a resume, and given out first
        self._workers = dict(persistent.states)
        self._source: Iterator[object] = iter(())
        self._before_last: FetchState | None = None
        self._last: object = None

    def open(
        self, create: Callable[[], Iterator[object]], index: int = 0, at: FetchState | None = None
    ) -> None:
        """Have `create` make torch's iterator, so that it begins with batch `index`."""
        loader, changes = self.loader, dict[str, object]()
        self.fetched, self._next_worker = index, at.next_worker if at else 0
        self._workers = dict(at.workers if at else self.began_with.states)
        if loader.num_workers:
            init = WorkerInit(loader.worker_init_fn, dict(self._workers), self._next_worker)
            changes["worker_init_fn"] = init
        if loader.persistent_workers and loader._iterator is None:
            if self.began_with.seed:  # An unbroken run would start no workers, and draw no seed.
                changes["generator"] = generator = torch.Generator()
                set_state("torch", generator, self.began_with.seed)
            else:
                self._seed = str(state_of("torch", loader.generator or torch.default_generator))
        rest = None
        if index and not self.is_stream:
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            changes[name] = rest = _RestOfSampler(getattr(loader, name), index, self._next_worker)
        with shadowed(loader, **changes):
            self._source = create()
        if rest:
            rest.skip()

    def close(self, end_workers: bool = False) -> None:
        self._source = iter(())
        if end_workers:
            self.loader._iterator = None

    def __iter__(self) -> Fetcher:
        return self

    def __next__(self) -> object:
        return self.ready.popleft() if self.ready else self._fetch()

    def take(self, count: int) -> list[object]:
        return list(itertools.islice(self, count))

    def _fetch(self) -> object:
        is_noted = self.fetched % self.per_batch == 0
        if is_noted:
            stream = None if self.loader.num_workers or not self.fetched else self.stream.state()
            workers = dict(self._workers), self._next_worker
            before = FetchState(self.fetched, self.generators.copy_states(), stream, *workers)
        batch = self._receive()
        if not self._before_last:
            self.generators.search()
        if is_noted:
            # A batch that is given out at once may be changed in place before the next save.
            digest = None if self._reads_ahead else digests.digest(batch)
            self._before_last = replace(before, digest=digest) if digest else before
            self._last = batch if self._reads_ahead else None
        self.fetched += 1
        return batch

    def _receive(self) -> object:
        while isinstance(batch := next(self._source), Fetched):
            if batch.state:
                self._workers[batch.worker] = batch.state
                self._next_worker = (batch.worker + 1) % self.loader.num_workers
                return batch.batch
        return batch

    def last_fetch(self) -> FetchState | None:
        if not (before := self._before_last):
            return None
        digest = digests.digest(self._last) if self._reads_ahead else before.digest
        return replace(before, random=encoded(before.random), digest=digest)

    def persistent_workers(self) -> PersistentWorkers:
        """Return what the next epoch begins with."""
        if not self.loader.persistent_workers:
            return PersistentWorkers()
        states = {worker: WorkerState(state.random) for worker, state in self._workers.items()}
        return PersistentWorkers(self._seed, states)


class _RestOfSampler:
    """Leaves out the first batches of one epoch. Persistent workers keep it for later ones."""

    def __init__(self, sampler: Any, skipped: int, placeholders: int) -> None:
        self._sampler, self._skipped, self._placeholders = sampler, skipped, placeholders

    def __len__(self) -> int:
        return len(self._sampler)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[object]:
        # No sooner and no later than without this class, since samplers draw random numbers.
        self._indices = iter(self._sampler)
        return self._rest()

    def _rest(self) -> Iterator[object]:
        self.skip()
        count, self._placeholders = self._placeholders, 0
        yield from itertools.chain([None] * count, self._indices)

    def skip(self) -> None:
        count, self._skipped = self._skipped, 0
        deque(itertools.islice(self._indices, count), maxlen=0)
