"""Turns weights as `save_pretrained` wrote them into those that the model has in memory.

transformers saves many models in the layout of their first release: from 4.52 on it renames the
weights of vision-language models, and from 5.0 on it also splits, joins and transposes them.
The rules used here are its own.
"""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Collection
from typing import Any

Weights = dict[str, Any]


def may_differ(model: Any) -> bool:
    """Whether this transformers model may be saved in another layout than it has."""
    return bool(_transforms(model) or getattr(model, "_checkpoint_conversion_mapping", None))


def convert(model: Any, saved: Weights) -> Weights:
    """Empties `saved`, to free memory. A weight that no rule fits keeps its name."""
    own = model.state_dict()
    if transforms := _transforms(model):
        return _transform(model, own, copy.deepcopy(transforms), saved)
    patterns = model._checkpoint_conversion_mapping
    return {_renamed(name, patterns, own): saved.pop(name) for name in list(saved)}


def _transforms(model: Any) -> list[Any]:
    """Those that the model was loaded with, which are the ones that a save reverts."""
    mappings = sys.modules.get("transformers.conversion_mapping")
    if not mappings:  # Before 5.0.
        return []
    used = getattr(model, "_weight_conversions", None)
    return used or mappings.get_model_conversion_mapping(model, add_legacy=False)


def _transform(model: Any, own: Weights, transforms: list[Any], saved: Weights) -> Weights:
    upstream = sys.modules["transformers.core_model_loading"]
    renamings = [each for each in transforms if isinstance(each, upstream.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, upstream.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    has_own_names = saved.keys() <= own.keys()
    result: Weights = {}
    groups: dict[str, Any] = {}
    for name in sorted(saved, key=upstream.dot_natural_key):  # Expert 2 comes before expert 10.
        target, pattern = upstream.rename_source_key(
            name, renamings, converters, model.base_model_prefix, own
        )
        if target not in own or (has_own_names and target != name):
            result[name] = saved.pop(name)
        elif pattern is None:
            result[target] = saved.pop(name)
        else:
            if target not in groups:
                groups[target] = copy.deepcopy(by_pattern[pattern])
            groups[target].add_tensor(target, name, pattern, saved.pop(name))
    for target, group in groups.items():
        for name, value in group.convert(target, model=model, config=model.config).items():
            result[name] = value[0] if isinstance(value, list) else value
    return result


def _renamed(name: str, patterns: dict[str, str], own: Collection[str]) -> str:
    candidates = (name, *(re.sub(old, new, name) for old, new in patterns.items()))
    return next((candidate for candidate in candidates if candidate in own), name)
