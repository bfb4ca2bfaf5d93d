"""A Trainer script whose ranks deadlock in another way in each attempt, as the arguments say."""

import os
import sys
import time

import torch.distributed as dist
import transformers.trainer  # noqa: F401  For --preload, which stops at the next line.
from trainer import model_and_data
from transformers import Trainer, TrainerCallback, TrainingArguments

ATTEMPT, RANK = int(os.environ["LAUNCH_SAFE_ATTEMPT"]), int(os.environ["RANK"])
FAULT = sys.argv[1 + ATTEMPT]
SAVER = {"save": 0, "slow_steps": 0, "last_rank_saves": 1}


class Disagree(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = (SAVER.get(FAULT), state.global_step) == (RANK, 2)
        control.should_save |= FAULT in ("in_save", "slow_save")
        if FAULT == "slow_steps":  # The other rank then waits in the stop guard, after each step.
            time.sleep(1.1)


class OneSided(Trainer):
    def _save_optimizer_and_scheduler(self, folder):
        if RANK == 0 and FAULT == "in_save":
            print("rank 0 saves", flush=True)
            dist.barrier()
        if RANK == 0 and FAULT == "slow_save":
            print("rank 0 saves", flush=True)
            time.sleep(12)
        super()._save_optimizer_and_scheduler(folder)


more = {}
if FAULT == "zero3":
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # Saves a build of minutes.
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
    config = {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
    config |= {"train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": True}}
    more = {"deepspeed": config, "bf16": True}
settings = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
args = TrainingArguments(FAULT, max_steps=4 + ATTEMPT, **settings, **more)
model, data = model_and_data()
trainer = OneSided(model, args, train_dataset=data, eval_dataset=data[:8], callbacks=[Disagree()])
if FAULT == "block" and RANK == 1:
    with args.main_process_first():
        pass
if FAULT != "block":
    trainer.train()
if RANK == 0 and FAULT == "evaluate":
    trainer.evaluate()
if RANK == 0 and FAULT == "zero3":
    trainer.save_model()
dist.barrier()
