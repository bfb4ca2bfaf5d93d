"""The `progress` guard: each rank keeps its step and phase on its board.

No upstream version says anything when a job stands still, until a collective times out.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from types import FrameType
from typing import Any

from launch_safe.coordination import board, stacks
from launch_safe.coordination.waiting import repeat
from launch_safe.guards.patching import Wrapper, bind, wraps

_INTERVAL = 0.2
_SMOOTHING = 0.02


def _as_phase(owner: Any, phase: str, *methods: str) -> None:
    def in_phase(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        with board.phase(phase):
            return original(*args, **kwargs)

    for method in methods:
        if hasattr(owner, method):
            wraps(owner, method)(in_phase)


def follow_accelerator(module: Any) -> None:
    _as_phase(module.Accelerator, board.SAVING, "save_state", "save_model")
    _as_phase(module.Accelerator, board.LOADING, "load_state")


def follow_trainer(module: Any) -> None:
    trainer_class, handler_class = module.Trainer, module.CallbackHandler
    _as_phase(trainer_class, board.EVALUATING, "evaluate", "predict", "_evaluate")
    _as_phase(trainer_class, board.SAVING, "_save_checkpoint", "save_model", "push_to_hub")
    _as_phase(trainer_class, board.SAVING, "_finish_current_push")
    _as_phase(trainer_class, board.LOADING, "_load_best_model")
    _as_phase(handler_class, board.SAVING, "on_save")
    _as_phase(handler_class, board.EVALUATING, "on_evaluate")
    _as_phase(handler_class, board.RUNNING, "on_train_end")

    @wraps(trainer_class, "train")
    def _train(original: Wrapper, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        resumes = bind(original, trainer, *args, **kwargs).arguments["resume_from_checkpoint"]
        with board.phase(board.LOADING if resumes else board.RUNNING):
            return original(trainer, *args, **kwargs)

    @wraps(handler_class, "call_event")
    def _event(
        original: Wrapper, handler: Any, event: str, args: Any, state: Any, *rest: Any, **more: Any
    ) -> Any:
        own = board.own()
        own.beats += 1
        if event == "on_step_end":
            own.step = state.global_step
        elif event == "on_step_begin":
            own.enter(board.TRAINING)
        elif event == "on_train_begin":
            own.step = state.global_step
            own.enter(board.REPLAYING if state.global_step else board.TRAINING)
        return original(handler, event, args, state, *rest, **more)


def follow_collectives(module: Any) -> None:
    """They are the only sign of progress in a script that has no Trainer."""

    @wraps(module, "init_process_group")
    def _init(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if module.get_world_size() > 1:
            _start_sampling()
        return result


@functools.cache
def _start_sampling() -> None:
    from launch_safe.guards import collectives

    own, main, before = board.own(), threading.main_thread().ident or 0, None

    def sample() -> None:
        nonlocal before
        with contextlib.suppress(Exception):  # There is no group just now.
            own.collectives = sum(collectives.in_world_groups().values())
            if (now := collectives.count()) != before:
                own.beats, before = own.beats + 1, now
        own.waiting += _SMOOTHING * (_waits(sys._current_frames().get(main)) - own.waiting)

    repeat(sample, _INTERVAL)


def _waits(frame: FrameType | None) -> bool:
    return bool(frame and stacks.may_wait(frame.f_code.co_filename, frame.f_code.co_name))
