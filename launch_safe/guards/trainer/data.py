"""The `data` guard for Trainer: a resume returns to the recorded place in the data.

Upstream, in every version, works that place out from the step. That is wrong for a stream after
its first pass, for another batch or number of ranks, and before 4.46 for accumulation that does
not divide the epoch. It also skips the end of an epoch whose last step it has saved.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

from launch_safe.guards.patching import Call, replace, requires, wraps
from launch_safe.guards.trainer import around_train
from launch_safe.guards.trainer.position import Recorder
from launch_safe.guards.trainer.restore import Restorer
from launch_safe.runtime import context
from launch_safe.runtime.session import TrainingSession

# For each `train()` call that runs, the innermost last. None for one that does not resume.
_restorers: list[Restorer | None] = [None]


@requires(
    "Trainer._load_rng_state Trainer._maybe_log_save_evaluate Trainer._train_batch_size",
    "Trainer.create_scheduler(num_training_steps) Trainer.store_flos Trainer.current_flos",
    "Trainer.train(trial) Trainer._inner_training_loop Trainer.accelerator Trainer.control",
    "Trainer.callback_handler CallbackHandler.call_event CallbackHandler.train_dataloader",
    "Trainer.get_eval_dataloader speed_metrics(split,start_time)",
    "deepspeed_init(num_training_steps)",
)
def follow_data(module: Any) -> None:
    around_train(module, _follow)
    replace(module.logger, "filters", [*module.logger.filters, _hide_false_note])
    load = module.TrainerState.load_from_json.__func__

    @functools.wraps(load)
    def _load(*args: Any, **kwargs: Any) -> Any:
        state = load(*args, **kwargs)
        if (restorer := _restorers[-1]) and restorer.is_loading:
            state.global_step = _Step(state.global_step)
        return state

    replace(module.TrainerState, "load_from_json", classmethod(_load))

    @wraps(module, "speed_metrics")
    def _speed(call: Call) -> Any:
        if (restorer := _restorers[-1]) and call["split"] == "train":
            call["start_time"] -= restorer.recorder.sums.earlier_seconds
        return call()

    @wraps(module, "deepspeed_init")
    def _init(call: Call) -> Any:
        if (restorer := _restorers[-1]) and call["num_training_steps"]:
            call["num_training_steps"] = restorer.last_step(call["num_training_steps"])
        return call()


def _follow(call: Call, own: TrainingSession) -> Iterator[None]:
    trainer, restorer = call[0], None
    group = context.group_for(trainer.args.world_size, "resume") if call["trial"] is None else None
    with contextlib.ExitStack() as stack:
        if group:
            recorder = Recorder(trainer, own, group, stack)
            restorer = Restorer(recorder, own.resumed_from, stack) if own.resumed_from else None
        _restorers.append(restorer)
        stack.callback(_restorers.pop)
        yield
    if restorer:
        restorer.check_end()


def _hide_false_note(record: logging.LogRecord) -> bool:
    is_expected = (restorer := _restorers[-1]) and restorer.has_resumed_at_end
    return not (is_expected and "single sample in your epoch_iterator" in str(record.msg))


class _Step(int):
    """The saved step. Trainer divides it by the steps per epoch, for the epoch and the batch."""

    def __floordiv__(self, per_epoch: int) -> int:
        restorer = _restorers[-1]
        return restorer.find_start(int(self), per_epoch) if restorer else int(self) // per_epoch

    def __mod__(self, per_epoch: int) -> int:
        restorer = _restorers[-1]
        return _Batches(restorer.recorder.batches) if restorer else int(self) % per_epoch


class _Batches(int):
    """Trainer takes it for steps, and multiplies it by the accumulation."""

    def __mul__(self, _: int) -> int:
        return int(self)
