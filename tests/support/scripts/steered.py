"""A Trainer script that is slow until the file `hurry` appears. Its arguments plant things.

It prints `stepping` in its third step, and the last rank hangs once the file `hang` appears.
"""

import os
import pdb
import signal
import sys
import time
from pathlib import Path

from common import RANK, record
from trainer import digest, model_and_data
from transformers import Trainer, TrainerCallback, TrainingArguments

PLANTS = sys.argv[1:]


class Pace(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.first = state.global_step
        print(f"begins at {self.first}", flush=True)

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.first + 2:
            record()
            print("stepping", flush=True)
            if "pdb" in PLANTS:
                pdb.Pdb(nosigint=True).set_trace()
        while os.path.exists("hang") and args.world_size - 1 == RANK:
            time.sleep(0.1)
        time.sleep(0 if os.path.exists("hurry") else 0.4)

    def on_step_end(self, args, state, control, model, **kwargs):
        if "diverges" in PLANTS and state.global_step == 1:
            control.should_save = True
        if "diverges" in PLANTS and state.global_step == 2:
            next(model.parameters()).data.fill_(float("nan"))


class Stuck(Trainer):
    """Its saves wait for the file `go-on`."""

    def _save_rng_state(self, output_dir):
        print("in the save", flush=True)
        while not os.path.exists("go-on"):
            time.sleep(0.05)
        super()._save_rng_state(output_dir)


class Unguarded(Trainer):
    def _save_checkpoint(self, model, trial, **kwargs):
        Path("own-save").touch()


def train(folder, callbacks):
    model, data = model_and_data()
    common = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "learning_rate": 1e-2}
    more = {"save_strategy": "no", "dataloader_num_workers": int("worker" in PLANTS)}
    if "weights" in PLANTS:
        more |= {"save_strategy": "steps", "save_steps": 1, "save_only_model": True}
    if "diverges" in PLANTS:
        more |= {"save_total_limit": 1, "logging_steps": 1}
    args = TrainingArguments(folder, max_steps=200, per_device_train_batch_size=1, **common, **more)
    kind = Stuck if "stuck" in PLANTS else Unguarded if "unguarded" in PLANTS else Trainer
    if "search" in PLANTS:
        search = Trainer(
            args=args,
            train_dataset=data,
            eval_dataset=data[:2],
            model_init=lambda: model,
            callbacks=callbacks,
        )
        return search.hyperparameter_search(lambda _: {}, lambda _: 0, n_trials=1, backend="optuna")
    trainer = kind(model=model, args=args, train_dataset=data, callbacks=callbacks)
    try:
        trainer.train()
    except KeyboardInterrupt:
        if "catches" not in PLANTS:
            raise
        trainer.save_model("interrupted")
        print("cleaned up", flush=True)
        sys.exit()
    return digest(model)


if "handler" in PLANTS:
    signal.signal(signal.SIGINT, lambda *_: sys.exit("its own handler ran"))
steered = train("out", [Pace()])
if "compare" in PLANTS:
    print("the weights are", "the same" if steered == train("plain", []) else "different")
