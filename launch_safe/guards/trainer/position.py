"""Follows a `train()` call's place in its data, and writes it into each checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import records
from launch_safe.checkpoint.layouts.records import position_file
from launch_safe.distributed.group import Group
from launch_safe.guards import loader as loaders
from launch_safe.guards.loader.tracker import Epoch, Resume, Tracker
from launch_safe.guards.patching import intercepted
from launch_safe.guards.trainer import figures, resize, same_data
from launch_safe.protocol.training import Batching, LoaderState, Position, States, TrainerPosition
from launch_safe.runtime import digests
from launch_safe.runtime.generators import capture_all
from launch_safe.runtime.session import TrainingSession


class Recorder:
    """Every rank has one. It counts by the events that Trainer sends to its callbacks."""

    def __init__(
        self, trainer: Any, own: TrainingSession, group: Group, stack: contextlib.ExitStack
    ) -> None:
        self.trainer, self.session, self.group = trainer, own, group
        self.asked = trainer.args.train_batch_size, trainer.args.gradient_accumulation_steps
        self.data = same_data.summarize(trainer.train_dataset)
        self.sums = figures.Sums(trainer, own)
        self.loader: Any = None
        self.tracker: Tracker | None = None  # None for a loader that cannot be followed
        self.epoch = self.batches = 0  # with which a resume would go on
        self.is_stopped = False  # by the script, a callback or the last step
        self.is_rebatched = self._has_run_out = False
        self.eval_loaders: dict[str, LoaderState] = {}  # saved, and not yet made again
        self._loader_epoch: Epoch | None = None
        self._saved_random: States | None = None
        own.on_save.append(self._record)
        sums = {"_maybe_log_save_evaluate": self.sums.step_end, "store_flos": self.sums.store_flos}
        stack.enter_context(intercepted(trainer, **sums, get_eval_dataloader=self._eval_loader))
        stack.enter_context(intercepted(trainer.callback_handler, call_event=self._event))

    def batching(self, batch: int | None = None) -> Batching:
        return resize.batching_of(self.trainer, self.asked, batch)

    def _event(self, upstream: Callable[..., Any], event: str, *args: Any, **kwargs: Any) -> Any:
        if event in ("on_substep_end", "on_step_end"):
            self._count_batch(is_step=event == "on_step_end")
        elif event == "on_epoch_end" and not self._is_cut_short():
            self.epoch, self.batches = self.epoch + 1, 0
        elif event == "on_train_begin":
            self._begin()
        # Before an epoch's end, upstream stops a training whose loader has given nothing.
        self._has_run_out |= event == "on_epoch_end" and bool(args[2].should_training_stop)
        control = upstream(event, *args, **kwargs)
        self.is_stopped |= bool(control.should_training_stop) and not self._has_run_out
        if event == "on_epoch_begin" and self.tracker:
            self._loader_epoch = None
            self.tracker.epochs.clear()
        elif event == "on_save":
            self._check_callbacks()
        return control

    def _begin(self) -> None:
        self.loader, self.is_stopped = self.trainer.callback_handler.train_dataloader, False
        self.tracker = Tracker.of(self.loader) if loaders.can_follow(self.loader) else None
        if not self.session.resumed_from:
            self.epoch = self.batches = 0
            self.sums.begin(None, takes_steps=True)
        same_data.compare_ranks(self.group, self.trainer.train_dataset, self.data, self.loader)

    def _kept_loaders(self) -> dict[str, Any]:
        kept = vars(self.trainer).get("_eval_dataloaders", {})
        return {str(name): each for name, each in kept.items() if loaders.can_follow(each)}

    def _eval_loader(self, upstream: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Follow one that Trainer keeps: its workers draw their seed at the first evaluation."""
        made = upstream(*args, **kwargs)
        for name, loader in self._kept_loaders().items():
            if loader is made:
                tracker = Tracker.of(loader)
                if saved := self.eval_loaders.pop(name, None):
                    tracker.load(loader, Resume(replace(saved, random={}), lambda _: None))
        return made

    def _eval_states(self) -> dict[str, LoaderState]:
        kept = (
            (name, each, loaders.tracker_of(each)) for name, each in self._kept_loaders().items()
        )
        return self.eval_loaders | {n: found.state(each, None) for n, each, found in kept if found}

    def _count_batch(self, is_step: bool) -> None:
        self.batches += 1
        self.session.unstepped = 0 if is_step else self.session.unstepped + 1
        if self.tracker and not self._loader_epoch:
            self._loader_epoch = next(iter(self.tracker.epochs), None)

    def _is_cut_short(self) -> bool:
        """Return whether the training ends in mid-epoch: a longer one would go on from there."""
        has_ended = self._loader_epoch and self._loader_epoch.has_ended
        return self.is_stopped and not has_ended and self.batches != digests.length(self.loader)

    def _record(self, group: Group, folder: Path) -> None:
        trainer, state = self.trainer, None
        if trainer.args.save_only_model or self.loader is None:
            return
        if self.tracker:
            is_left = not self.batches or trainer.control.should_epoch_stop
            state = self.tracker.state(self.loader, self._loader_epoch, is_left)
            if self.batches not in (0, state.batches):  # The loop takes its batches another way.
                state = None
        position = TrainerPosition(
            step=trainer.state.global_step,
            epoch=self.epoch,
            batches=self.batches,
            unstepped=self.session.unstepped,
            is_last=trainer.control.should_training_stop,
            batching=self.batching(),
            is_rebatched=self.is_rebatched,
            data=self.data,
            figures=self.sums.figures(),
            callbacks=figures.callback_states(trainer),
            eval_loaders=self._eval_states(),
        )
        self._saved_random = capture_all()
        whole = Position(group.size, self._saved_random, [state], position)
        records.write(folder / position_file(group.rank), whole)

    def _check_callbacks(self) -> None:
        saved, self._saved_random = self._saved_random, None
        if saved and saved != capture_all():
            self.group.say_once(
                "warning: a callback draws random numbers in on_save, after the checkpoint has "
                "stored their state. After a resume they will differ from an unbroken run's. Have "
                "it draw them in on_evaluate or on_step_end."
            )
