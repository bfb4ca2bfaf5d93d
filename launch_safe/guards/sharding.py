"""Tells whether a model is split over the ranks, by what each library says.

Then only rank 0 gets all of its weights, and any other writer would save empty tensors.
"""

from __future__ import annotations

import os
from typing import Any

from launch_safe.checkpoint import layouts
from launch_safe.checkpoint.layouts.base import Layout, LoadRequirements
from launch_safe.protocol import variables
from launch_safe.runtime import context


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
    """Return whether transformers has split it. All ranks write such a model, into one folder."""
    return getattr(trainer, "is_distributed_loading_by_transformers", False)


def engine_of(trainer: Any) -> str | None:
    """Name what has split the model, if that has happened yet. Then a save needs all ranks."""
    if trainer.is_deepspeed_enabled:
        split = getattr(trainer, "deepspeed", None) and by_accelerator(trainer.accelerator)
        return "DeepSpeed's ZeRO-3 or tensor parallelism" if split else None
    if trainer.is_fsdp_enabled:
        split = is_in_fsdp(trainer.model) and _fsdp1_strategy(trainer.model) != "NO_SHARD"
        return "FSDP" if split else None
    return "a DistributedConfig" if by_transformers(trainer) else None


def is_in_fsdp(model: Any) -> bool:
    """Return whether it is wrapped, which Trainer does at its first training or evaluation."""
    return any(hasattr(part, "_is_fsdp_managed_module") for part in model.modules())


def parameter_count(model: Any) -> int:
    """Count the whole model's. ZeRO-3 empties its parameters, and FSDP1 shows one shard."""
    count = sum(getattr(weight, "ds_numel", weight.numel()) for weight in model.parameters())
    if _fsdp1_strategy(model) in (None, "NO_SHARD"):
        return count
    return count * model.world_size


def _fsdp1_strategy(model: Any) -> str | None:
    return getattr(getattr(model, "sharding_strategy", None), "name", None)


def _by_plugin(plugin: Any) -> bool:
    config = plugin.hf_ds_config
    return config.is_zero3() or config.get_value("tensor_parallel.autotp_size", 0) > 1


def load_requirements(
    layout: Layout, ranks: int, accelerator: Any, with_optimizer: bool = True
) -> LoadRequirements:
    plugin = getattr(accelerator.state, "deepspeed_plugin", None)
    config = plugin.deepspeed_config if plugin else {}
    zero = config.get("zero_optimization", {})
    is_universal = config.get("checkpoint", {}).get("load_universal")
    split_model = config.get("tensor_parallel", {}).get("autotp_size", 0) > 1
    fixed = bool(zero.get("stage") and with_optimizer and not is_universal and not split_model)
    run, verify = context.run_id(), context.checksums()
    by_trainer = layout is layouts.TRAINER
    converts, resizes = (by_trainer and variables.guard_is_on(name) for name in ("resize", "data"))
    return LoadRequirements(layout, ranks, run, fixed, bool(plugin), verify, converts, resizes)
