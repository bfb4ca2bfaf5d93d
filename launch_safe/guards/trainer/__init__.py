"""The `checkpoint` and `resume` guards: Trainer, Accelerate and DeepSpeed save and load as one."""
