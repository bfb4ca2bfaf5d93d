"""Small trainings in a row, which stop or crash once. Rank 0 adds each start to starts.jsonl.

requeued.py NAME JSON...  Each JSON holds the keywords of one `train`.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

NAME = os.path.expandvars(sys.argv[1])
STRATEGY = "eval_strategy" if hasattr(TrainingArguments, "eval_strategy") else "evaluation_strategy"


class Net(torch.nn.Linear):
    def forward(self, x, labels=None):
        return {"loss": (super().forward(x) - 1).pow(2).mean()}


class Plant(TrainerCallback):
    def __init__(self, stop, crash):
        self.stop, self.crash, self.first = stop, crash, None

    def on_train_begin(self, args, state, control, **kwargs):
        self.first = state.global_step

    def on_step_begin(self, args, state, control, **kwargs):
        if self.first == 0 and state.global_step == self.crash:
            raise ValueError("planted")
        is_first_attempt = os.environ["LAUNCH_SAFE_ATTEMPT"] == "0"
        if is_first_attempt and self.stop is not None and state.global_step >= self.stop:
            os.kill(os.getppid(), signal.SIGUSR1)
            time.sleep(1)


def train(out, stop=None, crash=None, resume=None, patience=None, **more):
    torch.manual_seed(0)
    model, data = Net(4, 1), [{"x": row, "labels": 0} for row in torch.randn(200, 4)]
    settings = {"max_steps": 20, "save_steps": 2, "save_total_limit": 1, "learning_rate": 0.1}
    callbacks = [plant := Plant(stop, crash)]
    if patience:
        callbacks.append(EarlyStoppingCallback(patience, 100))
        settings |= {STRATEGY: "steps", "eval_steps": 2, "load_best_model_at_end": True}
        settings["save_total_limit"] = 2
    out = time.strftime(os.path.expandvars(out))
    args = TrainingArguments(out, use_cpu=True, report_to=[], disable_tqdm=True, **settings | more)
    trainer = Trainer(model, args, train_dataset=data, eval_dataset=data[:8], callbacks=callbacks)
    weights = None
    try:
        trainer.train(resume)
        weights = model.weight.tolist()
        trainer.save_model(f"{out}/final")
    finally:
        if args.process_index == 0:
            steps = {"from": plant.first, "to": trainer.state.global_step, "weights": weights}
            with Path("starts.jsonl").open("a") as file:
                file.write(json.dumps({"name": NAME, **steps}) + "\n")


for text in sys.argv[2:]:
    train(**json.loads(text))
