"""The `checkpoint` and `resume` guards for DeepSpeed's engine.

On node-local storage upstream (0.20) writes `latest` on rank 0's node alone, and refuses to load
unless every rank's optimizer shard is on every node, although each rank reads only its own.
"""

import os
from pathlib import Path
from typing import Any

import torch.distributed as dist

from launch_safe.checkpoint import storage_groups
from launch_safe.guards.patching import Call, requires, wraps
from launch_safe.runtime import context, session
from launch_safe.util import fs
from launch_safe.util.atomic import AtomicWrite


@requires(
    "DeepSpeedEngine.save_checkpoint(save_dir,tag,save_latest)",
    "DeepSpeedEngine.checkpoint_engine DeepSpeedEngine.global_steps",
)
def complete_saves(module: Any) -> None:
    @wraps(module.DeepSpeedEngine, "save_checkpoint")
    def _save(call: Call) -> Any:
        engine, folder, tag, result = call[0], call["save_dir"], call["tag"], call()
        decoupled = getattr(engine.checkpoint_engine, "is_decoupled", bool)()
        if session.current_save():
            if decoupled:  # It would keep writing after the staging has been renamed.
                engine._commit_decoupled_checkpoint()
        elif call["save_latest"] and not decoupled:
            tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
            _write_latest_in_other_groups(Path(folder), tag)
        return result


def _write_latest_in_other_groups(folder: Path, tag: str) -> None:
    job = context.joined_job()
    groups = storage_groups.measure(job, folder) if job and job.config.nodes > 1 else None
    if not job or not groups or groups.count == 1:
        return
    if job.leads_node and 0 != groups.of_node[job.config.node] == job.config.node:
        with AtomicWrite(folder / "latest", fs.move_file) as temporary:
            fs.write(Path(temporary), tag)
    dist.barrier()


@requires(
    "DeepSpeedEngine.loaded_checkpoint_dp_world_size DeepSpeedEngine.zero_elastic_checkpoint",
    "DeepSpeedEngine.mpu",
)
def load_own_shard(module: Any) -> None:
    engine_class = module.DeepSpeedEngine
    shard_names = engine_class._get_mp_rank_zero_checkpoint_names

    @wraps(engine_class, "_get_all_zero_checkpoint_names")
    def _names(call: Call) -> Any:
        engine, load_dir, tag, bf16_mode, found = call[0], call[1], call[2], call[3], call()
        group = engine.optimizer.dp_process_group
        size = engine.loaded_checkpoint_dp_world_size
        if found or engine.zero_elastic_checkpoint() or size != dist.get_world_size(group):
            return found
        model_rank = getattr(engine, "checkpoint_mp_rank", None)
        if model_rank is None:
            model_rank = engine.mpu.get_model_parallel_rank() if engine.mpu else 0
        paths = shard_names(engine, load_dir, tag, model_rank, size, bf16_mode)
        return paths if os.path.exists(paths[dist.get_rank(group)]) else None
