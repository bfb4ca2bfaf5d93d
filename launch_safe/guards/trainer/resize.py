"""Changes Trainer's accumulation for another number of ranks, and its last step for another batch.

Upstream, in every version, divides the saved step by the new steps per epoch. So it skips or
repeats data, and trains with another global batch, in silence.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from launch_safe.guards.loader import tracker
from launch_safe.guards.patching import shadowed
from launch_safe.protocol.training import Batching

# The samplers whose order does not depend on the number of ranks.
_STEADY = "SeedableRandomSampler SequentialSampler LengthGroupedSampler DistributedSampler".split()


def batching_of(trainer: Any, asked: tuple[int, int], batch: int | None = None) -> Batching:
    args, batch = trainer.args, batch or trainer._train_batch_size
    accumulation, readers = args.gradient_accumulation_steps, args.world_size
    if trainer.accelerator.split_batches:
        readers = 1
    elif hasattr(trainer, "get_total_train_batch_size"):  # It knows which ranks share a batch.
        total = trainer.get_total_train_batch_size(args)
        readers = max(total // trainer._train_batch_size // accumulation, 1)
    return Batching(args.world_size, batch, batch * readers, accumulation, asked)


@contextlib.contextmanager
def accumulating(trainer: Any, steps: int, per_step: int) -> Iterator[None]:
    """Set the accumulation wherever Trainer has put it."""
    accelerator = trainer.accelerator
    before = accelerator.gradient_accumulation_steps
    loop = inspect.unwrap(type(trainer)._inner_training_loop)
    if "accumulate" in loop.__code__.co_names:  # Up to 4.45, Accelerate scales the loss.
        accelerator.gradient_accumulation_steps = steps
    if trainer.is_deepspeed_enabled:
        plugin = accelerator.state.deepspeed_plugin
        plugin.deepspeed_config.update(gradient_accumulation_steps=steps, train_batch_size=per_step)
        # A config with a fixed global batch did not fit the new count, and now it does.
        found = getattr(plugin.hf_ds_config, "mismatches", [])
        found[:] = [text for text in found if f"train_batch_size={per_step} vs" not in text]
    try:
        with shadowed(trainer.args, gradient_accumulation_steps=steps):
            yield
    finally:
        accelerator.gradient_accumulation_steps = before


def has_known_order(loader: Any) -> bool:
    """Return whether the epoch's number and the generators alone give an epoch's samples."""
    data = tracker.torch_loader(loader).dataset
    if isinstance(data, torch.utils.data.IterableDataset):
        return type(data).__module__.startswith("datasets.")
    return type(tracker.samplers(loader)[-1]).__name__ in (*_STEADY, "RandomSampler")


def keeps_order(loader: Any, saved: Batching, now: Batching) -> bool:
    """Return whether the loader gives an epoch's samples in the same order with both."""
    base = tracker.torch_loader(loader)
    if isinstance(base.dataset, torch.utils.data.IterableDataset):
        reads_all = type(base.dataset).__name__ == "IterableDatasetShard" or saved.ranks == 1
        is_one_stream = tracker.is_dispatcher(loader) or reads_all or now.ranks == saved.ranks
        in_turns = tracker.is_dispatcher(loader) and saved.batch == now.batch
        return is_one_stream and (in_turns or base.num_workers < 2)
    name = type(tracker.samplers(loader)[-1]).__name__
    if name == "RandomSampler":  # Accelerate gives it a generator only on several ranks.
        return (saved.ranks > 1) == (now.ranks > 1)
    return name in _STEADY
