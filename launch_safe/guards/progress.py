"""The `progress` guard: each rank keeps its step and phase on its board.

No upstream version says anything when a job stands still, until a collective times out.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import time
from types import FrameType
from typing import Any

from launch_safe.coordination import board, stacks
from launch_safe.coordination.waiting import repeat
from launch_safe.guards import flight_recorder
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
    repeat(_Sampler().sample, _INTERVAL)


class _Sampler:
    """Copies the state of this rank's collectives to its board."""

    def __init__(self) -> None:
        from launch_safe.guards import collectives

        self._collectives, self._torch = collectives, sys.modules["torch"]
        self._board, self._main = board.own(), threading.main_thread().ident or 0
        self._nccl = flight_recorder.of_nccl(self._torch)
        self._recorders = self._nccl, flight_recorder.of_gloo(self._torch)
        self._count: tuple[int, int] | None = None

    def sample(self) -> None:
        own, collectives, in_world = self._board, self._collectives, set[int]()
        moved = any([recorder.update() for recorder in self._recorders])
        with contextlib.suppress(Exception):  # There is no group just now.
            own.collectives = sum(collectives.in_world_groups().values())
            in_world, count = collectives.last_in_world_groups(), collectives.count()
            moved, self._count = moved or count != self._count, count
        if moved:
            own.beats += 1
        stalled = [recorder for recorder in self._recorders if recorder.stalled_for()]
        own.stalled_for = max((recorder.stalled_for() for recorder in stalled), default=0)
        own.stalled_in_world = any(in_world.intersection(each.unfinished) for each in stalled)
        own.sampled_at = time.time()
        own.waiting += _SMOOTHING * (self._waits() - own.waiting)

    def _waits(self) -> bool:
        frames = _frames(sys._current_frames().get(self._main))
        if self._torch.cuda.is_initialized():  # Then `backward` only queues work.
            return bool(self._nccl.unfinished) or stacks.in_collective(frames)
        return stacks.may_wait(frames)


def _frames(frame: FrameType | None) -> list[stacks.Frame]:
    frames = []
    while frame:
        frames.append(stacks.Frame(frame.f_code.co_filename, "", frame.f_code.co_name))
        frame = frame.f_back
    return frames[::-1]
