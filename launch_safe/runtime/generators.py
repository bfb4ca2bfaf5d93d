"""Captures and restores the random number generators that data loading may use.

Those are the global ones of `random`, numpy and torch, and any that a dataset, a collator or a
sampler refers to. Such a one is named by its kind and its path: `torch collator.generator`.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import itertools
import logging
import os
import random
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from launch_safe.protocol.training import States

_DEEPEST, _MOST_OBJECTS, _LONGEST = 5, 2000, 64
_OPAQUE = (types.ModuleType, type, logging.Logger, torch.nn.Module, torch.Tensor)
_ENTRY_POINTS = ("__call__", "__getitem__", "__iter__")
_KINDS = {
    "torch": torch.Generator,
    "python": random.Random,
    "numpy": np.random.RandomState,
    "numpy-generator": np.random.Generator,
}
_GLOBAL = {"torch": torch.default_generator, "python": random, "numpy": np.random}
_OWNER = "_generator_pid"  # transformers' collators seed anew in any other process
_NUMBER = "number"  # the kind of an attribute that decides an order, though it is no generator


class Generators:
    """Those that can be reached from some objects. It runs no code of theirs to find them."""

    def __init__(self, with_global: bool, **roots: object) -> None:
        self._roots, self._global = roots, _GLOBAL if with_global else {}
        self.search()

    def search(self) -> None:
        """Look again: transformers' collators make their generator at the first batch."""
        slots = (
            (path, holder, key, _kind(holder[key])) for path, holder, key in _slots(self._roots)
        )
        self._found = [slot for slot in slots if slot[-1]]

    def capture(self) -> States:
        return encoded(self.copy_states())

    def copy_states(self) -> States:
        """Return them as their libraries give them, which is cheap enough for every batch."""
        states = {kind: _copy_state(kind, each) for kind, each in self._global.items()}
        for path, holder, key, kind in self._found:
            if kind and _kind(value := holder.get(key)) == kind:
                states[f"{kind} {path}"] = _copy_state(kind, value)
        return states

    def restore(self, states: States) -> None:
        """Set those that it has. `states` may have been through JSON."""
        slots = {path: (holder, key) for path, holder, key in _slots(self._roots)}
        for name, state in states.items():
            kind, _, path = name.partition(" ")
            if not path and kind in self._global:
                set_state(kind, self._global[kind], state)
            elif path in slots:
                holder, key = slots[path]
                if kind == _NUMBER:
                    holder[key] = state
                    continue
                if holder.get(key) is None:
                    holder[key] = _new(kind, state)
                if _kind(holder[key]) == kind:
                    set_state(kind, holder[key], state)
                if _OWNER in holder:
                    holder[_OWNER] = os.getpid()
        self.search()


def capture_all() -> States:
    """Return the global generators' states, and that of this rank's GPU."""
    states = Generators(True).capture()
    if torch.cuda.is_initialized():
        states["cuda"] = _plain(torch.cuda.get_rng_state())
    return states


def encoded(states: States) -> States:
    """Return states that `==` compares and JSON holds."""
    return {name: _plain(state) for name, state in states.items()}


def state_of(kind: str, generator: Any) -> object:
    return _plain(_copy_state(kind, generator))


def _copy_state(kind: str, generator: Any) -> object:
    if kind == "torch":
        return generator.get_state()
    if kind == "python":
        return generator.getstate()
    if kind == "numpy":
        return generator.get_state(legacy=False)
    return generator if kind == _NUMBER else generator.bit_generator.state


def set_state(kind: str, generator: Any, state: Any) -> None:
    if kind == "torch":
        generator.set_state(torch.tensor(bytearray(base64.b64decode(state)), dtype=torch.uint8))
    elif kind == "python":
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif kind == "numpy":
        generator.set_state(state)
    elif state["bit_generator"] == type(generator.bit_generator).__name__:
        generator.bit_generator.state = state


def _plain(state: object) -> object:
    if isinstance(state, dict):
        return encoded(state)
    if isinstance(state, torch.Tensor):
        return base64.b64encode(state.numpy()).decode()
    return state.tolist() if isinstance(state, (np.ndarray, np.generic)) else state


def _new(kind: str, state: Any) -> object:
    if kind == "numpy-generator":
        return np.random.Generator(getattr(np.random, state["bit_generator"])())
    return _KINDS[kind]()


def _kind(value: Any) -> str | None:
    if type(value) is int:
        return _NUMBER
    kind = next((name for name, each in _KINDS.items() if issubclass(type(value), each)), None)
    is_foreign = kind == "torch" and value.device.type != "cpu"
    return None if is_foreign or type(value) is random.SystemRandom else kind


def _slots(roots: dict[str, object]) -> Iterator[tuple[str, dict[Any, Any], object]]:
    """Yield the path, the holder and the key of each place that has a generator, or may get one."""
    queue: deque[tuple[str, dict[Any, Any], int]] = deque([("", roots, 0)])
    seen: dict[int, object] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        prefix, holder, depth = queue.popleft()
        for key, value in list(holder.items()):
            if type(value) is int:
                if depth == 1 and _decides_order(roots[prefix[:-1]], key):
                    yield f"{prefix}{key}", holder, key
            elif value is None:
                yield f"{prefix}{key}", holder, key
            elif id(value) not in seen and type(value) not in (str, bytes, float, bool):
                seen[id(value)] = value
                if _kind(value):
                    yield f"{prefix}{key}", holder, key
                elif depth < _DEEPEST:
                    queue.extend((f"{prefix}{key}.", each, depth + 1) for each in _members(value))


def _decides_order(owner: object, attribute: object) -> bool:
    # Trainer gives this sampler the batch size times the accumulation, which a resize changes.
    is_group_size = attribute == "batch_size" and type(owner).__name__ == "LengthGroupedSampler"
    return attribute == "epoch" or is_group_size


def _members(value: Any) -> Iterator[dict[Any, Any]]:
    kind = type(value)
    if kind is dict:
        if len(value) <= _LONGEST and all(type(key) in (str, int) for key in value):
            yield value
    elif kind in (list, tuple):
        yield dict(enumerate(itertools.islice(value, _LONGEST // 8)))
    elif kind is types.FunctionType:
        yield {n: value.__globals__[n] for n in value.__code__.co_names if n in value.__globals__}
        with contextlib.suppress(ValueError):  # A cell is still empty.
            cells = (cell.cell_contents for cell in value.__closure__ or ())
            yield dict(zip(value.__code__.co_freevars, cells))
    elif kind is types.MethodType:
        yield {"self": value.__self__, "function": value.__func__}
    elif kind is functools.partial:
        yield {"function": value.func, **dict(enumerate(value.args)), **value.keywords}
    elif not issubclass(kind, _OPAQUE):
        with contextlib.suppress(AttributeError):
            yield object.__getattribute__(value, "__dict__")
        yield {name: vars(kind)[name] for name in _ENTRY_POINTS if name in vars(kind)}
