"""Patches to `transformers.training_args`."""

from __future__ import annotations

import os
import weakref
from typing import Any

from launch_safe.guards import blocks, node_flag
from launch_safe.guards.patching import Wrapper, bind, wraps

# For each TrainingArguments, by id: what the script asked for, and what we set. It is kept
# apart from the object, which upstream pickles and prints.
_flags: dict[int, tuple[bool, bool]] = {}


def order_blocks(module: Any) -> None:
    @wraps(module.TrainingArguments, "main_process_first")
    def _block(original: Wrapper, args: Any, *rest: Any, **kwargs: Any) -> Any:
        local = bind(original, args, *rest, **kwargs).arguments["local"]
        return blocks.ordered(
            lambda: original(args, *rest, **kwargs), args.distributed_state, bool(local)
        )


def fit_flag(module: Any) -> None:
    @wraps(module.TrainingArguments, "__post_init__")
    def _post_init(original: Wrapper, args: Any) -> None:
        original(args)
        settle(args)

    @wraps(module.TrainingArguments, "set_save")
    def _set_save(original: Wrapper, args: Any, *rest: Any, **kwargs: Any) -> Any:
        result = original(args, *rest, **kwargs)
        _flags.pop(id(args), None)
        settle(args)
        return result


def asked_for(args: Any) -> bool:
    """The script's own `save_on_each_node`, also if it has set the field since we did."""
    now = bool(args.save_on_each_node)
    asked, ours = _flags.get(id(args), (now, now))
    return asked if now == ours else now


def settle(args: Any, keep: bool = False) -> None:
    """Fit the flag to the disk, or with `keep` go back to the script's value."""
    asked = value = asked_for(args)
    if args.output_dir is not None and not keep:
        folder = os.path.expanduser(args.output_dir)
        value = node_flag.settle("save_on_each_node", asked, folder, is_sharded(args))
    if id(args) not in _flags:
        weakref.finalize(args, _flags.pop, id(args), None)
    _flags[id(args)] = asked, value
    if value != bool(args.save_on_each_node):
        args.save_on_each_node = value
        # transformers copies a true flag into DeepSpeed's config, and never clears it.
        if config := getattr(args, "hf_deepspeed_config", None):
            config.config.setdefault("checkpoint", {})["use_node_local_storage"] = value


def is_sharded(args: Any) -> bool:
    plugin = getattr(args, "deepspeed_plugin", None)
    zero3 = plugin is not None and plugin.hf_ds_config.is_zero3()
    fsdp = getattr(args, "fsdp", None) or os.environ.get("ACCELERATE_USE_FSDP") == "true"
    return bool(zero3 or fsdp)
