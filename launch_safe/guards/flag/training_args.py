"""The flag in `TrainingArguments`."""

from __future__ import annotations

import os
from typing import Any

from launch_safe.guards import sharding
from launch_safe.guards.flag import node_flag
from launch_safe.guards.patching import Wrapper, wraps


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
        value = node_flag.settle("save_on_each_node", asked, folder, sharding.by_arguments(args))
    changes = value != bool(args.save_on_each_node)
    node_flag.apply(args, asked, value)
    # transformers copies a true flag into DeepSpeed's config, and never clears it.
    if changes and (config := getattr(args, "hf_deepspeed_config", None)):
        config.config.setdefault("checkpoint", {})["use_node_local_storage"] = value
