"""The `checkpoint` and `resume` guards for DeepSpeed's engine.

On private disks upstream (0.20) writes `latest` on rank 0's node alone, and refuses to load
unless every rank's optimizer shard is on every node, although each rank reads only its own.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch.distributed as dist

from launch_safe.checkpoint import files, storage_groups
from launch_safe.guards.patching import Wrapper, bind, wraps
from launch_safe.runtime import context, session
from launch_safe.util import fs


def complete_saves(module: Any) -> None:
    @wraps(module.DeepSpeedEngine, "save_checkpoint")
    def _save(original: Wrapper, engine: Any, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, engine, *args, **kwargs).arguments
        result = original(engine, *args, **kwargs)
        decoupled = getattr(engine.checkpoint_engine, "is_decoupled", bool)()
        if session.current_save():
            if decoupled:  # It would go on writing after the staging has been renamed.
                engine._commit_decoupled_checkpoint()
        elif call["save_latest"] and not decoupled:
            tag = f"global_step{engine.global_steps}" if call["tag"] is None else str(call["tag"])
            _write_latest_on_other_disks(Path(call["save_dir"]), tag)
        return result


def _write_latest_on_other_disks(folder: Path, tag: str) -> None:
    job = context.joined_job()
    groups = storage_groups.measure(job, folder) if job and job.config.nodes > 1 else None
    if not job or not groups or groups.count == 1:
        return
    if job.leads_node and 0 != groups.of_node[job.config.node] == job.config.node:
        draft = folder / files.scratch_name(files.TRASH)
        fs.write(draft, tag)
        fs.move_file(draft, folder / "latest")
    dist.barrier()


def load_own_shard(module: Any) -> None:
    engine_class = module.DeepSpeedEngine
    shard_names = engine_class._get_mp_rank_zero_checkpoint_names

    @wraps(engine_class, "_get_all_zero_checkpoint_names")
    def _names(original: Wrapper, engine: Any, load_dir: str, tag: str, bf16_mode: bool) -> Any:
        found = original(engine, load_dir, tag, bf16_mode)
        group = engine.optimizer.dp_process_group
        size = engine.loaded_checkpoint_dp_world_size
        if found or engine.zero_elastic_checkpoint() or size != dist.get_world_size(group):
            return found
        model_rank = getattr(engine, "checkpoint_mp_rank", None)
        if model_rank is None:
            model_rank = engine.mpu.get_model_parallel_rank() if engine.mpu else 0
        paths = shard_names(engine, load_dir, tag, model_rank, size, bf16_mode)
        return paths if os.path.exists(paths[dist.get_rank(group)]) else None
