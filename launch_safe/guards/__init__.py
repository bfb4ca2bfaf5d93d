"""Repairs to upstream libraries inside a rank. Only this package touches their internals.

The start-up stub imports this file into every Python process of a job: keep it light.
"""

# Each guard's patches: the upstream module, and the function of ours that repairs it.
GUARDS = {
    "cpu_ranks": (("accelerate.state", "accelerate_state:join_cpu_ranks"),),
    "main_process_first": (
        ("accelerate.state", "accelerate_state:order_blocks"),
        ("transformers.training_args", "training_args:order_blocks"),
    ),
    "save_on_each_node": (
        ("accelerate.accelerator", "accelerator:fit_flag"),
        ("deepspeed.runtime.engine", "deepspeed_engine:fit_flag"),
        ("transformers.training_args", "training_args:fit_flag"),
        ("transformers.trainer", "trainer:fit_flag"),
    ),
}
