"""Describe a `train()` call, and look it up in the run's record.

Counting calls is not enough: a script may skip the folds or stages that it has finished.
"""

from __future__ import annotations

import contextlib
import copy
import hashlib
import re
import sys
from typing import Any

from launch_safe.coordination import brief
from launch_safe.paths import absolute
from launch_safe.runs import ownership, stamps
from launch_safe.runs.ownership import Recalled

_SETTINGS = ("seed", "learning_rate", "max_steps", "num_train_epochs")
_MORE_SETTINGS = """
    data_seed weight_decay warmup_steps warmup_ratio lr_scheduler_type optim adam_beta1 adam_beta2
    max_grad_norm label_smoothing_factor per_device_train_batch_size save_strategy save_steps
    """.split()
_MODEL_SETTINGS = ("model_type", "hidden_size", "num_hidden_layers")


def _digest(facts: list[Any]) -> str:
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(facts))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def mark(trainer: Any) -> str:
    """Digest the data and main settings. It fetches no sample, which could use random numbers."""
    data = trainer.train_dataset
    facts = [getattr(trainer.args, name) for name in _SETTINGS]
    with contextlib.suppress(Exception):  # A dataset can be anything.
        facts += [getattr(data, "_fingerprint", None), len(data)]
        facts.append(data[:2] if type(data) is list else list(getattr(data, "indices", ())[:64]))
    return _digest(facts)


def settings(trainer: Any) -> str:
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
            if isinstance(callback, _upstream().EarlyStoppingCallback)
        )
        is_over = stopped_early or state.global_step >= state.max_steps
        return ownership.ENDED if is_over else ownership.UNKNOWN
    every = state.save_steps if args.save_strategy == "steps" else 0
    is_due = every and state.max_steps // every > state.global_step // every
    if is_due or args.save_strategy == "epoch" or _saves_last_step(trainer):
        return ownership.UNFINISHED
    return ownership.UNKNOWN


def _upstream() -> Any:
    return sys.modules["transformers.trainer_callback"]


def _saves_last_step(trainer: Any) -> bool:
    """Ask upstream's own rule, since only later versions save there."""
    with contextlib.suppress(Exception):  # A script that replaces that rule may not fit it.
        upstream, state = _upstream(), copy.copy(trainer.state)
        state.global_step, control = state.max_steps, upstream.TrainerControl()
        upstream.DefaultFlowCallback().on_step_end(trainer.args, state, control)
        return bool(control.should_save)
    return False


def recall(number: int, output_dir: str, own_mark: str) -> Recalled:
    """On rank 0: find the recorded call that is most like this one."""
    told, here = brief.current(), absolute(output_dir)
    calls = {int(n): call for n, call in told.calls.items() if n.isdecimal() and call["folders"]}

    def likeness(n: int) -> tuple[bool, bool, bool]:
        folders = calls[n]["folders"]
        alike = stamps.masked(here) in map(stamps.masked, folders)
        return here in folders, alike, calls[n].get("mark") == own_mark

    if number not in calls:
        return Recalled(number)
    later = sorted(n for n in calls if n >= number)
    number = max(later, key=likeness)
    known, (same_folder, alike, same_mark) = calls[number], likeness(number)
    is_new = not any(here in call["folders"] for call in calls.values())
    ended, warning = known.get("ended"), None
    # To take an ended call for this one would be to skip a training.
    ours = same_mark and alike if ended is not None else same_folder or is_new
    if ended is not None and same_folder and not ours:
        warning = (
            f"an earlier attempt trained in {here} with other data or settings. This starts anew."
        )
    elif ended is not None and ours and sum(likeness(n) == likeness(number) for n in later) > 1:
        warning = (
            f"this train() is taken for call {number}, which has ended. If the script skips what "
            "it has finished, that is wrong: give each training a folder of its own."
        )
    return Recalled(
        number,
        training=known.get("training"),
        anew=ended is not None and not ours,
        since=known.get("since", 0),
        saved=known.get("saved") if ours else None,
        ended=ended if ours else None,
        folder=(known.get("in") or known["folders"])[0],
        elsewhere=known["folders"] if ours and is_new and told.certain else [],
        warning=warning,
    )
