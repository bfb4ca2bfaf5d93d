"""A Trainer script whose ranks deadlock in another way in each attempt, as the arguments say."""

import os
import sys

import torch.distributed as dist
import transformers.trainer  # noqa: F401  For --preload, which stops at the next line.
from trainer import model_and_data
from transformers import Trainer, TrainerCallback, TrainingArguments

ATTEMPT, RANK = int(os.environ["LAUNCH_SAFE_ATTEMPT"]), int(os.environ["RANK"])
FAULT = sys.argv[1 + ATTEMPT]


class Disagree(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = (FAULT, RANK, state.global_step) == ("save", 0, 2)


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
trainer = Trainer(model, args, train_dataset=data, eval_dataset=data[:8], callbacks=[Disagree()])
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
