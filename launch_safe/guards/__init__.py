"""Repairs to upstream libraries inside a rank. Only this package touches their internals.

The start-up stub imports this file into every Python process of a job: keep it light.
"""

# Each guard's patches: the upstream module, and the function of ours that repairs it. Where two
# guards wrap one function, the later one runs first.
GUARDS = {
    "caches": (
        ("datasets.builder", "caches:build_once"),
        (
            "deepspeed.ops.transformer.inference.triton.matmul_ext",
            "caches:write_table_whole",
        ),
        ("torch.utils.cpp_extension", "caches:pass_dead_locks"),
        ("transformers.dynamic_module_utils", "caches:copy_whole"),
        ("triton.runtime.cache", "caches:keep_kernels"),
    ),
    "checkpoint": (
        ("accelerate.accelerator", "accelerate_state:commit_states"),
        ("deepspeed.runtime.engine", "deepspeed:complete_saves"),
        ("transformers.trainer", "trainer.save:commit_checkpoints"),
        ("transformers.trainer", "trainer.model:stage_final_model"),
        ("transformers.trainer", "trainer.model:save_whole"),
        ("transformers.trainer_jit_checkpoint", "trainer.save:agree_on_step"),
    ),
    "cpu_ranks": (("accelerate.state", "cpu_ranks:join_cpu_ranks"),),
    "ddp_timeout": (
        ("torch.distributed.distributed_c10d", "ddp_timeout:watch_groups"),
        ("transformers.training_args", "ddp_timeout:take_from_arguments"),
    ),
    "main_process_first": (
        ("accelerate.state", "main_process_first:order_in_accelerate"),
        ("datasets.arrow_dataset", "main_process_first:report_misses"),
        ("transformers.training_args", "main_process_first:order_in_transformers"),
    ),
    "nested_launcher": (
        ("deepspeed.launcher.runner", "nested_launcher:catch_deepspeed"),
        ("torch.distributed.distributed_c10d", "nested_launcher:catch_second_join"),
        ("torch.distributed.launcher.api", "nested_launcher:catch_torchrun"),
    ),
    "progress": (
        ("accelerate.accelerator", "progress:follow_accelerator"),
        ("torch.distributed.distributed_c10d", "progress:follow_collectives"),
        ("torch.distributed.rendezvous", "progress:host_store"),
        ("transformers.trainer", "progress:follow_trainer"),
        ("wandb", "wandb:fold_lost_peers"),
    ),
    "resume": (
        ("accelerate.accelerator", "accelerate_state:agree_on_state"),
        ("accelerate.utils.fsdp_utils", "fsdp:load_adapter"),
        ("accelerate.utils.fsdp_utils", "fsdp:load_optimizer"),
        ("deepspeed.runtime.engine", "deepspeed:load_own_shard"),
        ("transformers.trainer_utils", "trainer.resume:find_usable"),
        ("transformers.trainer", "trainer.resume:agree_on_resume"),
        ("transformers.trainer", "trainer.weights:load_all_weights"),
        ("transformers.training_args", "trainer.rerun:keep_output"),
        ("wandb", "wandb:one_curve_each"),
    ),
    "save_on_each_node": (
        ("accelerate.accelerator", "save_on_each_node:fit_in_accelerator"),
        ("deepspeed.runtime.engine", "save_on_each_node:fit_in_deepspeed"),
        ("transformers.training_args", "save_on_each_node:fit_in_arguments"),
        ("transformers.trainer", "save_on_each_node:fit_in_trainer"),
    ),
    "stop": (
        ("torch.utils.data._utils.signal_handling", "dataloader:spare_workers"),
        ("transformers.trainer", "trainer.stop:stop_in_time"),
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
