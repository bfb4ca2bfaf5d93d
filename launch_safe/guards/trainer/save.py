"""The `checkpoint` guard for Trainer's saves.

From 4.39 on, transformers writes a checkpoint under its real name, fsyncs nothing, and deletes
older ones while other ranks are still writing. 4.36 to 4.38 stage it, but several ranks race to
rename or delete the staging folder.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from launch_safe.checkpoint import files, layouts, retention, storage_groups, validate
from launch_safe.checkpoint.save import Save
from launch_safe.checkpoint.staging import Mode
from launch_safe.distributed.group import Group
from launch_safe.guards import save_on_each_node, sharding
from launch_safe.guards.patching import Call, replace, requires, shadowed, wraps
from launch_safe.guards.trainer import FLAG, around_train, as_given, sessions_with
from launch_safe.guards.trainer.background import offer, wait_where_needed
from launch_safe.protocol.checkpoint import Cleanup
from launch_safe.runtime import background, context, optional_barrier, session
from launch_safe.runtime.session import TrainingSession
from launch_safe.util import fs
from launch_safe.util.paths import absolute

_KEEP_IN_PLACE = files.OURS + "staged"
_ALL_MUST_SAVE = (
    "All ranks must save at the same step: a callback that sets `control.should_save` must set it "
    "on every rank."
)


@requires(
    f"{FLAG} TrainingArguments.save_total_limit Trainer._save_checkpoint(trial)",
    "Trainer._get_output_dir(trial) Trainer._push_from_checkpoint Trainer.hp_search_backend",
    "Trainer.callback_handler Trainer.control TrainerState.best_model_checkpoint",
    "Trainer.is_fsdp_enabled TrainingArguments.save_only_model",
)
def commit_checkpoints(module: Any) -> None:
    stages_itself = "staging_output_dir" in module.Trainer._save_checkpoint.__code__.co_varnames
    replace(module.logger, "filters", [*module.logger.filters, _hide_note_on_our_staging])
    wraps(module.Trainer, "_save_checkpoint")(lambda call: _save(call, stages_itself))
    around_train(module, _finish_last_save)
    _guard_final_clean_up(module)
    wait_where_needed(module)

    @wraps(module.TrainerState, "save_to_json")
    def _save_state(call: Call) -> Any:
        for trainer, own in sessions_with(state=call[0]):
            _name_best(trainer, own)
        return call()

    @wraps(module.CallbackHandler, "on_save")
    def _on_save(call: Call) -> Any:
        control = call()
        for trainer, own in sessions_with(callback_handler=call[0]):
            _finish(trainer, own)
        return control


def _finish_last_save(call: Call, own: TrainingSession) -> Iterator[None]:
    own.earlier = set(fs.listing(Path(call[0].args.output_dir)))
    try:
        yield
        _finish(call[0], own)
        background.finish()
    finally:
        background.free_buffer()


def _save(call: Call, stages_itself: bool) -> Any:
    trainer, trial, own = call[0], call["trial"], session.of(call[0])
    _finish(trainer, own)
    background.finish()
    step, args = trainer.state.global_step, trainer.args
    name = f"checkpoint-{step}"
    group: Group | None
    if args.world_size > 1 and (job := context.joined_job()):
        own.points[session.SAVE_BEGIN] += 1
        deed = f"began to save {name}"
        group = optional_barrier.require_all(job, f"save {name}", deed, _ALL_MUST_SAVE)
    else:
        group = context.group_for(args.world_size, f"save {name}")
    if not group:
        return call()
    run_dir, per_host = trainer._get_output_dir(trial=trial), save_on_each_node.asked_for(args)
    is_search = trainer.hp_search_backend is not None
    location = storage_groups.locate(group, run_dir, per_host, quiet=is_search)
    if not location.known:
        return call()
    # A folder that appeared during this training is a subclass's or a callback's.
    mode = Mode.ASIDE if name in own.earlier else Mode.SWAP
    save = Save(group, location, name, own.metadata(layouts.TRAINER, step, group.size), mode)
    own.locked.add(location.folder)
    real, pushes = as_given(save.target, run_dir), list[str]()
    staged = session.staged(save, offer(trainer, own, save.target))
    with staged as folder, _redirected(trainer, own, folder, real):
        marker = folder / f"{_KEEP_IN_PLACE}-{args.process_index}"
        if stages_itself:  # Finding its folder not empty, upstream skips its own rename.
            marker.touch()
        with shadowed(trainer, _push_from_checkpoint=pushes.append):
            result = call()
        if stages_itself:
            marker.unlink()
        for add_files in own.on_save:
            add_files(group, folder)
    own.last_save, own.awaits_callbacks = save, True
    if pushes:
        background.after_commit(functools.partial(_push, trainer, real, step, trainer.state.epoch))
    if not (own.is_running and trainer.control.should_save):  # No `on_save` will follow.
        _finish(trainer, own)
    return result


def _push(trainer: Any, folder: str, step: int, epoch: float) -> None:
    with shadowed(trainer.state, global_step=step, epoch=epoch):  # They name the Hub's commit.
        trainer._push_from_checkpoint(folder)


@contextlib.contextmanager
def _redirected(trainer: Any, own: TrainingSession, folder: Path, real: str) -> Iterator[None]:
    """Have upstream's `_save_checkpoint` write to `folder`, where it finds nothing to rotate."""
    args, own.saving = trainer.args, (folder, real)
    flag = args.save_on_each_node
    if sharding.by_arguments(args):
        args.save_on_each_node = False  # Other nodes' leaders would save empty tensors.
    try:
        with shadowed(trainer, _get_output_dir=lambda trial=None: str(folder.parent)):
            yield
    finally:
        _name_best(trainer, own)
        own.saving, args.save_on_each_node = None, flag


def _hide_note_on_our_staging(record: logging.LogRecord) -> bool:
    return not (files.OURS in str(record.msg) and "already exists" in str(record.msg))


def _name_best(trainer: Any, own: TrainingSession) -> None:
    """Give the best checkpoint its real path, where upstream has seen only the staging."""
    if not own.saving:
        return
    (staged, real), state = own.saving, trainer.state
    if state.best_model_checkpoint == str(staged):
        state.best_model_checkpoint = real
    elif step := getattr(state, "best_global_step", None):
        earlier = os.path.join(os.path.dirname(real), f"checkpoint-{step}")
        if step != state.global_step and os.path.isdir(earlier):
            state.best_model_checkpoint = earlier


def _best_name(trainer: Any) -> str:
    return Path(trainer.state.best_model_checkpoint or "").name


def _kept(trainer: Any, folder: Path) -> tuple[str, ...]:
    """Name the checkpoints that no rotation may delete."""
    spared = [p.name for p in map(Path, session.spared) if str(p.parent) == absolute(folder)]
    return _best_name(trainer), *spared


def _finish(trainer: Any, own: TrainingSession) -> None:
    """Refresh the manifest and rotate, once `on_save` has added, pruned or uploaded its files."""
    if not (save := own.last_save) or not own.awaits_callbacks:
        return
    own.awaits_callbacks = False
    own.points[session.SAVE_END] += 1
    save.group.barrier("finish on_save")
    keep = _kept(trainer, save.location.folder)
    background.clean_up(save, Cleanup(True, trainer.args.save_total_limit, keep))


def _guard_final_clean_up(module: Any) -> None:
    """Take over the last rotation. With a limit of 1, upstream ends by deleting all but the best.

    It does that in place, and to broken ones too. It lists them first: we delete there, and give it
    an empty list.
    """

    def cleaned_up(trainer: Any) -> bool:
        own, best = session.of(trainer), _best_name(trainer)
        over = own.is_running and trainer.control.should_training_stop and not own.awaits_callbacks
        keeps_best = best and trainer.args.save_total_limit == 1
        if not (own.last_save and over and keeps_best) or session.current_save():
            return False
        background.finish()
        location = own.last_save.location
        deletes = location.writes and not own.interrupted
        if deletes and validate.validate_folder(location.folder / best, layouts.TRAINER).loadable:
            folder = location.folder
            retention.rotate(folder, layouts.TRAINER, 1, _kept(trainer, folder), folder)
        return True

    if hasattr(module, "sort_checkpoints"):

        @wraps(module, "sort_checkpoints")
        def _sort(call: Call) -> Any:
            return [] if any(cleaned_up(trainer) for trainer, _ in session.running()) else call()

    elif hasattr(module.Trainer, "_sorted_checkpoints"):
        wraps(module.Trainer, "_sorted_checkpoints")(
            lambda call: [] if cleaned_up(call[0]) else call()
        )


@requires(
    "CheckpointManager.is_checkpoint_requested CheckpointManager.trainer",
    "JITCheckpointCallback.jit_manager",
)
def agree_on_step(module: Any) -> None:
    """Make `enable_jit_checkpoint` save at the end of a step on which all ranks agree.

    Upstream (5.x) lets each rank save at whichever hook follows its own timer, so ranks can enter
    different collectives. A save from within a step stores an RNG state that a resume uses twice,
    and it makes the checkpoint's folder before there is anything in it.
    """
    wraps(module.JITCheckpointCallback, "on_step_begin", "on_pre_optimizer_step")(lambda _: None)

    @wraps(module.CheckpointManager, "execute_jit_checkpoint")
    def _execute(call: Call) -> None:
        call[0].is_checkpoint_requested, trainer = False, call[0].trainer
        session.of(trainer).interrupted = True
        trainer._save_checkpoint(trainer.model, trial=None)

    @wraps(module.JITCheckpointCallback, "on_step_end", "on_epoch_end")
    def _when_agreed(call: Call) -> Any:
        manager, args = call[0].jit_manager, call[1]
        if not manager:
            return None
        requested = torch.tensor(int(manager.is_checkpoint_requested), device=args.device)
        if args.world_size > 1 and torch.distributed.is_initialized():
            torch.distributed.all_reduce(requested, torch.distributed.ReduceOp.MAX)
        if not requested.item():
            return None
        manager.is_checkpoint_requested = True
        result = call()
        manager.is_checkpoint_requested = False  # This rank's own timer may have fired meanwhile.
        return result
