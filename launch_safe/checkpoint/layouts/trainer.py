"""The checkpoints of transformers' Trainer, and the model files of `save_pretrained`."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from launch_safe.checkpoint import layouts
from launch_safe.checkpoint.layouts.base import Layout, LoadRequirements, Role

STATE_FILE = "trainer_state.json"  # written last
WEIGHT_SHARD = re.compile(r"(?:pytorch_)?model-[0-9]{5}-of-[0-9]{5}\.(?:safetensors|bin)")
_OPTIONAL = Role.OPTIONAL | Role.TRAINING_STATE


class TrainerLayout(Layout):
    kind, prefix = "trainer", "checkpoint-"
    files = {
        r"(pytorch_)?model(_fsdp)?(_[0-9]+)?\.(safetensors|bin)(\.index\.json)?": Role.WEIGHTS,
        r"([^/]+/)?adapter_model\.(safetensors|bin)": Role.WEIGHTS,
        r"optimizer[^/]*\.(pt|bin)": Role.OPTIMIZER,
        r"rng_state(_(?P<rank>[0-9]+))?\.pth": Role.RNG | _OPTIONAL,
        r"optimizer\.(pt|bin)|scheduler\.pt|scaler\.pt": Role.OTHER | _OPTIONAL,
        rf"trainer_state\.json|(adapter_)?config\.json|{WEIGHT_SHARD.pattern}": Role.OTHER,
        r"checkpoint-is-incomplete\.txt": Role.INCOMPLETE,  # of `enable_jit_checkpoint`
    }

    def recognizes(self, names: Collection[str]) -> bool:
        return STATE_FILE in names and "random_states_0.pkl" not in names

    def missing(self, names: Collection[str]) -> Iterator[str]:
        has_safetensors = any(name.endswith(".safetensors") for name in names)
        if not has_safetensors and not layouts.with_role(names, Role.WEIGHTS):
            yield "model.safetensors"
        if STATE_FILE not in names:
            yield STATE_FILE
        has_optimizer = layouts.with_role(names, Role.OPTIMIZER)
        by_deepspeed = any(name.startswith("global_step") for name in names)
        if has_optimizer and "scheduler.pt" not in names:
            yield "scheduler.pt"
        if "scheduler.pt" in names and not has_optimizer and not by_deepspeed:
            yield "optimizer.pt"
        if by_deepspeed and "latest" not in names and "latest_universal" not in names:
            yield "latest"

    def lost_state(self, names: Collection[str], job: LoadRequirements) -> str | None:
        by_deepspeed = job.deepspeed and any(name.endswith("_states.pt") for name in names)
        has_optimizer = layouts.with_role(names, Role.OPTIMIZER) and "scheduler.pt" in names
        if job.layout is not self or by_deepspeed or has_optimizer:
            return None
        return "has no optimizer state for this job, so the optimizer and the schedule start again"
