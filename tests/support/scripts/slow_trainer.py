"""A Trainer script that is slow in each long phase, and then fails in the same step each time."""

import os
import sys
import time

from common import RANK
from trainer import model_and_data
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

ATTEMPT = int(os.environ["LAUNCH_SAFE_ATTEMPT"])
PAUSE = float(sys.argv[1])


def pause(attempt):
    time.sleep(PAUSE if (0, attempt) == (RANK, ATTEMPT) else 0)


class Slow(TrainerCallback):
    def on_evaluate(self, args, state, control, **kwargs):
        pause(0)

    def on_save(self, args, state, control, **kwargs):
        pause(0)

    def on_epoch_begin(self, args, state, control, **kwargs):
        pause(1)

    def on_step_begin(self, args, state, control, **kwargs):
        if (RANK, state.global_step) == (1, 4):
            raise ValueError("planted")


def train(name, callback, **more):
    common = {"use_cpu": True, "report_to": [], "eval_strategy": "steps", "disable_tqdm": True}
    args = TrainingArguments(name, max_steps=20, **common, **more)
    if name == "second":
        with args.main_process_first():
            pause(0)
    model, data = model_and_data()
    trainer = Trainer(model, args, train_dataset=data, eval_dataset=data[:8], callbacks=[callback])
    trainer.train()
    if RANK == 0:
        print(f"{name} ended at {trainer.state.global_step}")


early = {"eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
train("first", EarlyStoppingCallback(2, 100), **early)
train("second", Slow(), eval_steps=3, save_steps=3)
