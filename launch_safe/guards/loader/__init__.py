"""The `data` guard for data loaders, and for `Accelerator.save_state` and `load_state`.

Upstream, in every version, saves the RNG state after a loader has read ahead, and none of a
worker's, a sampler's or a stream's. `load_state` puts every loader back at epoch 0, and
`skip_first_batches` reads a stream again from its start.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import records
from launch_safe.checkpoint.layouts.records import position_file
from launch_safe.distributed.group import Group
from launch_safe.distributed.job import say_once
from launch_safe.guards.loader.tracker import Resume, Tracker, torch_loader, trackers
from launch_safe.guards.patching import Call, requires, wraps
from launch_safe.protocol.training import LoaderState, Position
from launch_safe.runtime import digests, session
from launch_safe.runtime.generators import Generators

# For each copy that `skip_first_batches` made of a resumed loader: that loader, and the count.
_copies: weakref.WeakKeyDictionary[Any, tuple[Any, int]] = weakref.WeakKeyDictionary()


@requires(
    "DataLoaderShard.iteration DataLoaderDispatcher.skip_batches DataLoader._iterator",
    "DataLoaderDispatcher._fetch_batches DataLoaderDispatcher.split_batches",
    "skip_first_batches(num_batches)",
)
def follow_loaders(module: Any) -> None:
    from torch.utils.data import _DatasetKind

    _DatasetKind.create_fetcher  # noqa: B018  Workers replace it, where nothing can be undone.

    @wraps(module.DataLoader, "__iter__")
    def _open(call: Call) -> Any:
        tracker = tracker_of(call[0])
        return tracker.open(call[0], call) if tracker else call()

    def _iterate(call: Call) -> Any:
        loader, skip = call[0], 0
        if _copies and loader in _copies and _resume_of(_copies[loader][0]):
            loader, skip = _copies.pop(loader)
        if not (tracker := tracker_of(loader)):
            return call()
        if skip and tracker.resume:
            tracker.resume.skip = skip
        elif tracker.resume and not session.running():
            _drop_if_moved(loader, tracker)
        return tracker.iterate(loader, functools.partial(call.function, loader))

    wraps(module.DataLoaderShard, "__iter__")(_iterate)
    wraps(module.DataLoaderDispatcher, "__iter__")(_iterate)

    @wraps(module, "skip_first_batches")
    def _skip(call: Call) -> Any:
        loader, count = call[0], call["num_batches"]
        if (resume := _resume_of(loader)) and session.running():
            resume.skip = count  # Trainer has its own count, and sets the epoch of what it gets.
            return loader
        copy = call()
        if resume:
            _copies[copy] = loader, count
        if not count and (tracker := tracker_of(loader)):  # It gives the same batches.
            trackers[copy] = trackers[torch_loader(copy)] = tracker
        return copy


def tracker_of(loader: Any) -> Tracker | None:
    return trackers.get(loader) if trackers and isinstance(loader, Hashable) else None


def _resume_of(loader: Any) -> Resume | None:
    return tracker.resume if (tracker := tracker_of(loader)) else None


def _drop_if_moved(loader: Any, tracker: Tracker) -> None:
    """Leave the epoch to a script that has set another one since `load_state`."""
    if tracker.resume and tracker.resume.saved and tracker.resume.saved.epoch != loader.iteration:
        tracker.resume = None


def can_follow(loader: Any) -> bool:
    """Return False for a loader with an iterator of its own, such as torchdata's."""
    from torch.utils.data import DataLoader

    if not isinstance(loader, DataLoader) or not isinstance(loader, Hashable):
        return False
    kind = type(torch_loader(loader))
    is_plain = (kind.__iter__, kind._get_iterator) == (
        DataLoader.__iter__,
        DataLoader._get_iterator,
    )
    is_patched = hasattr(DataLoader.__iter__, "__wrapped__")  # `follow_loaders` may be undone.
    return is_patched and (is_plain or kind.__module__ == "accelerate.data_loader")


@requires("Accelerator._dataloaders Accelerator.prepare_data_loader")
def follow_prepared(module: Any) -> None:
    @wraps(module.Accelerator, "prepare_data_loader")
    def _prepare(call: Call) -> Any:
        loader = call()
        if not session.running() and can_follow(loader):
            Tracker.of(loader)
        return loader


def record(accelerator: Any, folder: Path) -> None:
    """Add this rank's position to a `save_state`."""
    states: list[LoaderState | None] = []
    for loader in accelerator._dataloaders:
        tracker = tracker_of(loader)
        epoch = max(tracker.epochs, key=lambda e: e.batches, default=None) if tracker else None
        states.append(tracker.state(loader, epoch) if tracker else None)
    if any(states):
        position = Position(accelerator.num_processes, Generators(True).capture(), states)
        records.write(folder / position_file(accelerator.process_index), position)


def restore(group: Group, accelerator: Any, checkpoint: Path) -> None:
    """Put the loaders where a `save_state` found them. All ranks call it, after `load_state`."""
    position, is_own = records.read_position(group, checkpoint)

    def report(difference: str | None) -> None:
        if difference:
            say_once(difference_warning(checkpoint, difference), topic=f"batches {checkpoint}")

    for loader, saved in zip(accelerator._dataloaders, position.loaders if position else ()):
        tracker = tracker_of(loader)
        if tracker and saved and saved.length == digests.length(torch_loader(loader).dataset):
            tracker.load(loader, Resume(saved if is_own else order_only(saved), report))


def order_only(saved: LoaderState) -> LoaderState:
    """Keep of another rank's state what gives the order of the samples."""
    return replace(saved, workers={}, seed=None, last_fetch=None)


def difference_warning(checkpoint: object, difference: str) -> str:
    return (
        f"warning: after {checkpoint}, the batches differ from an unbroken run's: {difference}. "
        "The data or the number of loader workers may have changed, or the dataset or the collator "
        "has other state than the generators of `random`, numpy and torch."
    )
