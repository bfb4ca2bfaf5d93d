"""The `loop` guard: follows a hand-written Accelerate loop, which has no Trainer.

Upstream, in every version, knows nothing of such a loop's steps or of the time limit. A later
attempt starts at step 0, over its own checkpoints, unless the user tells the script otherwise.
"""

from __future__ import annotations

import argparse
import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from launch_safe.checkpoint import manifest
from launch_safe.distributed.group import Group
from launch_safe.distributed.job import say_once
from launch_safe.guards.loop import verify
from launch_safe.guards.loop.resume_check import ResumeCheck, steps_taken
from launch_safe.guards.patching import Call, requires, wraps
from launch_safe.protocol import config, events, reports, shm, variables
from launch_safe.protocol.checkpoint import LoopOrigin
from launch_safe.protocol.shm import Phase
from launch_safe.runtime import context, session
from launch_safe.runtime.loop import Loop, stop_may_come
from launch_safe.util.paths import absolute

_LOSS_INTERVAL = 2.0  # To read a loss waits for the GPU.
_STEP_IN_NAME = re.compile(r"(?:checkpoint-|step[-_]?)([0-9]+)")

_tracker: LoopTracker | None = None
_arguments: list[Any] = []  # the last that argparse has read, if they have `max_train_steps`


def current() -> LoopTracker | None:
    """Return None if the guard is off, in a data loader's worker, and while a Trainer trains."""
    return None if session.running() or context.is_worker() else _tracker


class LoopTracker:
    """Tells the `Loop` what the script does with its Accelerator."""

    def __init__(self) -> None:
        self.loop = Loop()
        self._check, self._differences = ResumeCheck(), list[verify.Load]()
        self._stepped: set[int] = set()  # the optimizers that have had their turn in this step
        self._accelerator: Any = None  # from a backward pass until the loop has begun
        self._loss_at, self._has_saved = 0.0, False

    def before_backward(self, accelerator: Any, loss: Any) -> bool:
        """Return whether this pass ends a step, in a script whose optimizer is not watched."""
        self.loop.exit_if_stopped()
        if time.monotonic() - self._loss_at > _LOSS_INTERVAL and accelerator.is_main_process:
            self._loss_at = time.monotonic()
            _publish_loss(loss)
        if not self.loop.has_begun:
            self._accelerator = accelerator
        is_unwatched = accelerator.distributed_type == "DEEPSPEED" or not accelerator._optimizers
        if ends_step := bool(is_unwatched and accelerator.sync_gradients):
            self.before_step(None)
        return ends_step

    def before_step(self, optimizer: Any) -> None:
        loop, accelerator = self.loop, self._accelerator
        loop.exit_if_stopped()
        if not loop.has_begun:
            self._accelerator = None
            while self._differences:
                self._differences.pop().report()
            if (step := self._check.before_first_step(accelerator, optimizer)) is not None:
                loop.step = step
            known = (getattr(each, "max_train_steps", None) for each in _arguments)
            loop.steps = next((n for n in known if type(n) is int and 0 < n < 1 << 62), 0)
            loop.begin()

    def after_step(self, optimizer: Any) -> None:
        """Count the steps of several optimizers, such as a GAN's, as one."""
        if not self._stepped or id(optimizer) in self._stepped:
            self._stepped.clear()
            self.loop.end_step()
        self._stepped.add(id(optimizer))

    @contextlib.contextmanager
    def saving(self, accelerator: Any, target: Path) -> Iterator[LoopOrigin | None]:
        """Surround all of a `save_state`. Yield its origin, unless the loop's steps are unseen."""
        loop, optimizers = self.loop, accelerator._optimizers
        is_initial = not (loop.has_begun or self._has_saved) and bool(optimizers)
        is_initial = is_initial and steps_taken(optimizers) <= loop.step
        last, self._has_saved = loop.last_checkpoint, True
        with last.saving(target) if last else contextlib.nullcontext():
            if not is_initial:
                self._check.before_save(accelerator, target, loop.has_begun)
            if not (is_initial or loop.has_begun) and optimizers and stop_may_come():
                say_once(
                    "warning: the script's steps are not seen, so it is not stopped for a time "
                    "limit or a signal. That needs a step() of the prepared optimizer, outside "
                    "torch.compile, or accelerator.backward() under DeepSpeed."
                )
            is_known = is_initial or loop.has_begun
            yield LoopOrigin(loop.step, config.current().launch.shape) if is_known else None

    def loads_by_itself(self) -> None:
        self.loop.can_resume = True

    def loaded(self, group: Group, accelerator: Any, path: Path, with_optimizer: bool) -> None:
        """All of `group` call it, after `load_state`."""
        loop, record = self.loop, manifest.peek(path)
        resumes = not loop.has_begun and bool(accelerator._optimizers)
        is_own = bool(record and record.run == context.run_id())
        if not loop.has_begun:
            self._check.loaded(path, is_own)
        if resumes:
            named = _STEP_IN_NAME.fullmatch(path.name)
            loop.step = (
                record.loop.step if record and record.loop else int(named[1]) if named else 0
            )
            loop.can_resume |= is_own
            reports.event(events.Resume(absolute(path), 0, loop.step))
        if variables.guard_is_on("verify"):
            is_ours = resumes and self._check.has_chosen(path)
            load = verify.Load(accelerator, path, with_optimizer, loop.step, is_ours)
            if not load.is_as_saved(group, announce=resumes):
                # Until its first step, the script may yet load the rest in its own way.
                self._differences = [load] if resumes else []
                if not resumes:
                    load.report()


def _publish_loss(loss: Any) -> None:
    """Leave out a tensor whose value takes a collective or a compilation."""
    is_plain = type(loss) is torch.Tensor and loss.numel() == 1
    if is_plain and (
        loss.is_cpu or (loss.is_cuda and not torch.cuda.is_current_stream_capturing())
    ):
        state = shm.own()
        state.loss, state.has_loss = float(loss.detach().real), True


def _before_backward(accelerator: Any, loss: Any) -> bool:
    return bool((tracker := current()) and tracker.before_backward(accelerator, loss))


def _before_step(optimizer: Any) -> bool:
    if not (tracker := current()) or not optimizer.gradient_state.sync_gradients:
        return False
    tracker.before_step(optimizer)
    return True


def _after_step(optimizer: Any) -> None:
    if tracker := current():
        tracker.after_step(optimizer)


def _leave_training() -> None:
    """Until the next step, slow work is no hang: it may be an evaluation, or the final upload."""
    if not session.running():
        state = shm.own()
        state.enter(Phase.RUNNING if state.phase == Phase.TRAINING else state.phase)


@requires(
    "Accelerator.backward(loss) Accelerator._optimizers Accelerator._models",
    "Accelerator.sync_gradients AcceleratedOptimizer.gradient_state",
    "GradientState._add_dataloader GradientState._remove_dataloader",
)
def follow_loop(module: Any) -> None:
    is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
    # torch.compile would otherwise trace these, and compile again at each new step number. Only
    # `backward` breaks its graph anyway, so the other wrappers do nothing while it traces.
    before_backward, before_step, after_step, leave_training = map(
        torch._disable_dynamo, (_before_backward, _before_step, _after_step, _leave_training)
    )

    @wraps(module.Accelerator, "backward")
    def _backward(call: Call) -> Any:
        ends_step = before_backward(call[0], call[1])
        result = call()
        if ends_step:
            after_step(None)
        return result

    @wraps(module.AcceleratedOptimizer, "step")
    def _step(call: Call) -> Any:
        steps = not is_compiling() and before_step(call[0])
        result = call()
        if steps:
            after_step(call[0])
        return result

    def _pause(call: Call) -> Any:
        if not is_compiling() and _tracker and _tracker.loop.has_begun:
            leave_training()
        return call()

    wraps(module.GradientState, "_add_dataloader", "_remove_dataloader")(_pause)
    wraps(torch.nn.Module, "eval")(_pause)

    @wraps(argparse.ArgumentParser, "parse_known_args")
    def _parse(call: Call) -> Any:
        """Keep the script's settings: they often say at which step it ends."""
        result = call()
        if hasattr(result[0], "max_train_steps"):
            _arguments[:] = [result[0]]
        return result

    @wraps(module.Accelerator, "__init__")
    def _init(call: Call) -> Any:
        """Begin here, and not at the import, which --preload makes for all ranks and attempts."""
        global _tracker
        _tracker = _tracker or LoopTracker()
        return call()
