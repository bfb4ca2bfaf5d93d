"""Digests of batches and of a dataset's rows, which are the same in every process."""

from __future__ import annotations

import contextlib
import hashlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

_MOST_VALUES = 4096  # of one tensor or list


def digest(value: object) -> str | None:
    """Return None for a value that cannot be read, such as a sparse tensor."""
    with contextlib.suppress(Exception):
        return hashlib.sha256(ascii(_contents(value)).encode()).hexdigest()[:16]
    return None


def _contents(value: Any) -> object:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return tuple(value.shape), _contents(_spread(value.reshape(-1)).tolist())
    if isinstance(value, Mapping):
        return [(key, _contents(value[key])) for key in sorted(value, key=str)]
    if isinstance(value, (list, tuple)):
        some = _spread(value)
        return some if {*map(type, some)} <= {int, float} else list(map(_contents, some))
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return value if isinstance(value, (str, int, float)) else type(value).__name__


def _spread(values: Any) -> Any:
    return values[:: len(values) // _MOST_VALUES + 1]


def length(data: Any) -> int | None:
    with contextlib.suppress(Exception):  # A dataset can be anything.
        return len(data)
    return None


def row_reader(data: Any) -> Callable[[int], object] | None:
    """Return a way to read a row that runs no code of the script's, which could be random."""
    datasets = sys.modules.get("datasets")
    if type(data) in (list, tuple):
        return data.__getitem__
    if type(data) is torch.utils.data.Subset:
        return lambda row: int(data.indices[row])
    if issubclass(type(data), getattr(datasets, "Dataset", ())):

        def read(row: int) -> object:
            if data._indices is not None:
                row = data._indices.fast_slice(row, 1).column(0)[0].as_py()
            return data.data.fast_slice(row, 1).to_pylist()

        return read
    return None
