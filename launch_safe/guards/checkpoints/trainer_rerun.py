"""The `resume` guard's part in a restart or a requeue: a `train()` call goes on where it was.

Upstream, in every version, starts again unless the script asks otherwise. Asked to resume a
training that had ended, it takes one step too many, and it forgets early stopping's count.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import names, survey
from launch_safe.coordination import brief, reports
from launch_safe.guards.checkpoints import calls, own_checkpoints, saving
from launch_safe.guards.patching import Wrapper, replace, wraps
from launch_safe.paths import absolute
from launch_safe.runs.ownership import latest_of_each, may_be_of


@dataclass(frozen=True)
class Rerun:
    path: str
    is_over: bool  # the call had ended at that checkpoint


@dataclass
class _Call:
    trainer: Any
    number: int
    path: Any
    rerun: Rerun | None
    training: dict[str, Any]  # for its manifests; empty in a search trial
    has_begun: bool = False


class _LastStep(int):
    """Upstream divides the step to count the epochs done. This one says that all are."""

    def __floordiv__(self, _: int) -> int:
        return sys.maxsize


_calls: list[_Call] = []


@contextlib.contextmanager
def recorded(
    trainer: Any, number: int, path: Any, rerun: Rerun | None, training: dict[str, Any]
) -> Iterator[None]:
    _calls.append(_Call(trainer, number, path, rerun, training))
    if training:
        saving.describers[number] = lambda: {**training, "progress": calls.progress(trainer)}
    skips = trainer.args.ignore_data_skip
    try:
        yield
    finally:
        _calls.pop()
        saving.describers.pop(number, None)
        if rerun:
            trainer.args.ignore_data_skip = skips
    reports.event("trained", call=number, step=trainer.state.global_step)


def chose_checkpoint() -> bool:
    """Whether launch-safe, and not the script, chose what the running `train()` resumes from."""
    return bool(_calls and _calls[-1].rerun)


def install(module: Any) -> None:
    load = module.TrainerState.load_from_json.__func__

    @functools.wraps(load)
    def _load(*args: Any, **kwargs: Any) -> Any:
        state = load(*args, **kwargs)
        if _calls and (call := _calls[-1]).rerun and not call.has_begun:
            given = call.trainer.args
            if call.rerun.is_over or 0 < given.max_steps <= state.global_step:
                state.global_step = _LastStep(state.global_step)
                given.ignore_data_skip = True  # 4.x would replay each of those epochs.
        return state

    replace(module.TrainerState, "load_from_json", classmethod(_load))

    @wraps(module.CallbackHandler, "on_train_begin")
    def _begin(original: Wrapper, handler: Any, *args: Any, **kwargs: Any) -> Any:
        if _calls and (call := _calls[-1]).trainer.callback_handler is handler:
            _on_begin(call)
        return original(handler, *args, **kwargs)


def _on_begin(call: _Call) -> None:
    trainer, state = call.trainer, call.trainer.state
    state.global_step, call.has_begun = int(state.global_step), True
    if call.rerun:
        _restore_callbacks(trainer)
    if isinstance(call.path, (str, os.PathLike)):
        path = absolute(call.path)
        reports.event("resume", path=path, call=call.number, step=state.global_step)
    folder = absolute(trainer.args.output_dir)
    about = {"folder": folder, "mark": calls.mark(trainer), "goes_on": bool(call.rerun)}
    if call.training:
        about["training"] = call.training["id"]
    reports.event("train", call=call.number, step=state.global_step, steps=state.max_steps, **about)


def _restore_callbacks(trainer: Any) -> None:
    """Their counters alone: the script has just built them with the arguments that it wants."""
    for name, saved in (getattr(trainer.state, "stateful_callbacks", None) or {}).items():
        callbacks = [c for c in trainer.callback_handler.callbacks if type(c).__name__ == name]
        states = saved[-len(callbacks) :] if isinstance(saved, list) else [saved]
        for callback, data in zip(callbacks, states):
            vars(callback).update(data.get("attributes", {}))


def keep_output(module: Any) -> None:
    """Turn `overwrite_output_dir` off for a resume: with it, scripts wipe or ignore the folder."""

    @wraps(module.TrainingArguments, "__post_init__")
    def _post_init(original: Wrapper, args: Any) -> None:
        original(args)
        if getattr(args, "overwrite_output_dir", False) and _will_resume(args.output_dir):
            args.overwrite_output_dir = False


def _will_resume(folder: str) -> bool:
    if brief.current().resume:
        return bool(survey.candidates(Path(folder), names.TRAINER))
    if not brief.is_later_attempt():
        return False
    launch, latest = own_checkpoints.launch(), latest_of_each(own_checkpoints.saved_in(folder))
    return any(s.run == saving.run_id() or may_be_of(launch, s) for s in latest)
