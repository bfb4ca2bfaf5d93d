"""The drill's training: with Trainer where transformers is installed, else with Accelerate.

It runs in a child of each rank, and uses only what a script would.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from launch_safe.checkpoint import layouts, validate
from launch_safe.distributed.job import current_job
from launch_safe.doctor.benchmarks import own_device
from launch_safe.doctor.findings import Facts

STEPS, SAVE_STEPS = 6, 2
FATAL_SAVE = 4  # the step whose save is cut short
_BATCH, _WIDTH = 4, 16
_MOST_GPUS = 16  # A lone process spreads a batch over all that it sees.


class _Model(torch.nn.Module):  # type: ignore[misc]
    """Dropout, momentum and a falling rate make the weights depend on all that a resume loads."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = torch.nn.Linear(_WIDTH, 32), torch.nn.Linear(32, _WIDTH)
        self.dropout = torch.nn.Dropout(0.25)

    def forward(self, rows: Any) -> dict[str, Any]:
        guess = self.second(self.dropout(self.first(rows).tanh()))
        return {"loss": (guess - rows).square().mean()}


class _Optimizer(torch.optim.SGD):  # type: ignore[misc]
    """A save asks for its state once the weights are on disk, and before all else is."""

    fatal: Callable[[], None] | None = None
    steps = 0

    def step(self, closure: Any = None) -> Any:
        self.steps += 1
        return super().step(closure)

    def state_dict(self) -> Any:
        if self.fatal and self.steps == FATAL_SAVE:
            self.fatal()
        return super().state_dict()


class _Run:
    def __init__(self, folder: Path, saves: bool, fatal: Callable[[], None] | None = None) -> None:
        job = current_job()
        self.folder, self.saves, self.ranks = folder, saves, job.world_size if job else 1
        self.on_cpu = own_device().type == "cpu"
        torch.manual_seed(0)
        self.model = _Model().double()  # So that rounding stays far below any real difference.
        self.rows = torch.randn(STEPS * _BATCH * max(self.ranks, _MOST_GPUS), _WIDTH).double()
        self.optimizer = _Optimizer(self.model.parameters(), lr=0.5, momentum=0.9)
        self.optimizer.fatal = fatal
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 1 / (1 + n))

    def train(self, kind: str, resume: bool) -> Any:
        """Returns the weights."""
        (self._with_trainer if kind == layouts.TRAINER else self._with_accelerate)(resume)
        return torch.cat([p.detach().cpu().flatten() for p in self.model.parameters()])

    def _check_ranks(self, seen: int) -> None:
        if seen != self.ranks:
            raise RuntimeError(f"Accelerate sees {seen} of the job's {self.ranks} ranks")

    def _with_trainer(self, resume: bool) -> None:
        from transformers import PrinterCallback, Trainer, TrainingArguments

        args = TrainingArguments(
            str(self.folder),
            use_cpu=self.on_cpu,
            max_steps=STEPS,
            save_strategy="steps" if self.saves else "no",
            save_steps=SAVE_STEPS,
            per_device_train_batch_size=_BATCH,
            ddp_find_unused_parameters=False,
            report_to=[],
            disable_tqdm=True,
            log_level="error",
            log_level_replica="error",
        )
        self._check_ranks(args.world_size)
        trainer = Trainer(
            model=self.model.to(args.device),
            args=args,
            train_dataset=[{"rows": row} for row in self.rows],
            optimizers=(self.optimizer, self.schedule),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train(resume_from_checkpoint=resume or None)

    def _with_accelerate(self, resume: bool) -> None:
        from accelerate import Accelerator
        from accelerate.utils import ProjectConfiguration

        project = ProjectConfiguration(str(self.folder), automatic_checkpoint_naming=True)
        accelerator = Accelerator(cpu=self.on_cpu, project_config=project)
        self._check_ranks(accelerator.num_processes)
        model, optimizer = accelerator.prepare(self.model, self.optimizer)
        accelerator.register_for_checkpointing(self.schedule)
        if resume:
            accelerator.load_state()
        batches = self.rows.to(accelerator.device).split(_BATCH)
        for step in range(self.schedule.last_epoch, STEPS):
            batch = batches[step * self.ranks + accelerator.process_index]
            accelerator.backward(model(batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            self.schedule.step()
            if self.saves and (step + 1) % SAVE_STEPS == 0:
                accelerator.save_state()
                accelerator.wait_for_everyone()


def _set_up(folder: Path) -> None:
    """Plain data parallelism in full precision, whatever the launch flags ask of a script."""
    for name in list(os.environ):
        if name.startswith("ACCELERATE_") and name != "ACCELERATE_USE_CPU":
            del os.environ[name]
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "cache")  # An import makes this folder.
    torch.set_num_threads(1)


def until_killed(kind: str, folder: Path, fatal: Callable[[], None] | None) -> Iterator[Facts]:
    yield {"stage": "training up to the kill"}
    _set_up(folder)
    _Run(folder / "killed", saves=True, fatal=fatal).train(kind, resume=False)


def resume_and_compare(kind: str, folder: Path) -> Iterator[Facts]:
    """The resume is this process's first training, as the killed one was its predecessor's."""
    yield {"stage": "resuming"}
    _set_up(folder)
    run = _Run(folder / "killed", saves=True)
    resumed = run.train(kind, resume=True)
    yield {"resumed_from": STEPS - run.optimizer.steps, "stage": "training without a break"}
    unbroken = _Run(folder / "unbroken", saves=False).train(kind, resume=False)
    home = run.folder if kind == layouts.TRAINER else run.folder / "checkpoints"
    job = current_job()
    saved = [] if job and job.rank else validate.candidates(home, kind)
    yield {
        "difference": float((resumed - unbroken).abs().nan_to_num(1.0).max()),
        "weights": hashlib.sha256(repr(resumed.tolist()).encode()).hexdigest(),
        "checkpoints": {name: validate.validate_folder(home / name, kind).state for name in saved},
    }
