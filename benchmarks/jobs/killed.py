"""`killed.py STEPS SAVE_STEPS [resume]`: a Trainer job whose ranks note each step in `events`.

With `resume` it finds its last complete checkpoint itself, as it must under the other launchers.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed

LAYERS, WIDTH = 24, 1024  # With Adam's state, 300 MB.
DEVICE_SECONDS = 0.25


def note(kind: str, **facts: object) -> None:
    who = {"rank": int(os.environ["RANK"]), "pid": os.getpid()}
    with open("events", "a") as file:
        file.write(json.dumps({"kind": kind, "time": time.monotonic(), **who, **facts}) + "\n")


class Model(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        time.sleep(DEVICE_SECONDS)  # A device's work, which leaves the processor free.
        return {"loss": torch.stack([layer(x) - x for layer in self.layers]).square().mean()}


class Clock(TrainerCallback):  # type: ignore[misc]
    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        note("begin", step=state.global_step + 1)

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        note("end", step=state.global_step)


def last_complete(ranks: int) -> str | None:
    """`get_last_checkpoint` would also take one whose save a kill has cut short."""
    folders = sorted(Path("out").glob("checkpoint-*"), key=lambda p: -int(p.name.split("-")[1]))
    for folder in folders:
        try:
            json.loads((folder / "trainer_state.json").read_text())  # Rank 0 writes it last.
            for rank in range(ranks):
                torch.load(folder / f"rng_state_{rank}.pth", weights_only=False)
        except (OSError, ValueError, RuntimeError, EOFError):
            continue
        return str(folder)
    return None


note("imported")
steps, save_steps = map(int, sys.argv[1:3])
arguments = TrainingArguments(
    "out",
    max_steps=steps,
    save_steps=save_steps,
    save_total_limit=2,
    logging_strategy="no",
    per_device_train_batch_size=1,
    max_grad_norm=0,
    ddp_find_unused_parameters=False,
    use_cpu=True,
    report_to=[],
    disable_tqdm=True,
)
set_seed(0)
model, data = Model(), [{"x": row} for row in torch.randn(arguments.world_size * steps, WIDTH)]
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Clock()])
trainer.train(last_complete(arguments.world_size) if "resume" in sys.argv else None)
weights = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
note("done", weights=hashlib.sha256(weights).hexdigest())
time.sleep(1)  # Without launch-safe's `teardown` guard, a gloo thread could abort the exit.
