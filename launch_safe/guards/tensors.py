"""Finds the part of each weight, and of its optimizer state, that this rank holds.

A part is a range of the flattened parameter, so it has the same meaning under any sharding.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

WEIGHT, MASTER = "weight", "fp32 copy"
REPLICATING = torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel
_WRAPPERS = re.compile(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")


@dataclass(frozen=True)
class Part:
    name: str  # of the parameter
    size: int  # of the whole parameter
    start: int
    length: int
    values: Mapping[str, Any]  # `WEIGHT` alone, or the optimizer's state
    is_split: bool
    is_trained: bool = True

    @property
    def is_weight(self) -> bool:
        return WEIGHT in self.values


def parts(model: Any, optimizer: Any, engine: Any) -> Iterator[Part]:
    """Yield them in the model's order. `engine` is DeepSpeed's, or None."""
    optimizer = engine.optimizer if engine else optimizer
    states = getattr(optimizer, "state", None) or {}
    names = {weight: _WRAPPERS.sub("", name) for name, weight in model.named_parameters()}
    never_saved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    flattened = set[Any]()
    for prefix, module in model.named_modules():
        if (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is not None:
            flattened.update((flat, *(flat._params or ())))
            yield from _of_fsdp1(f"{prefix}." if prefix else "", flat, states)
    for weight, name in names.items():
        if weight in flattened or weight.is_meta or not (held := _range(weight)):
            continue
        size, start, local = held
        is_trained = weight.requires_grad and name not in never_saved
        about = name, size, start, max(min(local.numel(), size - start), 0)
        is_split = local is not weight
        yield Part(
            *about, {WEIGHT: local}, is_split, is_trained and ".original_module." not in name
        )
        if not engine or not engine.zero_optimization():
            state = {k: getattr(v, "_local_tensor", v) for k, v in states.get(weight, {}).items()}
            yield Part(*about, state, is_split)
    if engine and engine.zero_optimization() and not getattr(optimizer, "swap_optimizer", False):
        yield from _of_zero(optimizer, names)


def _range(weight: Any) -> tuple[int, int, Any] | None:
    """Return its size, where this rank's part starts, and that part. None if it is no range."""
    if hasattr(weight, "ds_tensor"):  # ZeRO-3
        local = weight.ds_tensor
        rank = torch.distributed.get_rank(weight.ds_process_group)
        is_here = local.numel() == local.ds_numel  # and not on NVMe
        return (weight.ds_numel, rank * local.numel(), local) if is_here else None
    if not hasattr(weight, "_local_tensor"):
        return weight.numel(), 0, weight
    splits = [n for n, each in enumerate(weight.placements) if not each.is_replicate()]  # FSDP2
    if not splits:
        return weight.numel(), 0, weight._local_tensor
    placement, mesh = weight.placements[splits[0]], weight.device_mesh
    if len(splits) > 1 or type(placement).__name__ != "Shard" or placement.dim:
        return None
    rows = math.ceil(len(weight) / mesh.size(splits[0])) * mesh.get_local_rank(splits[0])
    return weight.numel(), rows * math.prod(weight.shape[1:]), weight._local_tensor


def _narrowed(state: Mapping[str, Any], flat: Any, offset: int, length: int) -> dict[str, Any]:
    """Cut one parameter's part from the state of a flat one."""
    return {
        key: value[offset : offset + length] if _is_like(value, flat) else value
        for key, value in state.items()
    }


def _is_like(value: Any, flat: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == flat.shape


def _of_fsdp1(prefix: str, flat: Any, states: Mapping[Any, Any]) -> Iterator[Part]:
    shard, originals = getattr(flat, "_local_shard", flat), flat._params or itertools.repeat(None)
    for name, size, held, weight in zip(
        flat._fqns, flat._numels, flat._shard_param_infos, originals
    ):
        if held.in_shard:
            offset, length = held.offset_in_shard, held.numel_in_shard
            about = _WRAPPERS.sub("", prefix + name), size, held.intra_param_start_idx, length
            is_trained = (flat if weight is None else weight).requires_grad
            yield Part(*about, {WEIGHT: shard[offset : offset + length]}, True, is_trained)
            if weight is None:
                yield Part(*about, _narrowed(states.get(flat, {}), shard, offset, length), True)
            else:
                yield Part(*about, states.get(weight, {}), True)


def _of_zero(zero: Any, names: Mapping[Any, str]) -> Iterator[Part]:
    def state_of(flat: Any) -> dict[str, Any]:
        holders = filter(None, (zero.optimizer, getattr(zero, "backup_optimizer", None)))
        found = (holder.state.get(flat) for holder in holders)
        return {MASTER: flat, **next(filter(None, found), {})}

    if hasattr(zero, "fp32_partitioned_groups_flat"):  # stage 3
        for weights, flat in zip(zero.fp16_groups, zero.fp32_partitioned_groups_flat):
            state, offset = state_of(flat), 0
            for weight in weights:
                each, size = weight.partition_numel(), weight.ds_numel
                start = each * torch.distributed.get_rank(weight.ds_process_group)
                length = max(min(each, size - start), 0)
                values = _narrowed(state, flat, offset, length)
                yield Part(names[weight], size, start, length, values, True)
                offset += each
        return
    groups = getattr(zero, "bit16_groups", None) or zero.bf16_groups
    flats = getattr(zero, "single_partition_of_fp32_groups", None)
    for weights, flat in zip(groups, flats or zero.fp32_groups_flat_partition):
        state = state_of(flat)
        for weight in weights:
            if mapping := getattr(weight, "_hp_mapping", None):
                held, offset = mapping.lp_fragment_address, mapping.hp_fragment_address.start
                values = _narrowed(state, flat, offset, held.numel)
                yield Part(names[weight], weight.numel(), held.start, held.numel, values, True)
