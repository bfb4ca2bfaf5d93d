"""Follows one data loader through its epochs, so that a save can say where it is."""

from __future__ import annotations

import contextlib
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from launch_safe.guards.loader.fetching import Fetcher, PersistentWorkers
from launch_safe.guards.loader.seeking import Seeker
from launch_safe.guards.patching import shadowed
from launch_safe.protocol.training import LoaderState, States
from launch_safe.runtime import context, digests, session
from launch_safe.runtime.generators import Generators

# By loader. Accelerate's and the torch loader within it have the same one.
trackers: weakref.WeakKeyDictionary[Any, Tracker] = weakref.WeakKeyDictionary()


@dataclass
class Resume:
    """How a loader's next epoch is to begin."""

    saved: LoaderState | None  # None: it only skips, as upstream would
    report: Callable[[str | None], None]  # gets how the batches differ, or None
    skip: int = 0  # as the training loop asks of `skip_first_batches`


@dataclass
class Epoch:
    """One iteration over a loader."""

    fetcher: Fetcher
    number: int
    start: States
    batches: int = 0
    has_ended: bool = False  # its last batch has been given out


def torch_loader(loader: Any) -> Any:
    return vars(loader).get("base_dataloader", loader)


def is_dispatcher(loader: Any) -> bool:
    """Return whether rank 0 reads for all ranks, as Accelerate has it do for streams."""
    return hasattr(type(loader), "_fetch_batches")


def is_prepared(loader: Any) -> bool:
    return "iteration" in vars(loader)


def samplers(loader: Any) -> list[Any]:
    """List a loader's samplers, from the outermost to the one that gives the order."""
    base = torch_loader(loader)
    found = [base.sampler if base.batch_sampler is None else base.batch_sampler]
    while True:
        members = getattr(found[-1], "__dict__", {})
        inner = members.get("batch_sampler", members.get("sampler"))
        if inner is None or any(inner is each for each in found):
            return found
        found.append(inner)


def _generators(loader: Any, with_global: bool) -> Generators:
    """Name them alike on any number of ranks, though Accelerate wraps the samplers of several."""
    base = torch_loader(loader)
    ordering = {f"sampler{n or ''}": each for n, each in enumerate(reversed(samplers(loader)))}
    reading = {"dataset": base.dataset, "collator": base.collate_fn}
    return Generators(with_global, **reading, **ordering, seeds=base.generator)


class Tracker:
    """It does not refer to its loader between epochs, so that the loader can be freed."""

    def __init__(self) -> None:
        self.epochs: list[Epoch] = []  # that are being iterated; a callback may peek at a batch
        self.resume: Resume | None = None
        self._persistent = PersistentWorkers()
        self._left: LoaderState | None = None  # of the last epoch, if the loop has left it early
        self._open: Callable[[Callable[[], Iterator[object]]], Fetcher] | None = None

    @classmethod
    def of(cls, loader: Any) -> Tracker:
        if loader not in trackers:
            trackers[loader] = trackers[torch_loader(loader)] = cls()
        return trackers[loader]

    def state(self, loader: Any, epoch: Epoch | None, is_left: bool = False) -> LoaderState:
        """Describe it in `epoch`, or between two. `is_left`: the loop skips the rest of it."""
        if self.resume and self.resume.saved and not epoch:
            return self.resume.saved
        base, number = torch_loader(loader), vars(loader).get("iteration", 0)
        own = _generators(loader, False).capture()
        state = LoaderState(digests.length(base.dataset), base.num_workers, number, 0, own)
        if not epoch and self._left:
            return replace(self._left, random=own)
        if not epoch:
            workers = self._persistent
        elif epoch.has_ended or is_left:
            workers = epoch.fetcher.persistent_workers()
            state = replace(state, epoch=epoch.number + 1, batches=epoch.batches)
        else:
            fetcher, workers = epoch.fetcher, epoch.fetcher.began_with
            state = replace(state, epoch=epoch.number, batches=epoch.batches, start=epoch.start)
            state = replace(state, fetched=fetcher.fetched, last_fetch=fetcher.last_fetch())
        return replace(state, workers=workers.states, seed=workers.seed)

    def load(self, loader: Any, resume: Resume) -> None:
        self.resume = resume
        if saved := resume.saved:
            self._persistent = PersistentWorkers(saved.seed, saved.workers)
            torch_loader(loader)._iterator = None  # Persistent workers take a state as they start.
            _generators(loader, False).restore(saved.random)
            if is_prepared(loader):
                loader.iteration = saved.epoch

    def open(self, loader: Any, create: Callable[[], Iterator[object]]) -> Iterator[object]:
        """Stand in for `__iter__` of the torch loader, which `create` calls."""
        if opener := self._open:
            self._open = None
            return opener(create)
        return self.iterate(loader, lambda: self.open(loader, create))

    def iterate(self, loader: Any, upstream: Callable[[], Iterator[object]]) -> Iterator[object]:
        """Stand in for the outermost `__iter__`."""
        resume, self.resume = self.resume, None
        saved, self._left = resume and resume.saved, None
        if resume and saved and (not saved.start or (saved.is_left and not resume.skip)):
            resume.report(None)
            if 0 < saved.batches <= resume.skip:  # That epoch has no batch left.
                return
            resume = replace(resume, saved=None) if resume.skip else None
        epoch, batches = self._begin(loader, upstream, resume)
        self.epochs.append(epoch)
        is_finalizing = sys.is_finalizing  # By then, modules have lost their names.
        try:
            for batch in batches:
                epoch.batches += 1
                epoch.has_ended = vars(loader).get("end_of_dataloader", False)
                yield batch
            epoch.has_ended = True
            self.epochs.clear()
        finally:
            if not is_finalizing():
                self._end(loader, epoch)

    def _end(self, loader: Any, epoch: Epoch) -> None:
        self.epochs[:] = [each for each in self.epochs if each is not epoch]
        self._persistent = epoch.fetcher.persistent_workers()
        epoch.fetcher.close()
        if not epoch.has_ended and not session.running():
            with contextlib.suppress(Exception):  # It runs wherever a loop is left, or collected.
                self._left = replace(self.state(loader, epoch), is_left=True)

    def _begin(
        self, loader: Any, upstream: Callable[[], Iterator[object]], resume: Resume | None
    ) -> tuple[Epoch, Iterator[object]]:
        saved, skip = (resume.saved, resume.skip) if resume else (None, 0)
        dispatches, per_batch = is_dispatcher(loader), _fetches_per_batch(loader)
        fetcher = Fetcher(torch_loader(loader), self._persistent, per_batch, is_prepared(loader))
        generators, resumed = _generators(loader, True), States()
        if saved and saved.start:
            resumed = fetcher.generators.capture()
            generators.restore(saved.start)
            if saved.batches != skip:
                saved = replace(saved, last_fetch=None)
        epoch = Epoch(fetcher, vars(loader).get("iteration", 0), generators.capture(), skip)
        # A dispatcher pads an epoch's last batch with its first, so it must see that one.
        skips_head = dispatches and skip > 0

        def open_fetcher(create: Callable[[], Iterator[object]]) -> Fetcher:
            difference = None
            if resume and (not dispatches or loader.state.process_index == 0):
                seeker = Seeker(fetcher, create, saved, skip * per_batch, skips_head * per_batch)
                difference = seeker.run(generators)
            else:
                fetcher.open(create)
            if resume:
                fetcher.generators.restore(resumed)
                resume.report(difference)
            # Upstream's broadcast would time out behind a long replay.
            if skips_head and (group := context.all_ranks("resume")):
                group.barrier("find its place in the data")
            return fetcher

        self._open = open_fetcher
        with shadowed(loader, skip_batches=1) if skips_head else contextlib.nullcontext():
            try:
                batches = upstream()
                first = list(itertools.islice(batches, 1))
            finally:
                self._open = None
        return epoch, _chain(first, batches)


def _chain(first: list[object], rest: Iterator[object]) -> Iterator[object]:
    """Unlike itertools', it does not keep the first batch in memory."""
    if first:
        yield first.pop()
        yield from rest


def _fetches_per_batch(loader: Any) -> int:
    if not is_dispatcher(loader) or loader.split_batches or vars(loader).get("submesh_tp"):
        return 1
    return loader.state.num_processes
