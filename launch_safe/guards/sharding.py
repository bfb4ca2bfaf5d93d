"""Whether a model is split over the ranks, as each library says it.

Then only rank 0 gets all of its weights, and any other writer would save empty tensors.
"""

from __future__ import annotations

import os
from typing import Any


def by_arguments(args: Any) -> bool:
    fsdp = getattr(args, "fsdp", None) or os.environ.get("ACCELERATE_USE_FSDP") == "true"
    plugin = getattr(args, "deepspeed_plugin", None)
    return bool(fsdp) or (plugin is not None and _by_plugin(plugin))


def by_accelerator(accelerator: Any) -> bool:
    kind = accelerator.distributed_type
    return kind in ("FSDP", "MEGATRON_LM") or (
        kind == "DEEPSPEED" and _by_plugin(accelerator.state.deepspeed_plugin)
    )


def by_engine(engine: Any) -> bool:
    return bool(
        engine.zero_optimization_partition_weights()
        or engine.has_moe_layers
        or engine.mp_world_size > 1
        or engine.pipeline_parallelism
    )


def by_transformers(trainer: Any) -> bool:
    """All ranks write such a model, into one folder."""
    return getattr(trainer, "is_distributed_loading_by_transformers", False)


def _by_plugin(plugin: Any) -> bool:
    config = plugin.hf_ds_config
    return config.is_zero3() or config.get_value("tensor_parallel.autotp_size", 0) > 1
