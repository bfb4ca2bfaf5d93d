"""The drill: train, kill rank 0 in mid-save, let the launcher restart the job, resume, compare.

Rank 0 is the one that writes, so its death leaves a save that is really incomplete. The training
runs in a child of each rank, with Trainer where transformers is installed, else with Accelerate.
A job of one rank has no restarts: there only the child is killed, and another takes its place.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from launch_safe.checkpoint import layouts, validate
from launch_safe.checkpoint.layouts.base import Layout
from launch_safe.distributed.group import Group
from launch_safe.distributed.job import current_job
from launch_safe.doctor import disks, isolate, libraries, result_file
from launch_safe.doctor.benchmarks import own_device
from launch_safe.protocol import doctor as keys
from launch_safe.protocol.checkpoint import State
from launch_safe.protocol.doctor import ChildReport, Drill, ResultLine, Resumed, Scratch, Settings
from launch_safe.util.messages import say
from launch_safe.util.paths import absolute

_STEPS, _SAVE_EVERY, _KILL_STEP = 6, 2, 4
_BATCH, _WIDTH = 4, 16
_MOST_GPUS = 16  # A lone process spreads a batch over all that it sees.
# Of --timeout. Importing transformers from a cold shared file system can take minutes.
_TIMEOUT_FACTOR = 5
# With three ranks or more, the order of a sum differs in the first step after a start.
_TOLERANCE = 1e-9


def has_killed(group: Group) -> bool:
    """Return whether the drill has killed rank 0, in this attempt or in the one before."""
    return bool(group.job and group.job.root.has(keys.KILLED))


def run(group: Group, settings: Settings) -> Drill:
    """Run the drill, or after the restart its second half. Rank 0 gets the outcome."""
    layout = layouts.TRAINER if libraries.installed()["transformers"] else layouts.STATE
    seconds = _TIMEOUT_FACTOR * settings.timeout
    scratch = _choose_scratch(group, absolute(settings.output_dir))
    folder = result_file.scratch_path(scratch.output_dir, scratch.token)
    group.barrier("start the drill")
    recorded = group.leads_node and result_file.append(ResultLine(scratch=scratch))
    error, results, in_first_half = None, [], False
    try:
        isolate.limit_steps(group, seconds)
        if not has_killed(group):
            in_first_half = True  # After the kill, the launcher's SIGTERM ends this attempt.
            error = _kill_in_mid_save(group, layout, folder, settings.timeout)
            in_first_half = False
        if not error:
            results = isolate.run_on_all(group, "the drill", _resume(layout, folder), seconds)
        isolate.limit_steps(group, settings.timeout)
        group.barrier("end the training")
    finally:
        if group.leads_node and not (in_first_half and has_killed(group)):
            result_file.remove_scratch(scratch)
            if recorded:
                result_file.append(ResultLine(scratch=None))
    ended = {result.who: result.resumed for result in results if result.resumed}
    return Drill(
        api="Trainer" if layout == layouts.TRAINER else "Accelerator",
        killed_at=_KILL_STEP,
        resumed_from=next((each.step for each in ended.values()), None),
        difference=max((each.difference for each in ended.values()), default=None),
        error=error or isolate.failure(results, seconds) or mismatch(ended),
    )


def _choose_scratch(group: Group, output_dir: str) -> Scratch:
    """Return the same folder before and after the restart."""
    token = secrets.token_hex(8)
    made = len(Path(output_dir).parts) - len(disks.nearest(output_dir).parts)
    if group.job:
        token = group.job.root.propose(keys.SCRATCH_TOKEN, token)
        made = group.job.root.propose(keys.FOLDERS_MADE.of(group.node), made)
    return Scratch(output_dir, token, made)


def _kill_in_mid_save(group: Group, layout: Layout, folder: Path, timeout: float) -> str | None:
    """Train until rank 0 is killed, or return what went wrong. Only a lone rank returns None."""
    rank_pid, seconds = os.getpid(), _TIMEOUT_FACTOR * timeout

    def kill() -> None:
        say(f"drill: killing rank 0 on purpose, in its save of step {_KILL_STEP}")
        if job := current_job():  # the child's own connection
            job.root.set(keys.KILLED)
            job.root.has(keys.KILLED)  # Its answer shows that the store has the key.
            os.kill(rank_pid, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    def train() -> Iterator[ChildReport]:
        yield ChildReport("training up to the kill")
        _set_up(folder)
        _Run(folder / "killed", saves=True, kill=None if group.rank else kill).train(layout)

    def explain(by_rank: dict[int, ChildReport]) -> str:
        cause = isolate.failure([by_rank[rank] for rank in sorted(by_rank)], seconds)
        return cause or "the training ended, and its save was never cut"

    with contextlib.closing(isolate.Child(train())) as child:
        report = child.watch(group, "the kill", seconds)
        if has_killed(group):
            time.sleep(timeout)
            raise RuntimeError("the launcher has not restarted the job after the drill's kill")
        if not group.job and report.signal == signal.SIGKILL:
            return None
        return group.agree(keys.KILL_FAILURE, report, explain)


def _resume(layout: Layout, folder: Path) -> Iterator[ChildReport]:
    """Resume, and compare. The resume comes first, as the killed training did in its process."""
    yield ChildReport("resuming")
    _set_up(folder)
    run = _Run(folder / "killed", saves=True)
    weights = run.train(layout, resume=True)
    yield ChildReport(stage := "training without a break")
    unbroken = _Run(folder / "unbroken", saves=False).train(layout)
    home = run.folder if layout == layouts.TRAINER else run.folder / "checkpoints"
    job = current_job()
    saved = [] if job and job.rank else validate.candidates(home, layout)
    resumed = Resumed(
        step=_STEPS - run.optimizer.steps,
        difference=float((weights - unbroken).abs().nan_to_num(1.0).max()),
        weights=hashlib.sha256(repr(weights.tolist()).encode()).hexdigest(),
        checkpoints={name: validate.validate_folder(home / name, layout).state for name in saved},
    )
    yield ChildReport(stage, resumed=resumed)


def mismatch(ranks: dict[str, Resumed]) -> str | None:
    """Describe the first way in which a rank's resumed training is wrong."""
    last_whole = _KILL_STEP - _SAVE_EVERY
    for who, result in ranks.items():
        if result.step != last_whole:
            return f"{who} resumed from step {result.step}, not {last_whole}"
        if result.difference > _TOLERANCE:
            return f"the weights of {who} differ from an unbroken run's by {result.difference:.1e}"
        if result.weights != next(iter(ranks.values())).weights:
            return f"{who} ended with other weights than rank 0"
        for name, state in result.checkpoints.items():
            if state != State.WHOLE:
                return f"{name} was not committed whole: it is {state}"
    return None


class _Model(torch.nn.Module):  # type: ignore[misc]
    """Has dropout, so that its weights depend on the RNG state that a resume loads."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = torch.nn.Linear(_WIDTH, 32), torch.nn.Linear(32, _WIDTH)
        self.dropout = torch.nn.Dropout(0.25)

    def forward(self, rows: Any) -> dict[str, Any]:
        guess = self.second(self.dropout(self.first(rows).tanh()))
        return {"loss": (guess - rows).square().mean()}


class _Optimizer(torch.optim.SGD):  # type: ignore[misc]
    """Calls `kill` in mid-save: a save asks for its state after it has written the weights."""

    kill: Callable[[], None] | None = None
    steps = 0

    def step(self, closure: Any = None) -> Any:
        self.steps += 1
        return super().step(closure)

    def state_dict(self) -> Any:
        if self.kill and self.steps == _KILL_STEP:
            self.kill()
        return super().state_dict()


class _Run:
    """One training, with only what a script would use. Its optimizer and schedule have state."""

    def __init__(self, folder: Path, saves: bool, kill: Callable[[], None] | None = None) -> None:
        job = current_job()
        self.folder, self.saves, self.ranks = folder, saves, job.world_size if job else 1
        self.on_cpu = own_device().type == "cpu"
        torch.manual_seed(0)
        self.model = _Model().double()  # So that rounding stays far below any real difference.
        self.rows = torch.randn(_STEPS * _BATCH * max(self.ranks, _MOST_GPUS), _WIDTH).double()
        self.optimizer = _Optimizer(self.model.parameters(), lr=0.5, momentum=0.9)
        self.optimizer.kill = kill
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 1 / (1 + n))

    def train(self, layout: Layout, resume: bool = False) -> Any:
        """Train to the end, and return the weights."""
        (self._with_trainer if layout == layouts.TRAINER else self._with_accelerate)(resume)
        return torch.cat([p.detach().cpu().flatten() for p in self.model.parameters()])

    def _check_ranks(self, seen: int) -> None:
        if seen != self.ranks:
            raise RuntimeError(f"Accelerate sees {seen} of the job's {self.ranks} ranks")

    def _with_trainer(self, resume: bool) -> None:
        from transformers import PrinterCallback, Trainer, TrainingArguments

        args = TrainingArguments(
            str(self.folder),
            use_cpu=self.on_cpu,
            max_steps=_STEPS,
            save_strategy="steps" if self.saves else "no",
            save_steps=_SAVE_EVERY,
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
        for step in range(self.schedule.last_epoch, _STEPS):
            batch = batches[step * self.ranks + accelerator.process_index]
            accelerator.backward(model(batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            self.schedule.step()
            if self.saves and (step + 1) % _SAVE_EVERY == 0:
                accelerator.save_state()
                accelerator.wait_for_everyone()


def _set_up(folder: Path) -> None:
    """Choose plain data parallelism in full precision, whatever the launch flags say."""
    for name in list(os.environ):
        if name.startswith("ACCELERATE_") and name != "ACCELERATE_USE_CPU":
            del os.environ[name]
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "cache")  # An import makes this folder.
    torch.set_num_threads(1)
