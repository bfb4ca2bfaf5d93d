"""Sees that a hand-written loop never starts again over its own checkpoints in silence."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from pathlib import Path
from typing import Any

import launch_safe
from launch_safe.checkpoint import files, loop_checkpoints, manifest
from launch_safe.guards.loop import verify
from launch_safe.protocol import config, variables
from launch_safe.protocol.resume_words import HOW_TO_GIVE
from launch_safe.runtime import context
from launch_safe.runtime.last_checkpoint import path_of
from launch_safe.util.messages import say_once


class NotResumed(BaseException):
    """No `except Exception` around a step may swallow it, and no restart would cure it."""

    is_final = True


class ResumeCheck:
    """Rank 0 checks: it has the lead's search, and may be alone in reading the files."""

    def __init__(self) -> None:
        told = config.current()
        self._earlier, self._pid = told.loop, os.getpid()
        should_resume = told.resume or config.is_later_attempt()
        self._is_due = should_resume and config.is_rank_0() and variables.guard_is_on("resume")
        self._loaded: Path | None = None
        self._loaded_own = self._has_read = self._has_state = False
        self._error: NotResumed | None = None
        if self._is_due and self._earlier.checkpoint:
            self._folder = Path(os.path.realpath(self._earlier.checkpoint))
            sys.addaudithook(self._on_event)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not self._is_due or self._loaded or os.getpid() != self._pid:
            return
        if path := path_of(arguments[0]):
            is_ours = "launch-safe" in path.name  # which other guards read
            self._has_read |= self._folder in path.parents and not is_ours

    def has_chosen(self, path: Path) -> bool:
        chosen = self._earlier.checkpoint
        return bool(chosen and os.path.realpath(path) == os.path.realpath(chosen))

    def loaded(self, path: Path, is_own: bool) -> None:
        self._loaded, self._loaded_own = path, self._loaded_own or is_own or self.has_chosen(path)

    def before_first_step(self, accelerator: Any, optimizer: Any) -> int | None:
        """Return the step that a script seems to go on from, if it has not called `load_state`."""
        if self._error:
            raise self._error
        optimizers = [optimizer] if optimizer else getattr(accelerator, "_optimizers", [])
        taken = None if self._loaded else steps_taken(optimizers)
        self._has_state = bool(taken)
        saved = self._earlier.checkpoint or self._earlier.lost
        if self._is_due and saved and self._conclude(accelerator, Path(saved), can_tell=True):
            record = manifest.peek(Path(saved))
            return record.loop.step if record and record.loop and not self._loaded else taken
        return taken

    def before_save(self, accelerator: Any, target: Path, has_steps: bool) -> None:
        """Look beside the first save, for checkpoints of which the lead had no record."""
        if self._error:
            raise self._error
        if not self._is_due or self._loaded or not accelerator.is_main_process:
            return
        told = config.current()
        kept = filter(Path.exists, [loop_checkpoints.kept_name(target)])
        for path in [*loop_checkpoints.around(target.parent), *kept]:
            record = manifest.peek(path)
            is_own = record and record.run == context.run_id() and record.time >= told.launch.since
            loop = record and record.loop
            is_alike = told.resume and (
                path == target or (loop and loop.shape == told.launch.shape)
            )
            if (is_own or is_alike) and not (loop and not loop.step):
                self._conclude(None, path, can_tell=has_steps)
                return
        self._is_due = False

    def _conclude(self, accelerator: Any, saved: Path, can_tell: bool) -> bool:
        """Raise or warn. Return whether the script may well have resumed."""
        self._is_due = False
        if self._loaded_own:
            return False
        if self._loaded:
            say_once(f"warning: the script has loaded {self._loaded}, and not this run's {saved}")
            return False
        may_have = self._has_read or self._has_state or _calls_should_stop() or not can_tell
        if may_have or (accelerator and verify.has_weights_of(accelerator, saved)):
            fix = "" if config.current().can_resume_loop else f"{HOW_TO_GIVE}."
            say_once(
                f"warning: {saved} is from an earlier attempt, and the script has not called "
                f"load_state(). Unless it has resumed in its own way, it starts again at "
                f"step 0. {fix}"
            )
            return True
        if self._earlier.had_finished:
            say_once(f"warning: the script had finished, and now trains again over {saved}")
            return False
        self._error = NotResumed(self._explanation(saved))
        raise self._error

    def _explanation(self, saved: Path) -> str:
        start_again = "To start again on purpose, pass --no-guard loop."
        if not (saved / files.MANIFEST).exists() and not loop_checkpoints.is_state(saved):
            return (
                f"this run has saved {saved}, which is gone, and the script would start again at "
                f"step 0. Restore it, or run on the nodes that have it. {start_again}"
            )
        fix = f"{HOW_TO_GIVE}."
        if not self._earlier.checkpoint and self._earlier.lost:
            fix = f"No whole checkpoint is left: see `launch-safe checkpoints {saved.parent}`."
        elif not self._earlier.checkpoint:
            fix = "Neither the run's record nor the script's arguments name it: pass it yourself."
        elif config.current().can_resume_loop:
            fix = "Check that the words of --resume-args make this script call load_state()."
        return (
            f"the script has loaded nothing, and would start again at step 0 over {saved}. "
            f"{fix} {start_again}"
        )


def steps_taken(optimizers: list[Any]) -> int:
    """Return what their state says: Adam's count, 1 for other state, or 0 for none."""
    with contextlib.suppress(Exception):  # An optimizer can be anything.
        states: list[Any] = [next(filter(None, each.state.values()), {}) for each in optimizers]
        return max(int(state.get("step", bool(state))) for state in states)
    return 0


def _calls_should_stop() -> bool:
    """Look ahead in the loop's code: it asks only after its first step."""
    for frame, _ in traceback.walk_stack(None):
        names = frame.f_code.co_names
        is_ours = frame.f_globals.get("should_stop") is launch_safe.should_stop
        if "should_stop" in names and (is_ours or "launch_safe" in names):
            return True
    return False
