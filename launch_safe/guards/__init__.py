"""The table of guards: repairs to upstream libraries in a rank. Only guards touch their internals.

The start-up stub imports this file into every Python process of a job: keep it light.
"""


class Guard:
    def __init__(self, patches: dict[str, str], faults: dict[str, str]) -> None:
        """`patches`: from a function of this package to the upstream module that it gets.

        `faults`: for the doctor, from the versions that have a fault to what goes wrong there.
        """
        self.patches, self.faults = patches, faults


# The order counts: where two patches wrap one function, the later one is entered first. So in
# `Trainer.train` the flag is settled before a resume reads it, a finished training looks for no
# checkpoint, and a resume has chosen one and numbered the call before the others need that.
GUARDS = {
    "caches": Guard(
        {
            "caches.build_once": "datasets.builder",
            "caches.write_table_whole": "deepspeed.ops.transformer.inference.triton.matmul_ext",
            "caches.pass_dead_locks": "torch.utils.cpp_extension",
            "caches.copy_whole": "transformers.dynamic_module_utils",
            "caches.keep_kernels": "triton.runtime.cache",
        },
        {
            "transformers": "ranks race to copy a model's custom code into the cache",
            "torch": "the lock of a killed extension build stalls every later start",
            "triton": "jobs lose files in a Triton cache on a shared file system",
        },
    ),
    "checkpoint": Guard(
        {
            "accelerate_state.commit_states": "accelerate.accelerator",
            "deepspeed.complete_saves": "deepspeed.runtime.engine",
            "trainer.save.commit_checkpoints": "transformers.trainer",
            "trainer.model.stage_final_model": "transformers.trainer",
            "trainer.model.save_whole": "transformers.trainer",
            "trainer.save.agree_on_step": "transformers.trainer_jit_checkpoint",
        },
        {
            "transformers<4.38": "ranks race to rename tmp-checkpoint-N, and the save fails",
            "transformers>=4.38 transformers<4.39": (
                "other nodes delete tmp-checkpoint-N while rank 0 renames it"
            ),
            "transformers>=4.39": "a kill in mid-save leaves an incomplete checkpoint",
            "accelerate": "save_state deletes old checkpoints, then writes in place",
            "deepspeed": "only rank 0's disk gets the file `latest`",
        },
    ),
    "cpu_ranks": Guard(
        {"cpu_ranks.join_cpu_ranks": "accelerate.state"},
        {"accelerate>=1.0": "without a GPU, each rank is process 0 of 1"},
    ),
    "ddp_timeout": Guard(
        {
            "ddp_timeout.watch_groups": "torch.distributed.distributed_c10d",
            "ddp_timeout.take_from_arguments": "transformers.training_args",
        },
        {"transformers": "ddp_timeout misses CPU groups and DeepSpeed's"},
    ),
    "main_process_first": Guard(
        {
            "main_process_first.order_in_accelerate": "accelerate.state",
            "main_process_first.report_misses": "datasets.arrow_dataset",
            "main_process_first.order_in_transformers": "transformers.training_args",
        },
        {
            "transformers": "every node's leader builds a shared cache at once",
            "accelerate": "followers time out behind a slow or failed leader",
        },
    ),
    "nested_launcher": Guard(
        {
            "nested_launcher.catch_deepspeed": "deepspeed.launcher.runner",
            "nested_launcher.catch_second_join": "torch.distributed.distributed_c10d",
            "nested_launcher.catch_torchrun": "torch.distributed.launcher.api",
        },
        {"torch": "ranks that each start a launcher multiply the job"},
    ),
    "progress": Guard(
        {
            "progress.follow_accelerator": "accelerate.accelerator",
            "progress.follow_collectives": "torch.distributed.distributed_c10d",
            "progress.host_store": "torch.distributed.rendezvous",
            "progress.follow_trainer": "transformers.trainer",
            "wandb.fold_lost_peers": "wandb",
        },
        {"torch": "a job that hangs says nothing until a collective times out"},
    ),
    "verify": Guard(
        {"trainer.verify.verify_resume": "transformers.trainer"},
        {"transformers": "a resume that has lost weights or optimizer state says nothing"},
    ),
    "data": Guard(
        {
            "axolotl.keep_token_count": "axolotl.utils.callbacks.tokens_per_second",
            "loader.follow_loaders": "accelerate.data_loader",
            "loader.follow_prepared": "accelerate.accelerator",
            "trainer.data.follow_data": "transformers.trainer",
        },
        {
            "transformers": "a resume sees other batches, and reads a stream again from its start",
            "accelerate": "load_state puts each loader back at epoch 0",
        },
    ),
    "resize": Guard(
        {"trainer.zero_resize.convert_on_load": "transformers.trainer"},
        {"transformers": "a resume on another number of ranks skips or repeats data"},
    ),
    "resume": Guard(
        {
            "accelerate_state.agree_on_state": "accelerate.accelerator",
            "fsdp.load_adapter": "accelerate.utils.fsdp_utils",
            "fsdp.load_optimizer": "accelerate.utils.fsdp_utils",
            "deepspeed.load_own_shard": "deepspeed.runtime.engine",
            "trainer.resume.find_usable": "transformers.trainer_utils",
            "trainer.resume.agree_on_resume": "transformers.trainer",
            "trainer.weights.load_all_weights": "transformers.trainer",
            "trainer.rerun.keep_output": "transformers.training_args",
            "wandb.one_curve_each": "wandb",
        },
        {
            "transformers": "each rank resumes from its highest folder, whole or not",
            "accelerate": "load_state takes the highest folder, whole or not",
            "deepspeed": "ZeRO cannot resume from private disks",
        },
    ),
    "loop": Guard(
        {"loop.follow_loop": "accelerate.accelerator"},
        {"accelerate": "a hand-written loop starts again at step 0 after a time limit or a crash"},
    ),
    "finished": Guard(
        {"trainer.finished.keep_results": "transformers.trainer"},
        {"transformers": "a later attempt trains a finished stage again, over its result"},
    ),
    "save_on_each_node": Guard(
        {
            "save_on_each_node.fit_in_accelerator": "accelerate.accelerator",
            "save_on_each_node.fit_in_deepspeed": "deepspeed.runtime.engine",
            "save_on_each_node.fit_in_arguments": "transformers.training_args",
            "save_on_each_node.fit_in_trainer": "transformers.trainer",
        },
        {
            "transformers": "a flag that does not fit the file systems goes unnoticed",
            "transformers>=5.0": "only rank 0 writes weights, despite the flag",
        },
    ),
    "stop": Guard(
        {
            "dataloader.spare_workers": "torch.utils.data._utils.signal_handling",
            "dataloader.spare_workers_ctrl_c": "torch.utils.data._utils.signal_handling",
            "trainer.stop.stop_in_time": "transformers.trainer",
        },
        {"accelerate": "a job dies unsaved of SIGUSR1, SIGTERM and its time limit"},
    ),
    "teardown": Guard(
        {"teardown.await_gloo_threads": "torch.distributed.distributed_c10d"},
        {"torch": "a gloo job that has finished can abort or hang at exit"},
    ),
}

# The modules that every supported release of their library has.
ALWAYS_THERE = (
    "accelerate.accelerator",
    "accelerate.data_loader",
    "accelerate.state",
    "deepspeed.runtime.engine",
    "transformers.trainer",
    "transformers.trainer_utils",
    "transformers.training_args",
)
