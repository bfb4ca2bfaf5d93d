"""Runs in a data loader's workers: each sends its state along with every batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from launch_safe.guards.loader.streams import Stream
from launch_safe.protocol.training import States, WorkerState
from launch_safe.runtime.generators import Generators


class Fetched(NamedTuple):
    """A named tuple, since torch pins the tensors in one."""

    batch: object
    worker: int
    state: WorkerState | None  # None for a placeholder


@dataclass
class WorkerInit:
    """Stands in for the loader's `worker_init_fn`."""

    own: Callable[[int], None] | None
    saved: dict[int, WorkerState]
    # torch always begins with worker 0. Those before this one first send a placeholder.
    first: int

    def __call__(self, worker: int) -> None:
        if self.own:
            self.own(worker)
        kinds, fetcher = torch.utils.data._DatasetKind, _Fetcher(worker, self)
        create = kinds.create_fetcher

        def create_fetcher(kind: int, dataset: Any, auto: bool, collate: Any, *rest: Any) -> Any:
            if dataset is not torch.utils.data.get_worker_info().dataset:  # A loader of its own.
                return create(kind, dataset, auto, collate, *rest)
            fetcher.begin(dataset, collate)
            fetcher.upstream = create(kind, dataset, auto, collate, *rest)
            return fetcher

        kinds.create_fetcher = create_fetcher


class _Fetcher:
    upstream: Any

    def __init__(self, worker: int, init: WorkerInit) -> None:
        self._worker, self._saved = worker, init.saved.get(worker)
        self._owes_placeholder, self._initial = worker < init.first, States()

    def begin(self, dataset: Any, collate: Any) -> None:
        """Begin an epoch. A persistent worker has several."""
        self._generators = Generators(True, dataset=dataset, collator=collate)
        self._stream, self._is_first = Stream(dataset), True
        self._initial = self._initial or self._generators.capture()
        if self._saved:
            self._generators.restore(self._saved.random)
            self._stream.seek(self._saved.stream)

    def fetch(self, index: object) -> Fetched:
        if self._owes_placeholder:
            self._owes_placeholder = False
            return Fetched(None, self._worker, None)
        try:
            batch = self.upstream.fetch(index)
        finally:
            if self._saved and self._saved.stream:
                self._stream.forget()
            self._saved = None
        if self._is_first:
            self._is_first = False
            self._generators.search()
        now = self._generators.capture()
        changed = {name: state for name, state in now.items() if state != self._initial.get(name)}
        return Fetched(batch, self._worker, WorkerState(changed, self._stream.state()))
