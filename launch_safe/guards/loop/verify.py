"""The `verify` guard for `Accelerator.save_state` and `load_state`.

No upstream version checks what `load_state` and the script's hooks have brought back.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from launch_safe.checkpoint import records
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.checkpoint.layouts.records import FINGERPRINT
from launch_safe.distributed.group import Group
from launch_safe.distributed.job import say_once
from launch_safe.guards import fingerprint, tensors, verification
from launch_safe.protocol import events, reports, training
from launch_safe.protocol.training import Comparison, Fingerprint
from launch_safe.util.messages import listed
from launch_safe.util.paths import absolute


def _parts(accelerator: Any, with_optimizer: bool) -> list[tensors.Part]:
    """List the parts of all prepared models. The names of the second start with `1:`."""
    is_deepspeed, found = accelerator.distributed_type == "DEEPSPEED", []
    states = () if is_deepspeed else (dict(each.state) for each in accelerator._optimizers)
    optimizers = SimpleNamespace(state=ChainMap(*states))
    for number, model in enumerate(accelerator._models):
        engine = model if is_deepspeed and hasattr(model, "zero_optimization") else None
        inner = model.module if engine or isinstance(model, tensors.REPLICATING) else model
        for part in tensors.parts(inner, optimizers, engine):
            if with_optimizer or part.is_weight:
                found.append(replace(part, name=f"{number}:{part.name}") if number else part)
    return found


def record(accelerator: Any, group: Group, folder: Path) -> None:
    """Add the fingerprint to a save. All of `group` call it."""
    if accelerator._models:
        verification.record(group, folder, lambda: (_parts(accelerator, True), None), dict)


def _compare(accelerator: Any, saved: Fingerprint | None, with_optimizer: bool) -> Comparison:
    with contextlib.suppress(Exception):  # It then counts as not verified.
        if saved:
            has_own = saved.replicas_agree or accelerator.is_main_process
            parts = _parts(accelerator, with_optimizer)
            return fingerprint.compare(saved.tensors, [p for p in parts if p.is_split or has_own])
    return Comparison()


def has_weights_of(accelerator: Any, checkpoint: Path) -> bool:
    found = _compare(accelerator, records.read(Fingerprint, checkpoint / FINGERPRINT), False)
    return "weights" in found.compared and not found.weights


class Load:
    def __init__(
        self, accelerator: Any, path: Path, with_optimizer: bool, step: int, is_ours: bool
    ) -> None:
        """`is_ours`: launch-safe, and not the script, has chosen the checkpoint."""
        self._accelerator, self._path, self._step, self._is_ours = accelerator, path, step, is_ours
        self._with_optimizer = with_optimizer and bool(accelerator._optimizers)
        self._saved = records.read(Fingerprint, path / FINGERPRINT)
        self._found = Comparison()

    def _compare(self) -> Comparison:
        return _compare(self._accelerator, self._saved, self._with_optimizer)

    def is_as_saved(self, group: Group, announce: bool) -> bool:
        """All of `group` call it, right after the load."""
        self._found = self._compare()
        found = group.agree(training.COMPARE_TENSORS, self._found, verification.united)
        is_same = not (found.weights or found.frozen or found.optimizer)
        if is_same and announce:
            self._announce(found)
        return is_same

    def report(self) -> None:
        """Say what still differs. It waits for no other rank."""
        found, path = verification.in_both(self._found, self._compare()), self._path
        self._announce(found)
        if (lost := verification.lost(found)) and self._is_ours:
            raise CheckpointError(verification.refusal(path, lost))
        for text in verification.warnings(path, found):
            say_once(f"warning: {text}", topic=f"{text[:24]} {path}")

    def _announce(self, found: Comparison) -> None:
        parts = {part: True for kind, part in training.PARTS.items() if kind in found.compared}
        parts.update({part: False for kind, part in training.PARTS.items() if getattr(found, kind)})
        same, other = ([p for p in parts if parts[p] is result] for result in (True, False))
        if parts:
            reports.event(events.Verified(absolute(self._path), 0, self._step, same, other))
        if same and self._accelerator.is_main_process:
            say_once(f"verified against {self._path.name}: {listed(same)}")
