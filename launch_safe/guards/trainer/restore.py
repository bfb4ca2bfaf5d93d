"""Returns a resumed `train()` call to the position that its checkpoint records."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from launch_safe.checkpoint import records
from launch_safe.checkpoint.errors import CheckpointError, collective_errors
from launch_safe.checkpoint.layouts.records import position_file
from launch_safe.guards import loader as loaders
from launch_safe.guards.loader.tracker import Resume, is_dispatcher
from launch_safe.guards.patching import intercepted, shadowed
from launch_safe.guards.trainer import figures, resize, same_data
from launch_safe.guards.trainer.position import Recorder
from launch_safe.protocol import codec, events, reports, training, variables
from launch_safe.protocol.training import DATA, RANDOM, LoaderState, Position, TrainerPosition
from launch_safe.runtime import batching
from launch_safe.runtime.generators import Generators, capture_all
from launch_safe.util.messages import counted, listed


class Restorer:
    """Every rank has one. Without a record, it only follows what upstream does."""

    def __init__(self, recorder: Recorder, checkpoint: str, stack: contextlib.ExitStack) -> None:
        self.recorder, self._path = recorder, checkpoint
        self._trainer = trainer = recorder.trainer
        self._session, self._group = recorder.session, recorder.group
        self._position, self._is_own = records.read_position(recorder.group, Path(checkpoint))
        self._saved = saved = self._position.trainer if self._position else None
        self._data_change = saved and same_data.change(saved.data, recorder.data)
        # The recorded place counts only in data of the same length.
        self._is_as_long = self._on_all(bool(saved and saved.data.length == recorder.data.length))
        self._place = saved if self._is_as_long and not trainer.args.ignore_data_skip else None
        self._resume: Resume | None = None
        stack.callback(self._release)
        self._until_first_epoch = stack.enter_context(contextlib.ExitStack())
        self._max_steps = trainer.args.max_steps
        self._last_step = max(self._max_steps, 0)
        self._skipped: int | None = None  # batches; None if the training takes no further step
        self._in_first_epoch = self._has_loaded_rng = self._keeps_rng = False
        if saved:
            self._hold_batch(saved, stack)
            recorder.eval_loaders = dict(saved.eval_loaders)
            if self._session.continuation:  # It would count for early stopping.
                stack.enter_context(shadowed(trainer.args, eval_on_start=False))
        methods = {"_load_rng_state": self._load_rng, "create_scheduler": self._create_scheduler}
        stack.enter_context(intercepted(trainer, **methods))
        handler = trainer.callback_handler
        stack.enter_context(
            intercepted(handler, on_train_begin=self._begin, call_event=self._event)
        )

    @property
    def is_loading(self) -> bool:
        return not self._session.has_begun or self._trainer.args.auto_find_batch_size

    @property
    def has_resumed_at_end(self) -> bool:
        """Whether the epoch that it has resumed has given no further batch."""
        return self._in_first_epoch and self.recorder.batches == self._skipped != 0

    def _on_all(self, holds: bool) -> bool:
        return self._group.agree(training.HAS_SAME_DATA, holds, lambda given: all(given.values()))

    # Before the loop

    def _hold_batch(self, saved: TrainerPosition, stack: contextlib.ExitStack) -> None:
        old, args = saved.batching, self._trainer.args
        now = self.recorder.batching(old.batch if old.asked == self.recorder.asked else None)
        steps = batching.held_accumulation(old, now) if variables.guard_is_on("resize") else None
        if steps and (steps != now.accumulation or now.ranks != old.ranks):
            stack.enter_context(resize.accumulating(self._trainer, steps, old.per_step))
            now = replace(now, accumulation=steps)
        is_rebatched = saved.is_rebatched or now.per_step != old.per_step
        if self._place and is_rebatched and saved.step < args.max_steps:
            # Trainer allows as many epochs as the steps need from 0. `find_start` sets this back.
            per_epoch = (saved.data.length or 0) // now.per_step + 2
            more = (saved.epoch + 1) * per_epoch + saved.batches * old.samples
            stack.enter_context(shadowed(args, max_steps=args.max_steps + more))

    def _start(self, place: TrainerPosition) -> batching.Start:
        start = batching.start(place.batching, place.batches, self.recorder.batching())
        return batching.Start(max(start.batches, 1), 0) if self._has_ended(place) else start

    def _has_ended(self, place: TrainerPosition) -> bool:
        """Return whether it was saved after an epoch's last batch, and before the epoch's end."""
        state = self._loader_state()
        return bool(place.batches and state and not state.start)

    def _loader_state(self) -> LoaderState | None:
        return self._position.loaders[0] if self._position and self._place else None

    def _is_rebatched(self, place: TrainerPosition) -> bool:
        return place.is_rebatched or self.recorder.batching().per_step != place.batching.per_step

    def find_start(self, step: int, per_epoch: int) -> int:
        """Set the recorder to where the training goes on, and return the epoch."""
        recorder, args = self.recorder, self._trainer.args
        args.max_steps = self._max_steps
        if place := self._place:
            recorder.epoch, recorder.batches = place.epoch, self._start(place).batches
            recorder.is_rebatched = self._is_rebatched(place)
        else:
            recorder.epoch, rest = map(int, divmod(step, per_epoch))
            recorder.batches = (
                0 if args.ignore_data_skip else rest * recorder.batching().accumulation
            )
        self._skipped = recorder.batches
        return recorder.epoch

    def last_step(self, upstreams: int) -> int:
        """Correct the number of steps, which upstream counts as if all had today's batch."""
        if not (place := self._place) or not self._is_rebatched(place):
            return upstreams
        if not self._last_step:  # Later callers may be given the corrected number.
            args, batches = self._trainer.args, self._start(place).batches
            per_epoch = upstreams / args.num_train_epochs
            steps = (
                per_epoch if self._has_ended(place) else batches // args.gradient_accumulation_steps
            )
            self._last_step = place.step + max(
                upstreams - round(place.epoch * per_epoch + steps), 0
            )
        return self._last_step

    def _create_scheduler(
        self, upstream: Callable[..., Any], num_training_steps: int, *args: Any, **kwargs: Any
    ) -> Any:
        return upstream(self.last_step(num_training_steps), *args, **kwargs)

    def _begin(self, upstream: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, saved, takes_steps = self._trainer, self._saved, self._skipped is not None
        trainer.state.global_step = int(trainer.state.global_step)
        trainer.state.max_steps = self.last_step(trainer.state.max_steps)
        is_same = self._is_as_long
        self.recorder.sums.begin(self._figures(saved) if saved and is_same else None, takes_steps)
        control = upstream(*args, **kwargs)
        self._in_first_epoch, self._has_loaded_rng, self._keeps_rng = takes_steps, False, False
        if saved and (self._session.continuation or (is_same and not saved.is_last)):
            figures.restore_callbacks(trainer, saved.callbacks)
        if saved and takes_steps:
            self._say_what_differs(saved)
        if self._place and takes_steps and isinstance(trainer.train_dataset, IterableDataset):
            # Early 4.x would now open the stream once for each earlier pass.
            self._until_first_epoch.enter_context(shadowed(trainer.args, ignore_data_skip=True))
        return control

    def _figures(self, saved: TrainerPosition) -> training.Figures:
        """Without one's own, take the mean of all ranks' losses since the last log."""
        if self._is_own:
            return saved.figures

        def mean(_: object) -> float:
            paths = (Path(self._path, position_file(r)) for r in range(saved.batching.ranks))
            found = (records.read(Position, path) for path in paths)
            losses = [each.trainer.figures.loss for each in found if each and each.trainer]
            return statistics.fmean(losses or [saved.figures.loss])

        return replace(saved.figures, loss=self._group.agree(training.MEAN_LOSS, None, mean))

    def _say_what_differs(self, saved: TrainerPosition) -> None:
        recorder, old, now = self.recorder, saved.batching, self.recorder.batching()
        repeated = self._start(saved).repeated if self._place else 0
        if text := batching.describe(old, now, repeated):
            is_held = now.per_step == old.per_step and not repeated
            self._say(f"{'' if is_held else 'warning: '}{self._path} {text}", "batch")
        is_resized = (now.ranks, now.batch) != (old.ranks, old.batch)
        if self._data_change:
            self._differs(f"since {self._path} was saved, the dataset {self._data_change}")
        elif not self._place:
            if self._is_as_long and self._session.continuation and saved.batches:
                self._differs(
                    f"ignore_data_skip is set, so the {counted(saved.batches, 'batch', 'batches')} "
                    f"that {self._path} has trained in its epoch will be trained again."
                )
        elif is_resized and not (
            recorder.tracker and resize.keeps_order(recorder.loader, old, now)
        ):
            self._differs(
                "this data loader's order may depend on the ranks or the batch size, so the rest "
                f"of the epoch of {self._path} may repeat samples and leave others out."
            )
        elif not self._is_own and not is_resized:
            self._differs(
                f"{self._path} lacks a rank's data position, so the samples are the same, but what "
                "the dataset or the collator does at random is not."
            )
        if saved.unstepped:
            self._differs(
                f"{self._path} was saved between two optimizer steps. It lacks the gradients of "
                f"{counted(saved.unstepped, 'batch', 'batches')}, so the steps from here on group "
                "the batches otherwise. Save by steps, or use transformers 5."
            )

    def _differs(self, text: str) -> None:
        self._session.checks[DATA] = False
        self._say(f"warning: {text}", text[:20])

    def _say(self, text: str, topic: str) -> None:
        self._group.say_once(text, topic=f"{topic} {self._session.call} {self._path}")

    # In the first epoch

    def _event(self, upstream: Callable[..., Any], event: str, *args: Any, **kwargs: Any) -> Any:
        if self._in_first_epoch and event == "on_epoch_begin":
            return self._begin_epoch(lambda: upstream(event, *args, **kwargs))
        if self._in_first_epoch and event == "on_epoch_end":
            if self.has_resumed_at_end:
                self._trainer.control.should_training_stop = self.recorder.is_stopped
                if not self._has_loaded_rng:  # Upstream does that at the first batch.
                    self._trainer._load_rng_state(self._path)
            if (tracker := self.recorder.tracker) and tracker.resume:  # 5.x asked for no batch.
                tracker.resume = None
                self._on_positioned(None)
            self._in_first_epoch, self._keeps_rng = False, True
        return upstream(event, *args, **kwargs)

    def _begin_epoch(self, callbacks: Callable[[], Any]) -> Any:
        """Load the RNG state on the side of the callbacks on which it was saved."""
        self._until_first_epoch.close()
        recorder, state = self.recorder, self._state_for_loader()
        if recorder.tracker:
            self._resume = Resume(
                state and replace(state, epoch=recorder.epoch), self._on_positioned
            )
            recorder.tracker.load(recorder.loader, self._resume)
        if self._place and not self._skipped:
            self._trainer._load_rng_state(self._path)
            self._keeps_rng = True
        control = callbacks()
        if state and self._skipped:
            self._trainer._load_rng_state(self._path)
        return control

    def _state_for_loader(self) -> LoaderState | None:
        state, place, now = self._loader_state(), self._place, self.recorder.batching()
        if not state or not place or not self.recorder.tracker:
            return None
        if not state.start:
            state = replace(state, batches=self._skipped or 0)
        is_same_batch = now.batch == place.batching.batch
        if self._is_own and is_same_batch:
            return state
        # Where rank 0 reads for all, it fetches the same batches for any number of ranks.
        if (
            is_dispatcher(self.recorder.loader)
            and is_same_batch
            and not self._start(place).repeated
        ):
            return replace(state, batches=self._skipped or 0, fetched=0)
        return loaders.order_only(state)

    def _on_positioned(self, difference: str | None) -> None:
        checks = self._session.checks
        if difference and checks.get(DATA, True):
            self._say(loaders.difference_warning(self._path, difference), "batches")
            checks[DATA] = False
        if self._resume and (saved := self._resume.saved) and self._resume.skip == self._skipped:
            self._keeps_rng = True
            # Between two epochs there is no next batch to compare.
            has_digest = saved.last_fetch and saved.last_fetch.digest
            if has_digest or resize.has_known_order(self.recorder.loader):
                checks.setdefault(DATA, True)

    def _load_rng(self, upstream: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._keeps_rng:  # Upstream loads it after the first batches, which may have used it.
            return
        upstream(*args, **kwargs)
        self._has_loaded_rng, position, size = True, self._position, self._group.size
        if position and self._is_own:
            now = codec.loads(training.States, codec.dumps(capture_all()))
            others = [
                name for name, state in now.items() if position.random.get(name, state) != state
            ]
            self._session.checks[RANDOM] = not others
            if others:
                self._say(
                    f"warning: {self._group.name} has not got the random state of {listed(others)} "
                    f"back from {self._path}, so random numbers differ from an unbroken run's.",
                    "random",
                )
        elif position and (self._group.rank >= position.ranks or 1 in (size, position.ranks)):
            # Upstream has no file for this rank, and some samplers need all ranks to agree.
            Generators(True).restore(position.random)

    # After the loop

    def _release(self) -> None:
        """Break the references that would keep the Trainer, and its model, in memory."""
        self._resume = None
        if self.recorder.tracker:
            self.recorder.tracker.resume = None

    def check_end(self) -> None:
        """Keep a training that has ended before its last step from passing for finished."""
        state, own = self._trainer.state, self._session
        if (
            self._skipped is None
            or self.recorder.is_stopped
            or state.global_step >= state.max_steps
        ):
            return
        reports.event(events.Short(own.call, state.global_step, state.max_steps))
        text = f"the training has ended at step {state.global_step} of {state.max_steps:.0f}"
        if self._on_all(own.checks.get(DATA, True)) or not own.continuation:
            self._say(f"warning: {text}, since its data have run out.", "short")
            return
        with collective_errors(self._group, "cannot finish", Path(self._path)):
            raise CheckpointError(
                f"{text}: after the resume from {self._path}, its data ran out. Check that the "
                "dataset is the same as in the earlier attempt, and can be read more than once."
            )
