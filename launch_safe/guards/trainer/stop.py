"""The `stop` guard for Trainer.

Upstream, in every version, knows nothing of the time limit, and dies of SIGUSR1 and SIGTERM with
all steps since the last checkpoint. Here the ranks agree on a step, save there, and raise.

The moment is the end of `_maybe_log_save_evaluate`, where upstream itself saves, so a resume goes
on exactly as an unbroken run would have.
"""

from __future__ import annotations

import math
import time
from functools import partial
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import layouts, manifest, validate
from launch_safe.distributed.group import Group
from launch_safe.distributed.step_consensus import StepConsensus
from launch_safe.guards import sharding
from launch_safe.guards.patching import Wrapper, bind, shadowed, wraps
from launch_safe.guards.trainer import save
from launch_safe.protocol import config, events, ranks, reports, shm
from launch_safe.protocol.exit_codes import EXIT_STOPPED
from launch_safe.protocol.shm import Phase, StopReason
from launch_safe.runtime import optional_barrier, session, stop
from launch_safe.util.messages import say, warn

_SAVE = -1  # The action that is no reason to stop.


class Stopped(SystemExit):
    """The training is saved, and goes on in a later attempt."""


class _CutShort(BaseException):
    """Leaves an evaluation for which there is no time."""


_watches: list[_Watch] = []
_stopped: list[Stopped] = []


def _evaluates_plainly(trainer: Any) -> bool:
    """A script's own evaluation may swap weights and swap them back, or differ between ranks."""
    methods = [getattr(trainer, name) for name in ("evaluate", "evaluation_loop")]
    methods += [callback.on_evaluate for callback in trainer.callback_handler.callbacks]
    homes = (getattr(method, "__module__", None) or "" for method in methods)
    return all(home.startswith(("transformers.", "trl.")) for home in homes)


def _obstacle_to_resume(trainer: Any) -> str | None:
    """After the save of a stop: why no later attempt can go on from it."""
    if sharding.by_transformers(trainer):
        return (
            "only its weights are saved, since transformers cannot save the optimizer of a model "
            "with a DistributedConfig. To resume, shard it with FSDP or DeepSpeed instead."
        )
    name = f"checkpoint-{trainer.state.global_step}"
    if save.has_committed(trainer, name):
        return None
    folder = Path(trainer.args.output_dir, name)
    finding = validate.validate_folder(folder, layouts.TRAINER)
    if finding.state != validate.TORN:
        if not config.current().resume and not manifest.peek(folder):
            warn(
                f"{folder} was not saved through launch-safe, so a later attempt starts again "
                "unless the script asks to resume or the job has --resume."
            )
        return None
    return (
        f"in {folder}, {finding.reason}. Have {type(trainer).__name__}._save_checkpoint call "
        "that of the base class."
    )


class _Watch:
    """One call of `train()`."""

    def __init__(self, trainer: Any, team: Group) -> None:
        self.trainer, self.team = trainer, team
        keys = team.job.next_round(ranks.STOP) if team.job else None
        self._steps = StepConsensus(
            keys and keys.under(ranks.STEPS), team.rank, "the end of a step"
        )
        self._batches = StepConsensus(
            keys and keys.under(ranks.BATCHES), team.rank, "an evaluation"
        )
        self._pace = stop.new_estimator()
        self._step = self._saved_step = -1
        self._last = self._last_save = time.monotonic()
        self._evaluating = self._may_cut = False
        self._cut_short = 0

    def boundary(self, upstream: Wrapper, *args: Any, **kwargs: Any) -> Any:
        """Upstream calls this after each step, and once more after each epoch."""
        state, control = self.trainer.state, self.trainer.control
        began, is_new = time.monotonic(), state.global_step != self._step
        stop.hold_signals()  # Before the first step there was nothing to save.
        if is_new and self._step >= 0:
            stop.note_step(self._pace, began - self._last)
        self._step, self._evaluating = state.global_step, control.should_evaluate
        if self._evaluating:
            self._saved_step = -1  # It moves the best metric, and perhaps the schedule.
            self._may_cut = _evaluates_plainly(self.trainer)
        eventful, result = control.should_evaluate or control.should_save, None
        try:
            result = upstream(*args, **kwargs)
        except _CutShort:
            self._stop(self._cut_short, "; its evaluation is left out")
        finally:
            if self._evaluating:
                took = time.monotonic() - began
                self._pace.longest_evaluation = max(self._pace.longest_evaluation, took)
            self._evaluating = False
        optional_barrier.pass_point(optional_barrier.STEP_END)
        control = self.trainer.control
        # A resume would skip what upstream does at the end of an epoch, so that comes first.
        epoch_ends = is_new and (control.should_epoch_stop or (state.epoch or 0) % 1 == 0)
        if not control.should_training_stop and not epoch_ends:
            action = self._steps.step(stop.stop_request(), self._decide, eventful or not is_new)
            if action == _SAVE:
                self._save()
            elif action:
                self._stop(action)
        self._last = time.monotonic()
        return result

    def _decide(self, wish: int, ahead: int) -> int:
        if wish:
            return wish
        state, pace, left = self.trainer.state, self._pace, stop.time_left(self._pace)
        if left < math.inf:
            pace.parameters = pace.parameters or sharding.parameter_count(self.trainer.model)
            to_go = state.max_steps - state.global_step
            if pace.must_stop(left, ahead, to_go, self._evaluates_within(ahead)):
                return StopReason.DEADLINE
        every = config.current().save_every
        return _SAVE if every and time.monotonic() - self._last_save >= every else 0

    def _evaluates_within(self, ahead: int) -> bool:
        args, state = self.trainer.args, self.trainer.state
        strategy = getattr(args, "eval_strategy", None) or getattr(args, "evaluation_strategy", "")
        if strategy == "epoch" and state.epoch:
            period = state.global_step / state.epoch
        elif strategy == "steps":
            period = state.eval_steps
        else:
            return False
        return not period or (state.global_step + ahead + 1) // period > state.global_step // period

    def after_batch(self) -> None:
        """An evaluation runs to its end after SIGUSR1, but not into the job's."""

        def decide(wish: int, _: int) -> int:
            if wish == StopReason.TERMINATED:
                return wish
            is_last = self.trainer.control.should_training_stop
            late = not is_last and stop.time_left(self._pace) < self._pace.last_call
            return StopReason.DEADLINE if late else 0

        is_upstreams = self._evaluating and self._may_cut and self.trainer.control.should_evaluate
        if is_upstreams and (reason := self._batches.step(stop.stop_request(), decide)):
            self._cut_short = reason
            raise _CutShort

    def timed_save(self, upstream: Wrapper, *args: Any, **kwargs: Any) -> Any:
        began = time.monotonic()
        with shm.phase(Phase.SAVING):
            result = upstream(*args, **kwargs)
        self._pace.longest_save = max(self._pace.longest_save, time.monotonic() - began)
        if not self.trainer.args.save_only_model:  # No training goes on from the weights alone.
            self._saved_step, self._last_save = self.trainer.state.global_step, time.monotonic()
        return result

    def _save(self) -> None:
        trainer = self.trainer
        if self._saved_step != trainer.state.global_step:
            trainer.control.should_save = True
            # Of a model that transformers has split, rank 0 would save only its own optimizer.
            with shadowed(trainer.args, save_only_model=sharding.by_transformers(trainer)):
                trainer._save_checkpoint(trainer.model_wrapped, None)
            self._last_save = time.monotonic()
            handler = trainer.callback_handler
            trainer.control = handler.on_save(trainer.args, trainer.state, trainer.control)

    def _stop(self, reason: int, remark: str = "") -> None:
        trainer, step = self.trainer, self.trainer.state.global_step
        stop.announce(reason, step)
        if self.team.rank == 0:
            say(f"{shm.REASONS[reason]}: saving step {step} and stopping{remark}")
        save.mark_interrupted(trainer)
        with shadowed(trainer.args, hub_always_push=True):
            self._save()
        self.team.exchange("save")
        if self.team.rank == 0 and (obstacle := _obstacle_to_resume(trainer)):
            warn(f"the training cannot be resumed from step {step}: {obstacle}")
            reports.event(events.Unresumable(obstacle, step, shm.own().call))
        self.team.exchange("check the save")
        shm.own().saved = True  # From here on, the launcher bounds the time.
        trainer._finish_current_push()
        # torchrun would take any other code for a failure.
        _stopped.append(Stopped(0 if config.current().under_torchrun else EXIT_STOPPED))
        raise _stopped[0]


def stop_in_time(module: Any) -> None:
    trainer_class = module.Trainer

    @wraps(module.CallbackHandler, "on_prediction_step")
    def _after_batch(original: Wrapper, handler: Any, *args: Any, **kwargs: Any) -> Any:
        control = original(handler, *args, **kwargs)
        if _watches and _watches[0].trainer.callback_handler is handler:
            _watches[0].after_batch()
        return control

    @wraps(trainer_class, "train")
    def _train(original: Wrapper, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        # A search cannot be resumed, nor can a training that a callback of another one runs.
        in_search = bind(original, trainer, *args, **kwargs).arguments["trial"] is not None
        world_size = trainer.args.world_size
        team = None if in_search or _watches else session.group_for(world_size, "stop")
        if not team:
            return original(trainer, *args, **kwargs)
        watch = _Watch(trainer, team)
        _watches.append(watch)
        shadows = {
            "_maybe_log_save_evaluate": partial(watch.boundary, trainer._maybe_log_save_evaluate),
            "_save_checkpoint": partial(watch.timed_save, trainer._save_checkpoint),
        }
        try:
            with session.numbered(trainer), shadowed(trainer, **shadows):
                return original(trainer, *args, **kwargs)
        finally:
            _watches.clear()
            if not _stopped:
                stop.release_signals()

    def refuse(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        """A `finally` or a bare `except` must not publish the half-trained model."""
        if _stopped:
            raise _stopped[0]
        return original(*args, **kwargs)

    for method in ("train", "save_model", "push_to_hub"):
        wraps(trainer_class, method)(refuse)
