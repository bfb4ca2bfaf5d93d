"""The `resume` guard for the weights that Trainer loads, at a resume and as the best model.

transformers saves many models in the layout of their first release: from 4.52 on it renames the
weights of vision-language models, and from 5.0 on it also splits, joins and transposes them. But
Trainer, up to 5.27 at least, loads them by their names in the file. This converts them back, by
upstream's own rules.

In every version, a weight that Trainer does not find keeps the value that it had, with a line in
the log at most.
"""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.distributed.job import say_once
from launch_safe.guards.patching import Call, intercepted, requires, shadowed, wraps
from launch_safe.guards.trainer import ENGINES, around_train
from launch_safe.protocol import training
from launch_safe.runtime import session
from launch_safe.util.messages import counted, listed

_COMPILED = "_orig_mod"
_SAMPLES = 16

Weights = dict[str, Any]


@requires(ENGINES, "Trainer._issue_warnings_after_load PreTrainedModel is_sagemaker_mp_enabled")
def load_all_weights(module: Any) -> None:
    upstream_loads = 0

    @wraps(module.Trainer, *_REPORTS)
    def _load(call: Call) -> Any:
        nonlocal upstream_loads
        upstream_loads += 1
        trainer = call[0]
        model = getattr(trainer.model, _COMPILED, trainer.model)
        # FSDP and DeepSpeed load files of their own, which have the names that are in memory.
        by_engine = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        if by_engine or not isinstance(model, module.PreTrainedModel):
            return call()
        if model is trainer.model and not _may_differ(model):
            return call()
        return _load_converted(trainer, model, call)

    @wraps(module.Trainer, "_save")
    def _save(call: Call) -> Any:
        trainer, folder, result = call[0], call["output_dir"], call()
        is_usual = type(trainer)._load_from_checkpoint is module.Trainer._load_from_checkpoint
        if session.current_save() and is_usual and not trainer.is_deepspeed_enabled:
            _check_adapter(trainer, folder)
        return result

    def checked(trainer: Any, report: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Run `method`, which may be a subclass's that loads more, and report what it missed."""
        # These write to the weights where no parameter shows it.
        if trainer.is_deepspeed_enabled or module.is_sagemaker_mp_enabled():
            return method(*args, **kwargs)
        before, loads = _fingerprints(trainer.model), upstream_loads
        result = method(*args, **kwargs)
        # A subclass that never calls upstream's may have loaded the weights at any other time.
        if upstream_loads > loads and (missed := _untouched(before, trainer.model)):
            what = f"{counted(len(missed), 'trainable weight')} of {len(before)}"
            which = listed((name.replace("_fsdp_wrapped_module.", "") for name in missed), limit=3)
            report(trainer, f"{what} ({which})", *args, **kwargs)
        return result

    def check_loads(call: Call, _: object) -> Iterator[None]:
        methods = {name: partial(checked, call[0], report) for name, report in _REPORTS.items()}
        with intercepted(call[0], **methods):
            yield

    around_train(module, check_loads)


def _check_adapter(trainer: Any, folder: str | None) -> None:
    """Warn at the first save, and not days later at the resume, of weights that PEFT leaves out."""
    model = getattr(trainer.model, _COMPILED, trainer.model)
    path = Path(folder or "", "adapter_model.safetensors")
    adapters = getattr(model, "peft_config", ())
    if not adapters or trainer.is_fsdp_enabled:
        return
    # An adapter's own weights have its name in theirs, and are always saved.
    others = [name for name in _fingerprints(model) if set(adapters).isdisjoint(name.split("."))]
    if not others or not path.is_file():  # A file that is looked at is written in the foreground.
        return
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            saved = set(file.keys())
    except (OSError, SafetensorError):  # The commit reports a damaged file.
        return
    if lost := [name for name in others if name not in saved]:
        say_once(
            f"warning: the checkpoints lack {counted(len(lost), 'trainable weight')} "
            f"({listed(lost, limit=3)}), so a restart or a requeue cannot resume from them. "
            "List them in PEFT's modules_to_save."
        )


def _load_converted(trainer: Any, model: Any, upstream: Call) -> Any:
    """Have upstream read all files, and then convert: one weight's parts may be in several."""
    saved: dict[str, Any] = {}

    def collect(weights: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        saved.update({name.removeprefix(f"{_COMPILED}."): w for name, w in weights.items()})

    quiet = shadowed(trainer, _issue_warnings_after_load=lambda _: None)
    with quiet, shadowed(trainer.model, load_state_dict=collect):
        result = upstream()
    if saved:
        weights = _convert(model, saved) if _may_differ(model) else saved
        trainer._issue_warnings_after_load(model.load_state_dict(weights, False))
    return result


def _fingerprints(model: Any) -> dict[str, tuple[Any, Any]]:
    """Fingerprint each weight that a checkpoint must hold. Tied ones count once."""
    never_saved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    return {
        name: (weight, _fingerprint(weight))
        for name, weight in model.named_parameters()
        if weight.requires_grad and not weight.is_meta and name not in never_saved
        if ".original_module." not in name  # PEFT trains and saves a copy of it.
        if not hasattr(weight, "_is_flat_param")  # FSDP1 writes to a gathered copy of it.
    }


def _fingerprint(weight: Any) -> Any:
    """Combine torch's count of writes with some values: writes to `.data` are not counted."""
    if type(weight) is not torch.nn.Parameter:
        return weight._version
    flat = weight.detach().flatten()
    return weight._version, flat[:: len(flat) // _SAMPLES + 1].tolist()


def _untouched(before: dict[str, tuple[Any, Any]], model: Any) -> list[str]:
    now = dict(model.named_parameters())
    return [
        n for n, (old, seen) in before.items() if now.get(n) is old and _fingerprint(old) == seen
    ]


def _report_resume(trainer: Any, missed: str, *args: Any, **kwargs: Any) -> None:
    path = next(iter((*args, *kwargs.values())), "the checkpoint")
    if not session.of(trainer).continuation:
        say_once(f"warning: {path} did not load {missed}. Their training starts again.")
        session.of(trainer).checks[training.WEIGHTS] = False
        return
    raise CheckpointError(
        f"cannot resume from {path}: it did not load {missed}, so their training would be lost. "
        "Have checkpoints hold them (with PEFT, list them in modules_to_save) and start again. "
        "If the script loads them itself, pass --no-guard resume."
    )


def _report_best(trainer: Any, missed: str, *args: Any, **kwargs: Any) -> None:
    say_once(
        f"warning: {trainer.state.best_model_checkpoint}, the best model, did not load {missed}. "
        "They keep the values of the last step."
    )


_REPORTS = {"_load_from_checkpoint": _report_resume, "_load_best_model": _report_best}


def _may_differ(model: Any) -> bool:
    """Return whether this transformers model may be saved in another layout than it has."""
    return bool(_transforms(model) or getattr(model, "_checkpoint_conversion_mapping", None))


def _convert(model: Any, saved: Weights) -> Weights:
    """Convert saved weights, and empty `saved` to free memory. Unknown ones keep their names."""
    own = model.state_dict()
    if transforms := _transforms(model):
        return _transform(model, own, copy.deepcopy(transforms), saved)
    patterns = model._checkpoint_conversion_mapping
    return {_renamed(name, patterns, own): saved.pop(name) for name in list(saved)}


def _transforms(model: Any) -> list[Any]:
    """Return the transforms that the model was loaded with, which a save reverts."""
    mappings = sys.modules.get("transformers.conversion_mapping")
    if not mappings:  # Before 5.0.
        return []
    used = getattr(model, "_weight_conversions", None)
    return used or mappings.get_model_conversion_mapping(model, add_legacy=False)


def _transform(model: Any, own: Weights, transforms: list[Any], saved: Weights) -> Weights:
    upstream = sys.modules["transformers.core_model_loading"]
    renamings = [each for each in transforms if isinstance(each, upstream.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, upstream.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    has_own_names = saved.keys() <= own.keys()
    result: Weights = {}
    groups: dict[str, Any] = {}
    for name in sorted(saved, key=upstream.dot_natural_key):  # Expert 2 comes before expert 10.
        target, pattern = upstream.rename_source_key(
            name, renamings, converters, model.base_model_prefix, own
        )
        if target not in own or (has_own_names and target != name):
            result[name] = saved.pop(name)
        elif pattern is None:
            result[target] = saved.pop(name)
        else:
            if target not in groups:
                groups[target] = copy.deepcopy(by_pattern[pattern])
            groups[target].add_tensor(target, name, pattern, saved.pop(name))
    for target, group in groups.items():
        for name, value in group.convert(target, model=model, config=model.config).items():
            result[name] = value[0] if isinstance(value, list) else value
    return result


def _renamed(name: str, patterns: dict[str, str], own: Collection[str]) -> str:
    candidates = (name, *(re.sub(old, new, name) for old, new in patterns.items()))
    return next((candidate for candidate in candidates if candidate in own), name)
