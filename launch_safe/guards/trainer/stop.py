"""The `stop` guard for Trainer.

Upstream, in every version, knows nothing of the time limit, and dies of SIGUSR1 and SIGTERM with
all steps since the last checkpoint. Here the ranks agree on a step, save there, and raise.

The moment is the end of `_maybe_log_save_evaluate`, where upstream itself saves, so a resume
continues exactly as an unbroken run would have.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import layouts, manifest, validate
from launch_safe.distributed.group import Group
from launch_safe.distributed.step_consensus import StepConsensus
from launch_safe.guards import sharding
from launch_safe.guards.patching import Call, intercepted, requires, shadowed, wraps
from launch_safe.guards.trainer import around_train, sessions_with
from launch_safe.protocol import config, events, ranks, reports, shm
from launch_safe.protocol.shm import Loop, Phase, StopReason
from launch_safe.runtime import background, context, session, stop
from launch_safe.util.messages import say, warn


class _CutShort(BaseException):
    """Leaves an evaluation for which there is no time. Its argument is the `StopReason`."""


@requires(
    "Trainer.train(trial) Trainer._save_checkpoint(model,trial) Trainer._finish_current_push",
    "Trainer.model_wrapped Trainer.callback_handler Trainer.control",
    "Trainer._maybe_log_save_evaluate CallbackHandler.on_save",
)
def stop_in_time(module: Any) -> None:
    around_train(module, _control)

    @wraps(module.CallbackHandler, "on_prediction_step")
    def _after_batch(call: Call) -> Any:
        control = call()
        for _, own in sessions_with(callback_handler=call[0]):
            if isinstance(own.stop, _TrainerStop):
                own.stop.after_batch()
        return control

    @wraps(module.Trainer, "save_model", "push_to_hub")
    def _refuse(call: Call) -> Any:
        if stop.has_stopped():  # A `finally` must not publish the half-trained model.
            stop.exit_stopped()
        return call()


def _control(call: Call, own: session.TrainingSession) -> Iterator[None]:
    # A search cannot be resumed, nor can a training that a callback of another one runs.
    trainer, is_nested = call[0], any(other.stop for _, other in session.running())
    can_stop = call["trial"] is None and not is_nested
    state = shm.own()
    if not is_nested:
        state.loop = Loop.NONE if can_stop else Loop.SEARCH
    if not can_stop or not (group := context.group_for(trainer.args.world_size, "stop")):
        yield
        return
    own.stop = controller = _TrainerStop(trainer, own, group)
    step_end, timed_save = controller.step_end, controller.timed_save
    try:
        with intercepted(trainer, _maybe_log_save_evaluate=step_end, _save_checkpoint=timed_save):
            yield
    finally:
        state.loop = Loop.NONE
        if not stop.has_stopped():
            stop.release_signals()


class _TrainerStop(stop.StopController):
    def __init__(self, trainer: Any, own: session.TrainingSession, group: Group) -> None:
        keys = group.job.next_round(ranks.STOP) if group.job else None
        steps, batches = (keys and keys.under(name) for name in (ranks.STEPS, ranks.BATCHES))
        super().__init__(StepConsensus(steps, group.rank, "the end of a step"))
        self._batches = StepConsensus(batches, group.rank, "an evaluation")
        self._trainer, self._session, self._group = trainer, own, group
        self._step = self._saved_step = -1
        self._order = 0  # the `Control.save` that rank 0 is obeying
        self._last_step_end = self._last_save = time.monotonic()
        self._may_cut_short = self._is_due = self._was_eventful = False

    def step_end(self, upstream: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run `_maybe_log_save_evaluate`, which follows each step and each epoch, and decide."""
        state, control, estimator = self._trainer.state, self._trainer.control, self.estimator
        began, is_new = time.monotonic(), state.global_step != self._step
        stop.hold_signals(can_save=True)  # Before the first step there was nothing to save.
        if self._step < 0:
            shm.own().loop, shm.own().plain_sigint = Loop.TRAINER, stop.has_plain_sigint()
        elif is_new:
            self.note_step(began - self._last_step_end)
        self._step, evaluates = state.global_step, control.should_evaluate
        if evaluates:
            self._saved_step = -1  # It moves the best metric, and perhaps the schedule.
            self._may_cut_short = _evaluates_plainly(self._trainer)
        eventful, result = evaluates or control.should_save, None
        try:
            result = upstream(*args, **kwargs)
        except _CutShort as cut:
            self._stop(cut.args[0], "; its evaluation is left out")
        finally:
            if evaluates:
                took = time.monotonic() - began
                estimator.longest_evaluation = max(estimator.longest_evaluation, took)
            self._may_cut_short = False
        control = self._trainer.control
        # Without the `data` guard a resume would skip the end of an epoch, so that comes first.
        epoch_ends = is_new and (control.should_epoch_stop or (state.epoch or 0) % 1 == 0)
        # One turn for each step, since the passes of a stream may end on one rank alone. Before 5.0
        # an epoch may also end with gradients that only the next one's first step uses.
        has_stepped = is_new and state.global_step != self._session.first_step
        self._is_due = (self._is_due or has_stepped or eventful) and not self._session.unstepped
        self._was_eventful |= bool(eventful)
        if self._is_due and not control.should_training_stop and not epoch_ends:
            self._session.points[session.STEP_END] += 1
            action = self.consensus.step(stop.stop_request(), self._decide, self._was_eventful)
            self._is_due = self._was_eventful = False
            if action == stop.SAVE:
                self._save()
                self._answer_order()
            elif action == stop.SAVE_WITHOUT_ROTATION:
                with shadowed(self._trainer.args, save_total_limit=None, push_to_hub=False):
                    self._save()
                self._answer_order()
            elif action == stop.RAISE:
                background.finish()
            elif action:
                self._stop(action)
        self._last_step_end = time.monotonic()
        return result

    def _decide(self, request: int, ahead: int) -> int:
        if background.has_failed():
            return stop.RAISE
        state, estimator, left = self._trainer.state, self.estimator, self.time_left()
        if not request and left < math.inf:
            if not estimator.parameters:
                estimator.parameters = sharding.parameter_count(self._trainer.model)
            to_go = state.max_steps - state.global_step
            request = estimator.decide(request, left, ahead, to_go, self._evaluates_within(ahead))
        every = config.current().save_every
        is_due = every and time.monotonic() - self._last_save >= every
        own, order = shm.own(), shm.control().save
        own.plain_sigint = stop.has_plain_sigint()  # A callback or a debugger may have changed it.
        self._order = order if order > own.save_number else 0
        if self._order and shm.control().is_unasked:
            return request or stop.SAVE_WITHOUT_ROTATION
        return request or (stop.SAVE if is_due or self._order else 0)

    def _answer_order(self) -> None:
        """Tell the launcher which commit answers its order to save. Only rank 0 has one."""
        own, order, step, save = shm.own(), self._order, self._step, self._session.last_save

        def answer() -> None:
            own.save_call = self._session.call
            own.save_step = step if save and save.about.step == step else -1
            own.saves_weights_only = sharding.by_transformers(self._trainer)
            own.save_number = order

        if order and self._trainer.args.save_only_model:
            background.after_commit(answer)  # The step may have an earlier one, of the weights.
        elif order:
            answer()

    def _evaluates_within(self, ahead: int) -> bool:
        args, state = self._trainer.args, self._trainer.state
        strategy = getattr(args, "eval_strategy", None) or getattr(args, "evaluation_strategy", "")
        if strategy == "epoch" and state.epoch:
            period = state.global_step / state.epoch
        elif strategy == "steps":
            period = state.eval_steps
        else:
            return False
        return not period or (state.global_step + ahead + 1) // period > state.global_step // period

    def after_batch(self) -> None:
        """Cut an evaluation short for SIGTERM or the deadline. After SIGUSR1 it runs to its end."""
        control = self._trainer.control

        def decide(request: int, _: int) -> int:
            if request == StopReason.TERMINATED:
                return request
            late = not control.should_training_stop and self.time_left() < self.estimator.margin
            return StopReason.DEADLINE if late else 0

        may_cut = self._may_cut_short and control.should_evaluate
        if may_cut and (reason := self._batches.step(stop.stop_request(), decide)):
            raise _CutShort(reason)

    def timed_save(self, upstream: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        background.finish()
        began, trainer = time.monotonic(), self._trainer
        with shm.phase(Phase.SAVING):
            result = upstream(*args, **kwargs)
        if not background.is_in_flight():
            stop.note_save(time.monotonic() - began)
        if not trainer.args.save_only_model:  # No training resumes from the weights alone.
            self._saved_step, self._last_save = trainer.state.global_step, time.monotonic()
        return result

    def _save(self) -> None:
        trainer = self._trainer
        if self._saved_step != trainer.state.global_step:
            trainer.control.should_save = True
            # Of a model that transformers has split, rank 0 would save only its own optimizer.
            with shadowed(trainer.args, save_only_model=sharding.by_transformers(trainer)):
                trainer._save_checkpoint(trainer.model_wrapped, None)
            self._last_save = time.monotonic()
            handler = trainer.callback_handler
            trainer.control = handler.on_save(trainer.args, trainer.state, trainer.control)

    def _stop(self, reason: int, remark: str = "") -> None:
        trainer, group, step = self._trainer, self._group, self._trainer.state.global_step
        self.announce(reason, step)
        if group.rank == 0:
            say(f"{shm.REASONS[reason]}: saving step {step} and stopping{remark}")
        self._session.interrupted = True
        with shadowed(trainer.args, hub_always_push=True):
            background.finish()
            self._save()
        group.barrier("save")
        if group.rank == 0 and (obstacle := _obstacle_to_resume(trainer)):
            warn(f"the training cannot be resumed from step {step}: {obstacle}")
            reports.event(events.Unresumable(obstacle, step, shm.own().call))
        group.barrier("check the save")
        shm.own().saved = True  # From here on, the launcher bounds the time.
        trainer._finish_current_push()
        stop.exit_stopped()


def _evaluates_plainly(trainer: Any) -> bool:
    """Return False for a script's own evaluation: it may swap weights, or differ by rank."""
    methods = [getattr(trainer, name) for name in ("evaluate", "evaluation_loop")]
    methods += [callback.on_evaluate for callback in trainer.callback_handler.callbacks]
    homes = (getattr(method, "__module__", None) or "" for method in methods)
    return all(home.startswith(("transformers.", "trl.")) for home in homes)


def _obstacle_to_resume(trainer: Any) -> str | None:
    """Say why no later attempt can resume from the save of this stop."""
    if sharding.by_transformers(trainer):
        return (
            "only its weights are saved, since transformers cannot save the optimizer of a model "
            "with a DistributedConfig. To resume, shard it with FSDP or DeepSpeed instead."
        )
    name = f"checkpoint-{trainer.state.global_step}"
    if (save := session.of(trainer).last_save) and save.target.name == name:
        return None
    folder = Path(trainer.args.output_dir, name)
    found = validate.validate_folder(folder, layouts.TRAINER)
    if not found.is_torn:
        if not config.current().resume and not manifest.peek(folder):
            warn(
                f"{folder} was not saved through launch-safe, so a later attempt starts again "
                "unless the script asks to resume or the job has --resume."
            )
        return None
    return (
        f"in {folder}, {found.reason}. Have {type(trainer).__name__}._save_checkpoint call "
        "that of the base class."
    )
