"""Works out how a training goes on when its ranks or batch settings change. Pure functions."""

from __future__ import annotations

from dataclasses import dataclass

from launch_safe.protocol.training import Batching
from launch_safe.util.messages import counted


@dataclass(frozen=True)
class Start:
    batches: int  # to skip in the epoch, in the new batches
    repeated: int  # samples that are trained a second time


def held_accumulation(saved: Batching, now: Batching) -> int | None:
    """Return the accumulation that keeps the samples per step. None if it is not ours to choose."""
    if now.asked != saved.asked or saved.per_step % now.samples:
        return None
    return saved.per_step // now.samples


def start(saved: Batching, batches: int, now: Batching) -> Start:
    """Convert a place in the epoch. It rounds down, so that no sample is left out."""
    samples = batches * saved.samples
    count = samples // now.samples
    if now.per_step != saved.per_step:  # Trainer counts its steps from the epoch's start.
        count -= count % now.accumulation
    return Start(count, samples - count * now.samples)


def describe(saved: Batching, now: Batching, repeated: int) -> str | None:
    """Say what changes. Return None if nothing does."""
    ranks = f"was saved by {counted(saved.ranks, 'rank')}"
    if now.ranks != saved.ranks:
        ranks += f" and is resumed on {now.ranks}"
    again = f" {counted(repeated, 'sample')} of this epoch will be trained again."
    again = again if repeated else ""
    if now.per_step != saved.per_step:
        cause = "The batch settings have changed"
        if now.asked == saved.asked:
            cause = f"With {now.samples} samples in a batch, no accumulation gives {saved.per_step}"
            cause = cause if saved.per_step % now.samples else "The `resize` guard is off"
        return (
            f"{ranks}. {cause}, so each step has {now.per_step} samples in place of "
            f"{saved.per_step}, and the learning rate is not scaled.{again}"
        )
    if now.ranks == saved.ranks and now.accumulation == now.asked[1]:
        return None
    return (
        f"{ranks}: gradient_accumulation_steps is {now.accumulation}, so each step keeps its "
        f"{now.per_step} samples.{again}"
    )
