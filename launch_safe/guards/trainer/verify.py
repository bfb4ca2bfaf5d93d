"""The `verify` guard: a save records a fingerprint, and a resume is compared with it.

No upstream version checks what it has loaded. Weights under other names, an optimizer that a
loader has left empty and changed settings all pass in silence.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from launch_safe.checkpoint import records
from launch_safe.checkpoint.errors import CheckpointError, collective_errors
from launch_safe.checkpoint.layouts.records import FINGERPRINT
from launch_safe.distributed.group import Group
from launch_safe.guards import fingerprint, tensors, verification
from launch_safe.guards.patching import Call, intercepted, requires
from launch_safe.guards.trainer import ENGINES, around_train
from launch_safe.protocol import codec, events, reports, training
from launch_safe.protocol.training import Comparison, Fingerprint
from launch_safe.runtime import context
from launch_safe.runtime.session import TrainingSession
from launch_safe.util.messages import listed
from launch_safe.util.paths import absolute

_SETTINGS = """
    seed data_seed learning_rate lr_scheduler_type warmup_steps warmup_ratio optim weight_decay
    adam_beta1 adam_beta2 adam_epsilon max_grad_norm label_smoothing_factor
    num_train_epochs dataloader_drop_last
    """.split()


@requires(
    f"{ENGINES} Trainer.train(trial) Trainer.model_wrapped Trainer.optimizer Trainer.lr_scheduler",
    "Trainer.callback_handler CallbackHandler.call_event",
)
def verify_resume(module: Any) -> None:
    around_train(module, _verify)


def _verify(call: Call, own: TrainingSession) -> Iterator[None]:
    trainer, is_trial = call[0], call["trial"] is not None
    own.on_save.append(partial(_record, trainer))
    group = context.group_for(trainer.args.world_size, "resume") if own.resumed_from else None
    if not group or is_trial or not own.resumed_from:
        yield
        return
    check = _Check(trainer, own, group, Path(own.resumed_from))
    with intercepted(trainer.callback_handler, call_event=check.event):
        yield


def parts_of(trainer: Any) -> list[tensors.Part]:
    engine = trainer.model_wrapped if trainer.is_deepspeed_enabled else None
    return list(tensors.parts(trainer.model, trainer.optimizer, engine))


def _schedule(trainer: Any) -> dict[str, object]:
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    found = {
        "step": getattr(scheduler, "last_epoch", getattr(scheduler, "last_batch_iteration", 0))
    }
    for key in ("lr", "weight_decay"):
        values = (group.get(key) for group in getattr(trainer.optimizer, "param_groups", ()))
        found[key] = [float(v) for v in values if isinstance(v, (int, float, torch.Tensor))]
    return codec.loads(dict[str, object], codec.dumps(found))


def _settings(trainer: Any) -> dict[str, str]:
    values = {
        name: getattr(trainer.args, name) for name in _SETTINGS if hasattr(trainer.args, name)
    }
    texts = {name: str(getattr(value, "value", value)) for name, value in values.items()}
    return {**texts, "the last step": f"{trainer.state.max_steps:.0f}"}


def _record(trainer: Any, group: Group, folder: Path) -> None:
    def describe() -> tuple[list[tensors.Part], dict[str, object] | None]:
        if trainer.args.save_only_model:
            return [part for part in parts_of(trainer) if part.is_weight], None
        return parts_of(trainer), _schedule(trainer)

    verification.record(group, folder, describe, partial(_settings, trainer))


class _Check:
    def __init__(self, trainer: Any, own: TrainingSession, group: Group, path: Path) -> None:
        self._trainer, self._session, self._group, self._path = trainer, own, group, path
        self._saved = records.read(Fingerprint, path / FINGERPRINT)
        self._is_due = False

    def event(self, upstream: Callable[..., Any], event: str, *args: Any, **kwargs: Any) -> Any:
        if event == "on_train_begin":
            return self._check_load(lambda: upstream(event, *args, **kwargs))
        if self._is_due and event in ("on_step_begin", "on_train_end"):
            self._is_due = False
            self._conclude(takes_steps=event == "on_step_begin")
        return upstream(event, *args, **kwargs)

    def _check_load(self, callbacks: Callable[[], Any]) -> Any:
        """Look on both sides of the callbacks: one may load weights, or change them on purpose."""
        found, control = self._compare(), callbacks()
        if found and (found.weights or found.frozen or found.optimizer or found.schedule):
            found = verification.in_both(found, self._compare() or found)
        found = self._group.agree(training.COMPARE_TENSORS, found, verification.united)
        self._is_due = bool(found.compared)
        self._report(found)
        return control

    def _compare(self) -> Comparison | None:
        if not (saved := self._saved):
            return None
        with contextlib.suppress(Exception):  # It then counts as not verified.
            has_own = saved.replicas_agree or not self._group.rank
            parts = [part for part in parts_of(self._trainer) if part.is_split or has_own]
            found = fingerprint.compare(saved.tensors, parts)
            if saved.schedule is None:
                return found
            now = _schedule(self._trainer)
            others = [
                f"{k} is {now.get(k)}, not {v}" for k, v in saved.schedule.items() if now[k] != v
            ]
            return replace(found, schedule=others, compared=[*found.compared, "schedule"])
        return None

    def _report(self, found: Comparison) -> None:
        own, path = self._session, self._path
        if own.checks.get(training.WEIGHTS) is False:  # The `resume` guard has named them.
            found = replace(found, weights=[])
        for kind, part in training.PARTS.items():
            if kind in found.compared:
                own.checks[part] = own.checks.get(part, True) and not getattr(found, kind)
        if (lost := verification.lost(found)) and own.continuation:
            with collective_errors(self._group, "cannot resume", path):
                raise CheckpointError(verification.refusal(path, lost))
        for text in verification.warnings(path, found):
            self._warn(text)
        old, new = self._saved.settings if self._saved else {}, _settings(self._trainer)
        changed = [f"{n} was {old[n]} and is {new[n]}" for n in new if old.get(n, new[n]) != new[n]]
        if changed:
            self._warn(f"since {path} was saved, the settings have changed: {listed(changed, 20)}.")

    def _warn(self, text: str) -> None:
        self._group.say_once(f"warning: {text}", topic=f"{text[:24]} {self._session.call}")

    def _conclude(self, takes_steps: bool) -> None:
        own, size = self._session, self._group.size

        def of_all(given: dict[int, dict[str, bool]]) -> dict[str, bool]:
            known = (
                [each[part] for each in given.values() if part in each] for part in training.ALL
            )
            return {part: all(results) for part, results in zip(training.ALL, known) if results}

        checks = self._group.agree(training.COLLECT_CHECKS, own.checks, of_all)
        same, other = ([p for p in checks if checks[p] is result] for result in (True, False))
        step = self._trainer.state.global_step
        reports.event(events.Verified(absolute(self._path), own.call, step, same, other))
        if same:
            text = f"verified against {self._path.name}: {listed(same)}"
            unchecked = [part for part in training.ALL if part not in checks] if takes_steps else []
            text += f"; not checked: {listed(unchecked)}" if unchecked else ""
            model = self._trainer.model_wrapped
            if takes_steps and size > 2 and not getattr(model, "find_unused_parameters", True):
                text += ". DDP sums its first step in another order, so the weights stay only close"
            self._group.say_once(text, topic=f"verified {own.call}")
