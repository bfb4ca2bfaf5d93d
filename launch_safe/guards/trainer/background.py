"""Says whether a Trainer's checkpoint may be saved in the background, and what waits for it.

Upstream calls `on_save` with the checkpoint complete, and a subclass may read what the base class
has just written. Under `auto`, any code that could rely on that keeps the save in the foreground.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launch_safe.guards import sharding
from launch_safe.guards.patching import Call, wraps
from launch_safe.protocol import config
from launch_safe.runtime import background
from launch_safe.runtime.session import TrainingSession

_SMALL = 100e6  # bytes
_OPTIMIZER_BYTES = 8  # for each trained parameter: Adam's
_SAVING_METHODS = (
    *("_maybe_log_save_evaluate", "_save_checkpoint", "save_model", "_save"),
    *("_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state"),
)
# TRL's trainers add a model card or small files, through calls that wait for the commit.
_KNOWN_LIBRARIES = ("transformers", "peft", "trl", "launch_safe")
# Whether each of upstream's trackers reads the checkpoint in `on_save`.
_UPLOADS: dict[str, Callable[[Any], object]] = {
    "WandbCallback": lambda tracker: tracker._log_model == "checkpoint",
    "MLflowCallback": lambda tracker: tracker._initialized and tracker._log_artifacts,
    "NeptuneCallback": lambda tracker: tracker._log_checkpoints,
    "ClearMLCallback": lambda tracker: tracker._initialized and tracker._log_model,
    "FlyteCallback": lambda tracker: tracker.sync_checkpoints,
    "DVCLiveCallback": lambda tracker: tracker._log_model == "all",
    **dict.fromkeys(("TrainerCallback", "TrackioCallback", "SwanLabCallback"), lambda _: False),
}


def offer(trainer: Any, own: TrainingSession, target: Path) -> background.Offer | None:
    """Return None where no step follows, or the script has called the save itself."""
    control = trainer.control
    goes_on = own.is_running and not own.interrupted and not control.should_training_stop
    if not (goes_on and control.should_save and background.is_wanted(_size(trainer) >= _SMALL)):
        return None
    from launch_safe.guards import deferred_writes

    obstacle = None
    if config.current().background_saves == "auto":
        if reader := _reader(trainer):
            obstacle = f"{reader} may read them. With --background-saves on, most reads wait"
        elif target.exists():
            obstacle = f"{target} exists, and another process could take its files for the new ones"
    return deferred_writes.offer(trainer.accelerator, obstacle)


def _size(trainer: Any) -> float:
    """Estimate the checkpoint's bytes."""
    model, size, seen = trainer.model, 0, 0
    saves_frozen = not hasattr(model, "peft_config")
    per_trained = 0 if trainer.args.save_only_model else _OPTIMIZER_BYTES
    for weight in model.parameters():
        seen += (count := getattr(weight, "ds_numel", weight.numel()))
        if weight.requires_grad or saves_frozen:
            size += count * (weight.element_size() + per_trained * weight.requires_grad)
    return size * (sharding.parameter_count(model) / max(seen, 1) if trainer.is_fsdp_enabled else 1)


def _reader(trainer: Any) -> str | None:
    """Name a callback or a subclass that may read the checkpoint as soon as it is saved."""
    for callback in trainer.callback_handler.callbacks:
        if _reads_on_save(callback):
            return f"the callback {type(callback).__name__}"
    methods = [(trainer, name) for name in _SAVING_METHODS] + [(trainer.model, "save_pretrained")]
    for owner, name in methods:
        if hasattr(owner, name) and _library(getattr(owner, name)) not in _KNOWN_LIBRARIES:
            return f"{type(owner).__name__}.{name}"
    return None


def _reads_on_save(callback: Any) -> bool:
    method = callback.on_save
    uploads = _UPLOADS.get(getattr(method, "__qualname__", "").partition(".")[0])
    try:
        return _library(method) != "transformers" or not uploads or bool(uploads(callback))
    except AttributeError:  # The tracker has changed inside.
        return True


def _library(method: Any) -> str:
    while isinstance(method, functools.partial) and _library(method.func) == "launch_safe":
        method = method.args[0]  # `intercepted` has wrapped it.
    return (getattr(method, "__module__", None) or "").partition(".")[0]


def wait_where_needed(module: Any) -> None:
    """Wait for the save in flight before upstream looks at checkpoints at the training's end."""

    def _after_commit(call: Call) -> Any:
        background.finish()
        return call()

    wraps(module.Trainer, "_load_best_model")(_after_commit)
    wraps(module.CallbackHandler, "on_train_end")(_after_commit)

    @wraps(module.CallbackHandler, "on_step_end")
    def _step(call: Call) -> Any:
        background.finish_if_committed()
        return call()
