"""Resumes in which one part of the training is lost or changed: breakages.py FILE

The file is that of trainings.py, with `breaks` as a further keyword.
"""

import random
from pathlib import Path

import torch
from trainings import RANK, RANKS, Noting, finish, make_trainer, run_file
from transformers import TrainerCallback


def local(tensor):
    return getattr(tensor, "ds_tensor", getattr(tensor, "_local_tensor", tensor)).detach()


class Breaking(Noting):
    breaks = None

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        optimizer = self.optimizer
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        if self.breaks == "optimizer" and RANK == RANKS - 1:
            optimizer.state.clear()
        elif self.breaks == "moments":
            for state in optimizer.state.values():
                if "exp_avg" in state:
                    local(state["exp_avg"]).zero_()
        elif self.breaks in ("weights", "frozen"):  # The first, by less than bfloat16 would show.
            name = "ln_f.weight"
            weight = next(w for n, w in self.model.named_parameters() if n.endswith(name))
            local(weight).mul_(1.0001 if self.breaks == "weights" else 2)
        elif self.breaks == "schedule":
            self.lr_scheduler.last_epoch = 0

    def _load_rng_state(self, checkpoint):
        super()._load_rng_state(checkpoint)
        if self.breaks == "random":
            random.random()


class Draws(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        torch.rand(1)


class Prunes(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        model.transformer.ln_f.weight.data[::2] = 0


def quantize(layer):
    """Keep its frozen weight in 8 bits, as bitsandbytes does."""
    scale, bias = layer.weight.abs().max() / 127, layer.bias
    layer.weight = torch.nn.Parameter((layer.weight / scale).to(torch.int8), requires_grad=False)
    layer.forward = lambda inputs: inputs @ (layer.weight * scale) + bias


def train(name, resume=None, breaks=None, **settings):
    trainer = make_trainer(name, kind=Breaking, **settings)
    trainer.breaks = breaks
    if breaks == "cast":
        trainer.model.to(torch.bfloat16)
    elif breaks == "quantized":
        quantize(trainer.model.transformer.h[0].mlp.c_fc)
    elif breaks == "rows":
        trainer.train_dataset.reverse()
    elif breaks in ("draws", "prunes"):
        trainer.add_callback(Draws() if breaks == "draws" else Prunes())
    elif breaks in ("shuffle", "shard"):
        rows = trainer.train_dataset
        trainer.train_dataset = random.Random(RANK).sample(rows, len(rows) - 2)
        if breaks == "shard":
            trainer.train_dataset = rows[RANK::RANKS]
    elif breaks in ("unrecorded", "damaged"):
        for path in Path(resume).glob("launch-safe-*.json") if RANK == 0 else ():
            path.unlink() if breaks == "unrecorded" else path.write_text("{")
        trainer.accelerator.wait_for_everyone()
    finish(trainer, resume)


run_file(train)
