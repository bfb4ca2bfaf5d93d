"""`train.py steps` prints the mean step time, and `train.py save [fsync]` that of a 1 GB save."""

import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

SAVES = sys.argv[1] == "save"
STEPS = 4 if SAVES else 1500
STEP_SECONDS = 0.01


class Model(torch.nn.Module):  # type: ignore[misc]
    """With Adam's state, 83 million parameters take 1 GB."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(83_400_000 if SAVES else 16))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        time.sleep(0.6 * STEP_SECONDS)  # A device's work. Trainer's own takes the rest.
        return {"loss": self.weight.sum() * x.sum()}


class Clock(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.steps: list[float] = []
        self.saves: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps.append(time.perf_counter())

    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        for path in [*folder.iterdir(), folder] if "fsync" in sys.argv else ():
            fd = os.open(path, os.O_RDONLY)
            os.fsync(fd)
            os.close(fd)
        self.saves.append(time.perf_counter() - self.steps[-1])
        os.sync()  # So that no save pays for the one before it.


clock = Clock()
arguments = TrainingArguments(
    "out",
    max_steps=STEPS,
    save_strategy="steps" if SAVES else "no",
    save_steps=1,
    logging_strategy="no",
    per_device_train_batch_size=1,
    use_cpu=True,
    report_to=[],
    disable_tqdm=True,
)
data = [{"x": torch.ones(1)}] * 4 * STEPS
Trainer(Model(), arguments, train_dataset=data, callbacks=[clock]).train()
if arguments.process_index == 0:
    steps = (later - earlier for earlier, later in zip(clock.steps[100:], clock.steps[101:]))
    unbroken = [seconds for seconds in steps if seconds < 0.4]  # The job was stopped in the others.
    print("result", statistics.median(clock.saves) if SAVES else statistics.mean(unbroken))
time.sleep(1)  # Without launch-safe's `teardown` guard, a gloo thread could abort the exit.
