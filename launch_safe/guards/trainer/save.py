"""The `checkpoint` guard for Trainer's saves.

From 4.39 on, transformers writes a checkpoint under its real name, flushes nothing, and deletes
older ones while other ranks are still writing. 4.36 to 4.38 stage it, but several ranks race to
rename or delete the staging folder.

The `checkpoint` guard for `enable_jit_checkpoint`.

Upstream (5.x) lets each rank save at whichever hook follows its own timer, so ranks can enter
different collectives. A save from within a step stores random state that a resume uses twice,
and it makes the checkpoint's folder before there is anything in it.
"""

from __future__ import annotations

import contextlib
import logging
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from launch_safe.checkpoint import (
    dir_lock,
    files,
    layouts,
    retention,
    staging,
    storage_groups,
    validate,
)
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.checkpoint.save import Save
from launch_safe.distributed.job import Job
from launch_safe.guards import save_on_each_node, sharding
from launch_safe.guards.patching import Wrapper, bind, replace, shadowed, wraps
from launch_safe.runtime import optional_barrier, session
from launch_safe.util import fs
from launch_safe.util.messages import warn

_KEEP_IN_PLACE = files.OURS + "staged"


@dataclass
class _Training:
    """One call of `train()`."""

    call: int = 0
    earlier: set[str] = field(default_factory=set)  # the folders that were there before it
    running: bool = False
    interrupted: bool = False  # it will be resumed, so the newest checkpoint must outlast it
    claimed: set[Path] = field(default_factory=set)
    last: Save | None = None
    unfinished: bool = False  # `last` still awaits its `on_save`
    staged: Path | None = None
    real: str = ""
    pushes: bool = False


_trainings: weakref.WeakKeyDictionary[Any, _Training] = weakref.WeakKeyDictionary()


def _training(trainer: Any) -> _Training:
    return _trainings.setdefault(trainer, _Training())


def mark_interrupted(trainer: Any) -> None:
    _training(trainer).interrupted = True


def has_committed(trainer: Any, name: str) -> bool:
    """Whether this training's last save went through the guard, and has that name."""
    save = _training(trainer).last
    return bool(save and save.target.name == name)


def commit_checkpoints(module: Any) -> None:
    trainer_class = module.Trainer
    handler_class, state_class = module.CallbackHandler, module.TrainerState
    stages_itself = "staging_output_dir" in trainer_class._save_checkpoint.__code__.co_varnames
    replace(module.logger, "filters", [*module.logger.filters, _hide_note_on_our_staging])

    @wraps(trainer_class, "_save_checkpoint")
    def _save_checkpoint(original: Wrapper, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        _finish(trainer)
        name = f"checkpoint-{trainer.state.global_step}"
        team = session.group_for(trainer.args.world_size, f"save {name}")
        if not team:
            return original(trainer, *args, **kwargs)
        if team.job:
            _await_all(team.job, name)
        trial = bind(original, trainer, *args, **kwargs).arguments["trial"]
        training, run_dir = _training(trainer), trainer._get_output_dir(trial=trial)
        in_search = trainer.hp_search_backend is not None
        place = storage_groups.locate(
            team, run_dir, save_on_each_node.asked_for(trainer.args), quiet=in_search
        )
        if not place.known:
            return original(trainer, *args, **kwargs)
        # A folder that appeared during this training is a subclass's or a callback's.
        mode = staging.ASIDE if name in training.earlier else staging.SWAP
        label = session.metadata(
            layouts.TRAINER, trainer.state.global_step, team.size, training.call
        )
        save = Save(team, place, name, label, mode)
        training.claimed.add(place.folder)
        training.real, training.pushes = session.as_given(save.target, run_dir), False
        with session.staged(save) as folder, _redirected(trainer, folder, stages_itself):
            result = original(trainer, *args, **kwargs)
        training.last, training.unfinished = save, True
        if training.pushes:
            trainer._push_from_checkpoint(training.real)
        if not (training.running and trainer.control.should_save):  # No `on_save` will follow.
            _finish(trainer)
        return result

    @wraps(state_class, "save_to_json")
    def _save_state(original: Wrapper, state: Any, *args: Any, **kwargs: Any) -> Any:
        for trainer in list(_trainings):
            if trainer.state is state:
                _name_best(trainer)
        return original(state, *args, **kwargs)

    @wraps(handler_class, "on_save")
    def _on_save(original: Wrapper, handler: Any, *args: Any, **kwargs: Any) -> Any:
        control = original(handler, *args, **kwargs)
        for trainer in list(_trainings):
            if trainer.callback_handler is handler:
                _finish(trainer)
        return control

    @wraps(trainer_class, "train")
    def _train(original: Wrapper, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        earlier = set(fs.listing(Path(trainer.args.output_dir)))
        training = _trainings[trainer] = _Training(0, earlier, running=True)
        try:
            with (
                session.numbered(trainer) as training.call,
                optional_barrier.counting(training.call),
            ):
                result = original(trainer, *args, **kwargs)
            _finish(trainer)
            return result
        finally:
            training.unfinished = training.running = False
            for folder in training.claimed:
                dir_lock.release(folder)

    _guard_final_clean_up(module)


def _await_all(job: Job, name: str) -> None:
    optional_barrier.pass_point(optional_barrier.SAVE_BEGIN)
    if (absent := optional_barrier.absent_rank(job, f"save {name}")) is not None:
        raise CheckpointError(
            f"{job.describe([job.rank])} began to save {name}, and {job.describe([absent])} went "
            "on without it. All ranks must save at the same step: a callback that sets "
            "`control.should_save` must set it on every rank."
        )


@contextlib.contextmanager
def _redirected(trainer: Any, folder: Path, stages_itself: bool) -> Iterator[None]:
    """Upstream's `_save_checkpoint` writes to `folder`, rotates nothing and uploads nothing."""
    training, args = _training(trainer), trainer.args

    def staging_root(trial: Any = None) -> str:
        return str(folder.parent)

    def defer_push(_: str) -> None:
        training.pushes = True

    shadows = {"_get_output_dir": staging_root, "_push_from_checkpoint": defer_push}
    training.staged, flag = folder, args.save_on_each_node
    if sharding.by_arguments(args):
        args.save_on_each_node = False  # Other nodes' leaders would save empty tensors.
    if stages_itself:
        # Finding its folder not empty, upstream writes in place and skips its own rename.
        (folder / f"{_KEEP_IN_PLACE}-{args.process_index}").touch()
    try:
        with shadowed(trainer, **shadows):
            yield
    finally:
        _name_best(trainer)
        training.staged, args.save_on_each_node = None, flag
    if stages_itself:
        (folder / f"{_KEEP_IN_PLACE}-{args.process_index}").unlink()


def _hide_note_on_our_staging(record: logging.LogRecord) -> bool:
    return not (files.OURS in str(record.msg) and "already exists" in str(record.msg))


def _name_best(trainer: Any) -> None:
    """Give the best checkpoint its real path, where upstream has seen only the staging."""
    training, state = _training(trainer), trainer.state
    if training.staged is None:
        return
    if state.best_model_checkpoint == str(training.staged):
        state.best_model_checkpoint = training.real
    elif step := getattr(state, "best_global_step", None):
        earlier = os.path.join(os.path.dirname(training.real), f"checkpoint-{step}")
        if step != state.global_step and os.path.isdir(earlier):
            state.best_model_checkpoint = earlier


def _best_name(trainer: Any) -> str:
    return Path(trainer.state.best_model_checkpoint or "").name


def _finish(trainer: Any) -> None:
    """After `on_save`, whose callbacks may add, prune or upload files: refresh, then rotate."""
    training = _training(trainer)
    save = training.last
    if not save or not training.unfinished:
        return
    training.unfinished = False
    optional_barrier.pass_point(optional_barrier.SAVE_END)
    save.team.exchange("finish on_save")
    if save.place.writes:
        try:
            save.refresh()
        except OSError as error:
            warn(f"cannot update the manifest of {save.target}: {error}")
            return
        folder = save.place.folder
        keep = (save.target.name, _best_name(trainer), *session.spared_in(folder))
        retention.rotate(folder, layouts.TRAINER, trainer.args.save_total_limit, keep, folder)


def _guard_final_clean_up(module: Any) -> None:
    """With a limit of 1, upstream ends by deleting all but the best, in place and broken ones too.

    It lists them first. We do the deleting there, and leave it nothing to do.
    """

    def cleaned_up(trainer: Any) -> bool:
        training, best = _training(trainer), _best_name(trainer)
        over = training.running and trainer.control.should_training_stop and not training.unfinished
        save = training.last
        if (
            not (save and over and best and trainer.args.save_total_limit == 1)
            or session.current_save()
        ):
            return False
        folder = save.place.folder
        if training.interrupted:
            return True
        if save.place.writes and validate.validate_folder(folder / best, layouts.TRAINER).loadable:
            retention.rotate(folder, layouts.TRAINER, 1, (best, *session.spared_in(folder)), folder)
        return True

    if hasattr(module, "sort_checkpoints"):

        @wraps(module, "sort_checkpoints")
        def _sort(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
            done = any(map(cleaned_up, list(_trainings)))
            return [] if done else original(*args, **kwargs)

    elif hasattr(module.Trainer, "_sorted_checkpoints"):

        @wraps(module.Trainer, "_sorted_checkpoints")
        def _sorted(original: Wrapper, trainer: Any, *args: Any, **kwargs: Any) -> Any:
            return [] if cleaned_up(trainer) else original(trainer, *args, **kwargs)


def agree_on_step(module: Any) -> None:
    callback_class = module.JITCheckpointCallback

    @wraps(module.CheckpointManager, "execute_jit_checkpoint")
    def _execute(original: Wrapper, manager: Any) -> None:
        manager.is_checkpoint_requested = False
        mark_interrupted(manager.trainer)
        manager.trainer._save_checkpoint(manager.trainer.model, trial=None)

    def too_early(original: Wrapper, *args: Any, **kwargs: Any) -> None:
        """The save waits for the end of this step."""

    def when_agreed(original: Wrapper, callback: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
        manager = callback.jit_manager
        if not manager:
            return None
        requested = torch.tensor(int(manager.is_checkpoint_requested), device=args.device)
        if args.world_size > 1 and torch.distributed.is_initialized():
            torch.distributed.all_reduce(requested, torch.distributed.ReduceOp.MAX)
        if not requested.item():
            return None
        manager.is_checkpoint_requested = True
        result = original(callback, args, *rest, **kwargs)
        manager.is_checkpoint_requested = False  # This rank's own timer may have fired meanwhile.
        return result

    for hook in ("on_step_begin", "on_pre_optimizer_step"):
        wraps(callback_class, hook)(too_early)
    for hook in ("on_step_end", "on_epoch_end"):
        wraps(callback_class, hook)(when_agreed)
