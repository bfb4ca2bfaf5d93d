"""Repairs to upstream libraries inside a rank. Only this package touches their internals.

The start-up stub imports this file into every Python process of a job: keep it light.
"""

# Each guard's patches: the upstream module, and the function of ours that repairs it. Where two
# guards wrap one function, the later one runs first.
GUARDS = {
    "caches": (
        ("deepspeed.ops.transformer.inference.triton.matmul_ext", "triton_cache:write_table_whole"),
        ("torch.utils.cpp_extension", "extension_lock:pass_dead_locks"),
        ("transformers.dynamic_module_utils", "custom_code:copy_whole"),
        ("triton.runtime.cache", "triton_cache:keep_kernels"),
    ),
    "checkpoint": (
        ("accelerate.accelerator", "accelerator_state:commit_states"),
        ("deepspeed.runtime.engine", "deepspeed_shards:complete_saves"),
        ("transformers.trainer", "trainer_save:commit_checkpoints"),
        ("transformers.trainer", "trainer_model:stage_final_model"),
        ("transformers.trainer_jit_checkpoint", "trainer_jit:agree_on_step"),
    ),
    "cpu_ranks": (("accelerate.state", "accelerate_state:join_cpu_ranks"),),
    "ddp_timeout": (
        ("torch.distributed.distributed_c10d", "ddp_timeout:watch_groups"),
        ("transformers.training_args", "ddp_timeout:take_from_arguments"),
    ),
    "main_process_first": (
        ("accelerate.state", "accelerate_state:order_blocks"),
        ("transformers.training_args", "training_args:order_blocks"),
    ),
    "nested_launcher": (
        ("deepspeed.launcher.runner", "nested_launcher:catch_deepspeed"),
        ("torch.distributed.distributed_c10d", "nested_launcher:catch_second_join"),
        ("torch.distributed.launcher.api", "nested_launcher:catch_torchrun"),
    ),
    "progress": (
        ("accelerate.accelerator", "progress:follow_accelerator"),
        ("torch.distributed.distributed_c10d", "progress:follow_collectives"),
        ("transformers.trainer", "progress:follow_trainer"),
        ("wandb", "tracker:fold_lost_peers"),
    ),
    "resume": (
        ("accelerate.accelerator", "accelerator_state:agree_on_state"),
        ("deepspeed.runtime.engine", "deepspeed_shards:load_own_shard"),
        ("transformers.trainer_utils", "trainer_resume:find_usable"),
        ("transformers.trainer", "trainer_resume:agree_on_resume"),
        ("transformers.training_args", "trainer_rerun:keep_output"),
        ("wandb", "tracker:one_curve_each"),
    ),
    "save_on_each_node": (
        ("accelerate.accelerator", "accelerator:fit_flag"),
        ("deepspeed.runtime.engine", "deepspeed_engine:fit_flag"),
        ("transformers.training_args", "training_args:fit_flag"),
        ("transformers.trainer", "trainer:fit_flag"),
    ),
    "stop": (
        ("torch.utils.data._utils.signal_handling", "stop_signals:spare_workers"),
        ("transformers.trainer", "trainer_stop:stop_in_time"),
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
