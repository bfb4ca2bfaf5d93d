"""Prints seconds, for `resume.py check TENSORS` and `resume.py stream`.

check: a save of 1 GB, the part of it that records the position and the fingerprint, and the same
for a resume from the disk and from the page cache.
stream: from `train()` to the first step of a resume, at step 10 and at step 1,000.
"""

import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import datasets
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from launch_safe.guards.patching import Call, wraps
from launch_safe.guards.trainer import position, restore, verify
from launch_safe.util import fs

CHECKS = sys.argv[1] == "check"
TENSORS = int(sys.argv[2]) if CHECKS else 1
seconds: Counter[str] = Counter()


def time_as(name: str, owner: Any, *functions: str) -> None:
    @wraps(owner, *functions)
    def _timed(call: Call) -> Any:
        began, result = time.perf_counter(), call()
        seconds[name] += time.perf_counter() - began  # type: ignore[assignment]
        return result


class Model(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        sizes = [83_400_000 // TENSORS] * TENSORS if CHECKS else [16]
        self.weights = torch.nn.ParameterList(map(torch.rand, sizes))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": sum(weight.sum() for weight in self.weights) * x.sum()}


class FirstStep(TrainerCallback):  # type: ignore[misc]
    at = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.at = self.at or time.perf_counter()


def slow_row(row: dict[str, int]) -> dict[str, list[float]]:
    time.sleep(0.001)  # a tokenizer's work
    return {"x": [float(row["number"])]}


def train(steps: int, save_steps: int, resumed: int = 0) -> float:
    """Return the seconds until the first step."""
    table = datasets.Dataset.from_dict({"number": range(8000)})
    data = table.to_iterable_dataset(num_shards=8).map(slow_row, remove_columns="number")
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    arguments = TrainingArguments(
        "out", max_steps=steps, save_steps=save_steps, per_device_train_batch_size=4, **quiet
    )
    trainer = Trainer(Model(), arguments, train_dataset=data, callbacks=[first := FirstStep()])
    began = time.perf_counter()
    trainer.train(f"out/checkpoint-{resumed}" if resumed else None)
    return first.at - began


if CHECKS:
    time_as("save", Trainer, "_save_checkpoint")
    time_as("record", verify, "_record")
    time_as("record", position.Recorder, "_record")
    time_as("check", verify._Check, "__init__", "_check_load", "_conclude")
    time_as("check", restore.Restorer, "__init__", "_begin_epoch")
    train(2, 1)
    save, record = seconds["save"] / 2, seconds["record"] / 2
    cached = train(2, 1, resumed=1)
    for path in Path("out/checkpoint-1").iterdir():  # as after a requeue
        fs.drop_cache(path)
    print("result", save, record, train(2, 1, resumed=1), cached, seconds["check"] / 2)
else:
    train(1001, 10)
    print("result", train(11, 10, resumed=10), train(1001, 10, resumed=1000))
