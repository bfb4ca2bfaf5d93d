"""The `resume` guard's part in a restart or a requeue: a `train()` call continues where it was.

Upstream, in every version, starts again unless the script asks otherwise. Asked to resume a
training that had ended, it takes one step too many, and it forgets early stopping's count.

A call is recognized by digests of its data and settings. Counting calls is not enough: a script
may skip the folds or stages that it has finished.
"""

import contextlib
import copy
import functools
import hashlib
import re
import sys
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import layouts, validate
from launch_safe.guards.patching import Call, replace, wraps
from launch_safe.guards.trainer import sessions_with
from launch_safe.protocol import config, events, reports
from launch_safe.runtime import context, own_checkpoints, session
from launch_safe.util.paths import absolute

_SETTINGS = ("seed", "learning_rate", "max_steps", "num_train_epochs")
_MORE_SETTINGS = """
    data_seed weight_decay warmup_steps warmup_ratio lr_scheduler_type optim adam_beta1 adam_beta2
    max_grad_norm label_smoothing_factor per_device_train_batch_size save_strategy save_steps
    """.split()
_MODEL_SETTINGS = ("model_type", "hidden_size", "num_hidden_layers")
_CALLBACKS = "transformers.trainer_callback"


class _LastStep(int):
    """Upstream divides the step to count the epochs done. This one says that all are."""

    def __floordiv__(self, _: int) -> int:
        return sys.maxsize


def install(module: Any) -> None:
    load = module.TrainerState.load_from_json.__func__

    @functools.wraps(load)
    def _load(*args: Any, **kwargs: Any) -> Any:
        state = load(*args, **kwargs)
        for trainer, own in session.running()[-1:]:
            if not own.continuation or own.has_begun:
                break
            if own.continuation.is_over or 0 < trainer.args.max_steps <= state.global_step:
                state.global_step = _LastStep(state.global_step)
                trainer.args.ignore_data_skip = True  # 4.x would replay each of those epochs.
        return state

    replace(module.TrainerState, "load_from_json", classmethod(_load))

    @wraps(module.CallbackHandler, "on_train_begin")
    def _begin(call: Call) -> Any:
        for trainer, own in sessions_with(callback_handler=call[0]):
            if own.is_running and own.is_recorded:
                _on_begin(trainer, own)
        return call()


def _on_begin(trainer: Any, own: session.TrainingSession) -> None:
    step = trainer.state.global_step = int(trainer.state.global_step)
    own.has_begun, own.first_step = True, step
    if own.continuation:
        _restore_callbacks(trainer)
    if own.resumed_from is not None:
        reports.event(events.Resume(absolute(own.resumed_from), own.call, step))
    about = absolute(trainer.args.output_dir), data_digest(trainer), bool(own.continuation)
    training = own.training.id if own.training else None
    reports.event(events.Train(own.call, step, trainer.state.max_steps, *about, training))


def keep_output(module: Any) -> None:
    """Turn `overwrite_output_dir` off for a resume: with it, scripts wipe or ignore the folder."""

    @wraps(module.TrainingArguments, "__post_init__")
    def _post_init(call: Call) -> None:
        call()
        if getattr(call[0], "overwrite_output_dir", False) and _will_resume(call[0].output_dir):
            call[0].overwrite_output_dir = False


def _will_resume(folder: str) -> bool:
    told = config.current()
    if told.resume:
        return bool(validate.candidates(Path(folder), layouts.TRAINER))
    return config.is_later_attempt() and any(
        saved.run == context.run_id() or own_checkpoints.may_be_of(told.launch, saved)
        for saved in own_checkpoints.latest_of_each(own_checkpoints.saved_in(folder))
    )


def _restore_callbacks(trainer: Any) -> None:
    """Restore their counters alone: the script has just given them the arguments it wants."""
    for name, saved in (getattr(trainer.state, "stateful_callbacks", None) or {}).items():
        callbacks = [c for c in trainer.callback_handler.callbacks if type(c).__name__ == name]
        states = saved[-len(callbacks) :] if isinstance(saved, list) else [saved]
        for callback, data in zip(callbacks, states):
            vars(callback).update(data.get("attributes", {}))


def _digest(facts: list[Any]) -> str:
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(facts))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def data_digest(trainer: Any) -> str:
    """Digest the data and main settings. It fetches no sample, which could use random numbers."""
    data = trainer.train_dataset
    facts = [getattr(trainer.args, name) for name in _SETTINGS]
    with contextlib.suppress(Exception):  # A dataset can be anything.
        facts += [getattr(data, "_fingerprint", None), len(data)]
        facts.append(data[:2] if type(data) is list else list(getattr(data, "indices", ())[:64]))
    return _digest(facts)


def settings_digest(trainer: Any) -> str:
    """Digest what is the same in every attempt, even if the dataset's fingerprint is random."""
    facts = [getattr(trainer.args, name, None) for name in (*_SETTINGS, *_MORE_SETTINGS)]
    with contextlib.suppress(Exception):  # So can a model's config.
        facts += [getattr(trainer.model.config, name, None) for name in _MODEL_SETTINGS]
    with contextlib.suppress(Exception):
        facts.append(len(trainer.train_dataset))
    return _digest(facts)


def progress(trainer: Any) -> str:
    """Say, during a save, whether the training ends with it."""
    args, state = trainer.args, trainer.state
    if trainer.control.should_training_stop:
        # A script's own callback may also stop a training that is to be resumed.
        stopped_early = any(
            callback.early_stopping_patience_counter >= callback.early_stopping_patience
            for callback in trainer.callback_handler.callbacks
            if isinstance(callback, sys.modules[_CALLBACKS].EarlyStoppingCallback)
        )
        is_over = stopped_early or state.global_step >= state.max_steps
        return own_checkpoints.ENDED if is_over else own_checkpoints.UNKNOWN
    every = state.save_steps if args.save_strategy == "steps" else 0
    is_due = every and state.max_steps // every > state.global_step // every
    if is_due or args.save_strategy == "epoch" or _saves_last_step(trainer):
        return own_checkpoints.UNFINISHED
    return own_checkpoints.UNKNOWN


def _saves_last_step(trainer: Any) -> bool:
    """Ask upstream's own rule, since only later versions save there."""
    with contextlib.suppress(Exception):  # A script that replaces that rule may not fit it.
        upstream, state = sys.modules[_CALLBACKS], copy.copy(trainer.state)
        state.global_step, control = state.max_steps, upstream.TrainerControl()
        upstream.DefaultFlowCallback().on_step_end(trainer.args, state, control)
        return bool(control.should_save)
    return False
