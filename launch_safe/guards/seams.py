"""What each patch needs of upstream only when it runs, checked before it is applied.

A wrapper that found its seam gone in mid-training could not back out: other ranks may already
wait for it. At import, every rank comes to the same answer, and nothing has begun.
"""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

_FLAG = "TrainingArguments.save_on_each_node"
_ENGINES = "Trainer.is_fsdp_enabled Trainer.is_deepspeed_enabled"
_PROJECT = "Accelerator.project_configuration ProjectConfiguration.automatic_checkpoint_naming"
_STATES = f"""{_PROJECT} ProjectConfiguration.iteration ProjectConfiguration.save_on_each_node
    Accelerator._models"""

# `Class.name` is a method, a field or an attribute of instances; `function(a,b)` has those
# parameters. A function that the patch wraps, and whose arguments it does not read, needs no entry.
_NEEDS = {
    "caches.custom_code:copy_whole": """
        get_cached_module_file(module_file) get_relative_imports HF_MODULES_CACHE""",
    "caches.dataset_build:build_once": """
        DatasetBuilder.download_and_prepare(output_dir,download_mode) DatasetBuilder.cache_dir
        DatasetBuilder._cache_dir_root""",
    "caches.triton_cache:keep_kernels": """
        FileCacheManager.put(filename) FileCacheManager._make_path FileCacheManager.cache_dir""",
    "caches.triton_cache:write_table_whole": "AutotuneCacheManager.file_path",
    "checkpoints.accelerator_state:agree_on_state": f"""
        {_STATES} Accelerator._optimizers Accelerator.load_state(input_dir)""",
    "checkpoints.accelerator_state:commit_states": f"""
        {_STATES} ProjectConfiguration.total_limit Accelerator.save_state(output_dir)""",
    "checkpoints.deepspeed_shards:complete_saves": """
        DeepSpeedEngine.save_checkpoint(save_dir,tag,save_latest) DeepSpeedEngine.checkpoint_engine
        DeepSpeedEngine.global_steps""",
    "checkpoints.deepspeed_shards:load_own_shard": """
        DeepSpeedEngine.loaded_checkpoint_dp_world_size DeepSpeedEngine.zero_elastic_checkpoint
        DeepSpeedEngine.mpu""",
    "checkpoints.fsdp_loads:load_adapter": "load_fsdp_model(model)",
    "checkpoints.fsdp_loads:load_optimizer": """
        load_fsdp_optimizer(fsdp_plugin,accelerator,optimizer,model,input_dir,optimizer_index)""",
    "checkpoints.sharded_model:save_whole": f"""
        {_FLAG} {_ENGINES} Trainer.is_in_train Trainer.save_model(output_dir,_internal_call)""",
    "checkpoints.trainer_jit:agree_on_step": """
        CheckpointManager.is_checkpoint_requested CheckpointManager.trainer
        JITCheckpointCallback.jit_manager""",
    "checkpoints.trainer_model:stage_final_model": "TrainingArguments.should_save",
    "checkpoints.trainer_resume:agree_on_resume": f"""
        {_FLAG} TrainingArguments.ignore_data_skip Trainer.train(resume_from_checkpoint,trial)
        Trainer.accelerator Trainer.callback_handler""",
    "checkpoints.trainer_save:commit_checkpoints": f"""
        {_FLAG} TrainingArguments.save_total_limit Trainer._save_checkpoint(trial)
        Trainer._get_output_dir(trial) Trainer._push_from_checkpoint Trainer.hp_search_backend
        Trainer.callback_handler Trainer.control TrainerState.best_model_checkpoint""",
    "checkpoints.trainer_weights:load_all_weights": f"""
        {_ENGINES} Trainer._issue_warnings_after_load PreTrainedModel is_sagemaker_mp_enabled""",
    "cpu_ranks:join_cpu_ranks": """
        PartialState.__init__(cpu) PartialState._shared_state PartialState.default_device
        torch.distributed""",
    "flag.accelerator:fit_flag": f"""
        {_PROJECT} ProjectConfiguration.save_on_each_node Accelerator.project_dir
        Accelerator.save_state(output_dir) Accelerator.save(f)
        Accelerator.save_model(save_directory)""",
    "flag.deepspeed_engine:fit_flag": """
        DeepSpeedEngine.save_checkpoint(save_dir) DeepSpeedEngine.use_node_local_storage
        DeepSpeedEngine._config DeepSpeedEngine.save_non_zero_checkpoint
        DeepSpeedEngine.has_moe_layers DeepSpeedEngine.zero_optimization_partition_weights
        DeepSpeedEngine.mp_world_size DeepSpeedEngine.pipeline_parallelism""",
    "flag.trainer:fit_flag": f"{_FLAG} TrainingArguments.should_save",
    "flag.training_args:fit_flag": _FLAG,
    "nested_launcher:catch_second_join": "get_backend",
    "nested_launcher:catch_torchrun": """
        launch_agent(config,entrypoint,args) LaunchConfig.max_nodes LaunchConfig.nproc_per_node""",
    "ordering.blocks:order_in_transformers": """
        TrainingArguments.main_process_first(local) TrainingArguments.distributed_state""",
    "ordering.dataset_results:report_misses": """
        Dataset._fingerprint Dataset.cache_files is_caching_enabled""",
    "own_port:host_store": "_create_c10d_store(hostname,port,rank) TCPStore",
    "progress:follow_trainer": "Trainer.train(resume_from_checkpoint)",
    "stop.trainer_stop:stop_in_time": """
        Trainer.train(trial) Trainer._save_checkpoint(model,trial) Trainer._finish_current_push
        Trainer.model_wrapped Trainer.callback_handler Trainer.control
        Trainer._maybe_log_save_evaluate CallbackHandler.on_save""",
}


def check(patch: str, module: ModuleType) -> None:
    for seam in _NEEDS.get(patch, "").split():
        path, _, parameters = seam.rstrip(")").partition("(")
        holder, _, name = path.rpartition(".")
        owner = getattr(module, holder) if holder else module
        if parameters:
            known = inspect.signature(getattr(owner, name)).parameters
            found = known.keys() >= set(parameters.split(","))
        else:
            found = hasattr(owner, name) or _is_on_instances(owner, name)
        if not found:
            raise LookupError(f"there is no {seam}")


def _is_on_instances(owner: Any, name: str) -> bool:
    """Whether it is a field, or the class's own methods use an attribute of that name."""
    if not isinstance(owner, type):
        return False
    members = (member for base in owner.__mro__ for member in vars(base).values())
    functions = (getattr(member, "func", member) for member in members)  # `cached_property`
    return name in getattr(owner, "__dataclass_fields__", ()) or any(
        name in getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())
        for function in functions
        if inspect.isfunction(function)
    )
