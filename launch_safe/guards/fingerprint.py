"""Samples a few values of every tensor, and compares them with those of a save."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterable
from typing import Any

import torch

from launch_safe.guards.tensors import MASTER, WEIGHT, Part
from launch_safe.protocol.training import Comparison, Sample, Samples

_COUNT = 8
_GOLDEN = (math.sqrt(5) - 1) / 2  # Even steps would fall into one column of a matrix.
_CASTS = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN = (torch.Tensor, torch.nn.Parameter)


@functools.lru_cache(1024)
def _places(size: int) -> list[int]:
    if size <= _COUNT:
        return list(range(size))
    return sorted(int(size * ((n + 0.5) * _GOLDEN % 1)) for n in range(_COUNT))


@functools.lru_cache(1024)
def _held(size: int, start: int, length: int, device: object) -> tuple[int, Any, int]:
    """Return the places within a part as its index, and how many lie before and after it."""
    places = _places(size)
    first, last = bisect.bisect_left(places, start), bisect.bisect_left(places, start + length)
    index = torch.tensor([p - start for p in places[first:last]], device=device)
    return first, index if last > first else None, len(places) - last


def _sample(part: Part, key: str, value: Any) -> Sample | None:
    """Return None for a value that has no fixed meaning: a quantised one, or a shard's own."""
    if type(value) in (int, float) or (type(value) in _PLAIN and key != WEIGHT and not value.dim()):
        is_first = part.start <= _places(part.size)[0] < part.start + part.length
        return Sample(1, "number", [float(value) if is_first else None])  # such as Adam's step
    if type(value) not in _PLAIN or value.is_sparse or value.is_complex():
        return None
    if (key == WEIGHT or value.is_floating_point()) and value.dtype not in (*_CASTS, torch.float64):
        return None
    size, start, length = part.size, part.start, part.length
    if key != WEIGHT and value.numel() != length:
        if part.is_split:
            return None
        size = length = value.numel()
    before, index, after = _held(size, start, length, value.device)
    found = [] if index is None else value.take(index).tolist()
    return Sample(size, str(value.dtype), [None] * before + found + [None] * after)


@torch.no_grad()  # type: ignore[untyped-decorator]
def samples(parts: Iterable[Part]) -> Samples:
    found: Samples = {}
    for part in parts:
        for key, value in part.values.items() if part.length else ():
            sample = _sample(part, key, value)
            if sample and sample.values.count(None) < len(sample.values):
                found.setdefault(part.name, {})[str(key)] = sample
    return found


def merged(shares: Iterable[Samples]) -> Samples:
    """Join the ranks' samples. Leave out tensors whose name means another on each rank."""
    whole: Samples = {}
    unclear = set[str]()
    for share in shares:
        for name, by_key in share.items():
            for key, new in by_key.items():
                if (old := whole.setdefault(name, {}).setdefault(key, new)) is new:
                    continue
                if old.size != new.size or not all(_equal(*pair) for pair in _pairs(old, new)):
                    unclear.add(name)
                values = [b if a is None else a for a, b in zip(old.values, new.values)]
                whole[name][key] = Sample(old.size, old.dtype, values)
    return {name: by_key for name, by_key in whole.items() if name not in unclear}


@torch.no_grad()  # type: ignore[untyped-decorator]
def compare(saved: Samples, parts: Iterable[Part]) -> Comparison:
    """Name the parameters whose weight or optimizer state is not the saved one."""
    found = Comparison()
    for part in parts:
        if not part.length or not (by_key := saved.get(part.name)):
            continue
        kind = "optimizer" if not part.is_weight else "weights" if part.is_trained else "frozen"
        for key, old in by_key.items():
            if (key == WEIGHT) != part.is_weight:
                continue
            if key not in part.values:
                is_same = key == MASTER
            elif (new := _sample(part, key, part.values[key])) and new.size == old.size:
                is_same = _matches(old, new, is_loose=kind == "frozen" or new.dtype != old.dtype)
            else:
                continue
            if kind not in found.compared:
                found.compared.append(kind)
            if not is_same and part.name not in (names := getattr(found, kind))[-1:]:
                names.append(part.name)
    return found


def _pairs(old: Sample, new: Sample) -> list[tuple[float, float]]:
    return [(a, b) for a, b in zip(old.values, new.values) if a is not None and b is not None]


def _equal(old: float, new: float) -> bool:
    return old == new or (math.isnan(old) and math.isnan(new))


def _matches(old: Sample, new: Sample, is_loose: bool) -> bool:
    """Allow a cast, and no other change: a fine-tuning moves weights by less than bf16 shows."""
    if old.values == new.values or all(_equal(*pair) for pair in _pairs(old, new)):
        return True
    before, after = torch.tensor(_pairs(old, new), dtype=torch.float64).unbind(1)
    if is_loose:
        return torch.allclose(before, after, rtol=2**-7, atol=2**-24, equal_nan=True)
    return any(torch.equal(before.to(dtype).double(), after) for dtype in _CASTS)
