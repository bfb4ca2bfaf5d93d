"""Patches to `transformers.training_args`."""

from __future__ import annotations

import os
from typing import Any

from launch_safe.guards import blocks, node_flag
from launch_safe.guards.patching import Wrapper, bind, wraps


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
        node_flag.apply(args, bool(args.save_on_each_node), bool(args.save_on_each_node))
        settle(args)
        return result


def settle(args: Any, keep: bool = False) -> None:
    """Fit the flag to the disk, or with `keep` go back to the script's value."""
    asked = value = node_flag.asked_for(args)
    if args.output_dir is not None and not keep:
        folder = os.path.expanduser(args.output_dir)
        value = node_flag.settle("save_on_each_node", asked, folder, is_sharded(args))
    changes = value != bool(args.save_on_each_node)
    node_flag.apply(args, asked, value)
    # transformers copies a true flag into DeepSpeed's config, and never clears it.
    if changes and (config := getattr(args, "hf_deepspeed_config", None)):
        config.config.setdefault("checkpoint", {})["use_node_local_storage"] = value


def is_sharded(args: Any) -> bool:
    plugin = getattr(args, "deepspeed_plugin", None)
    zero3 = plugin is not None and node_flag.splits_model(plugin)
    fsdp = getattr(args, "fsdp", None) or os.environ.get("ACCELERATE_USE_FSDP") == "true"
    return bool(zero3 or fsdp)
