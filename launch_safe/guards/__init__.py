"""Repairs to upstream libraries inside a rank. Only this package touches their internals.

The start-up stub imports this file into every Python process of a job: keep it light.
"""

# Each guard's patches: the upstream module, and the function of ours that repairs it. Where two
# guards wrap one function, the later one runs first.
GUARDS = {
    "caches": (
        ("datasets.builder", "caches.dataset_build:build_once"),
        (
            "deepspeed.ops.transformer.inference.triton.matmul_ext",
            "caches.triton_cache:write_table_whole",
        ),
        ("torch.utils.cpp_extension", "caches.extension_lock:pass_dead_locks"),
        ("transformers.dynamic_module_utils", "caches.custom_code:copy_whole"),
        ("triton.runtime.cache", "caches.triton_cache:keep_kernels"),
    ),
    "checkpoint": (
        ("accelerate.accelerator", "checkpoints.accelerator_state:commit_states"),
        ("deepspeed.runtime.engine", "checkpoints.deepspeed_shards:complete_saves"),
        ("transformers.trainer", "checkpoints.trainer_save:commit_checkpoints"),
        ("transformers.trainer", "checkpoints.trainer_model:stage_final_model"),
        ("transformers.trainer", "checkpoints.sharded_model:save_whole"),
        ("transformers.trainer_jit_checkpoint", "checkpoints.trainer_jit:agree_on_step"),
    ),
    "cpu_ranks": (("accelerate.state", "cpu_ranks:join_cpu_ranks"),),
    "ddp_timeout": (
        ("torch.distributed.distributed_c10d", "ddp_timeout:watch_groups"),
        ("transformers.training_args", "ddp_timeout:take_from_arguments"),
    ),
    "main_process_first": (
        ("accelerate.state", "ordering.blocks:order_in_accelerate"),
        ("datasets.arrow_dataset", "ordering.dataset_results:report_misses"),
        ("transformers.training_args", "ordering.blocks:order_in_transformers"),
    ),
    "nested_launcher": (
        ("deepspeed.launcher.runner", "nested_launcher:catch_deepspeed"),
        ("torch.distributed.distributed_c10d", "nested_launcher:catch_second_join"),
        ("torch.distributed.launcher.api", "nested_launcher:catch_torchrun"),
    ),
    "progress": (
        ("accelerate.accelerator", "progress:follow_accelerator"),
        ("torch.distributed.distributed_c10d", "progress:follow_collectives"),
        ("torch.distributed.rendezvous", "own_port:host_store"),
        ("transformers.trainer", "progress:follow_trainer"),
        ("wandb", "tracker:fold_lost_peers"),
    ),
    "resume": (
        ("accelerate.accelerator", "checkpoints.accelerator_state:agree_on_state"),
        ("accelerate.utils.fsdp_utils", "checkpoints.fsdp_loads:load_adapter"),
        ("accelerate.utils.fsdp_utils", "checkpoints.fsdp_loads:load_optimizer"),
        ("deepspeed.runtime.engine", "checkpoints.deepspeed_shards:load_own_shard"),
        ("transformers.trainer_utils", "checkpoints.last_checkpoint:find_usable"),
        ("transformers.trainer", "checkpoints.trainer_resume:agree_on_resume"),
        ("transformers.trainer", "checkpoints.trainer_weights:load_all_weights"),
        ("transformers.training_args", "checkpoints.trainer_rerun:keep_output"),
        ("wandb", "tracker:one_curve_each"),
    ),
    "save_on_each_node": (
        ("accelerate.accelerator", "flag.accelerator:fit_flag"),
        ("deepspeed.runtime.engine", "flag.deepspeed_engine:fit_flag"),
        ("transformers.training_args", "flag.training_args:fit_flag"),
        ("transformers.trainer", "flag.trainer:fit_flag"),
    ),
    "stop": (
        ("torch.utils.data._utils.signal_handling", "stop.stop_signals:spare_workers"),
        ("transformers.trainer", "stop.trainer_stop:stop_in_time"),
    ),
    "teardown": (("torch.distributed.distributed_c10d", "teardown:await_gloo_threads"),),
}

# The modules that every supported release of their library has.
ALWAYS_THERE = (
    "accelerate.accelerator",
    "accelerate.state",
    "deepspeed.runtime.engine",
    "transformers.trainer",
    "transformers.trainer_utils",
    "transformers.training_args",
)
