"""The `checkpoint` guard for `Trainer.save_model`.

Upstream, in every version, writes the final weights under their real names, so a job that dies
then leaves a cut file that looks like the result. Scripts call it on one rank, so nobody is waited
for, unless the model is split over the ranks.

Then upstream hangs if only some ranks call it, and under FSDP writes nothing unless the state dict
type is the full one. With `save_on_each_node`, only rank 0 has the weights, so the other nodes get
a folder without them (5.x) or with empty tensors (4.x).
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import fence, files, layouts, placement, staging, transfer, validate
from launch_safe.checkpoint.errors import collective_errors
from launch_safe.checkpoint.layouts.base import Role
from launch_safe.checkpoint.layouts.trainer import WEIGHT_SHARD
from launch_safe.checkpoint.storage_groups import locate
from launch_safe.distributed.group import Group
from launch_safe.distributed.job import say_once
from launch_safe.guards import save_on_each_node, sharding
from launch_safe.guards.patching import Call, requires, shadowed, wraps
from launch_safe.guards.trainer import ENGINES, FLAG
from launch_safe.protocol import checkpoint as steps
from launch_safe.runtime import context, optional_barrier, session
from launch_safe.util import fs

_TITLE = "save_model"
_TIMEOUT = 600.0  # for ranks that have neither come nor gone on to another collective
# In a callback, the others may be waiting for this rank where the optional barrier cannot see it.
_TIMEOUT_IN_TRAINING = 10.0
_FIX = "every rank must call it: take it out of `if trainer.is_world_process_zero()`."

_thread = threading.local()  # `staging`: it is in `_save`. `written`: what it has staged last.


@requires("TrainingArguments.should_save")
def stage_final_model(module: Any) -> None:
    _stage_in(module.Trainer)

    @wraps(module.Trainer, "__init__")
    def _init(call: Call) -> None:
        for subclass in type(call[0]).__mro__:
            if inspect.isfunction(vars(subclass).get("_save")):
                _stage_in(subclass)
        call()


@functools.cache
def _stage_in(trainer_class: type) -> None:
    @wraps(trainer_class, "_save")
    def _save(call: Call) -> Any:
        trainer, given = call[0], call.get("output_dir", ...)
        nested = getattr(_thread, "staging", False) or session.current_save()
        by_all = sharding.by_transformers(trainer)
        if nested or by_all or not trainer.args.should_save or given is ...:
            return call()
        folder = Path(given or trainer.args.output_dir)
        errors = collective_errors(Group(), f"cannot save the model to {folder}", folder)
        with shadowed(_thread, staging=True), errors, _staged(folder) as draft:
            call["output_dir"] = str(draft)
            return call()


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """Yield a folder to write a model into, whose files then move to `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    if not files.can_delete(folder):
        yield folder
        return
    stage = staging.Staging.new(folder)
    draft = stage.root / "model"
    try:
        fence.put_up(folder)
        staging.recover(folder)
        staging.clear_old(folder)
        stage.create(draft.name, context.run_id())
        if (folder / "README.md").is_file():  # PEFT adds to the model card that it finds.
            shutil.copyfile(folder / "README.md", draft / "README.md")
        yield draft
        written = set(files.walk(draft))
        fs.fsync_all(draft, written)
        validate.check_written(draft, written)
        stage.prepare(record := staging.PrepareRecord("", draft.name, ".", staging.Mode.MERGE))
        fence.check(folder, stage.discard)
        stage.commit(record)
    except BaseException:
        stage.abandon()
        raise
    getattr(_thread, "written", set[str]()).update(written)
    _drop_stale_shards(folder, written)


def _drop_stale_shards(folder: Path, written: set[str]) -> None:
    """Delete an earlier save's shards in the same format, as `save_pretrained` would have."""
    weights = [*layouts.with_role(written, Role.WEIGHTS), *filter(WEIGHT_SHARD.fullmatch, written)]
    suffixes = {os.path.splitext(name)[1] for name in weights if "adapter" not in name}
    for name in filter(WEIGHT_SHARD.fullmatch, fs.listing(folder)):
        if name not in written and os.path.splitext(name)[1] in suffixes:
            (folder / name).unlink(missing_ok=True)


@requires(FLAG, ENGINES, "Trainer.is_in_train Trainer.save_model(output_dir,_internal_call)")
def save_whole(module: Any) -> None:
    @wraps(module.Trainer, "save_model")
    def _save_model(call: Call) -> Any:
        trainer, folder = call[0], call["output_dir"]
        in_checkpoint = session.current_save() or (call["_internal_call"] and folder)
        plugin = trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None
        skipped = plugin is not None and "FULL_STATE_DICT" not in str(plugin.state_dict_type)
        if in_checkpoint or not (group := _group(trainer, skipped)):
            return call()
        with contextlib.ExitStack() as stack:
            if skipped and not sharding.is_in_fsdp(trainer.model):  # FSDP1's gather would raise.
                stack.enter_context(shadowed(trainer, is_fsdp_enabled=False))
            elif plugin and skipped:
                full = type(plugin.state_dict_type).FULL_STATE_DICT
                stack.enter_context(shadowed(plugin, state_dict_type=full))
            forced = save_on_each_node.forced()
            on_each_node = save_on_each_node.asked_for(trainer.args) if forced is None else forced
            if on_each_node and not sharding.by_transformers(trainer):
                stack.enter_context(_copied(group, trainer.args, folder or trainer.args.output_dir))
            return call()


def _group(trainer: Any, skipped: bool) -> Group | None:
    """Return all ranks, or None to leave the call to upstream.

    `skipped`: upstream's call does nothing, so a script may make it on one rank.
    """
    if not (engine := sharding.engine_of(trainer)) and not skipped:
        return None
    if trainer.args.world_size == 1 or not (job := context.joined_job()):
        return context.group_for(trainer.args.world_size, _TITLE)
    if not skipped:
        fix = f"With {engine}, {_FIX}"
        return optional_barrier.require_all(job, _TITLE, "called save_model", fix)
    timeout = _TIMEOUT_IN_TRAINING if trainer.is_in_train else _TIMEOUT
    if not (group := optional_barrier.optional(job, _TITLE, timeout)):
        say_once(f"warning: save_model wrote no model. With FSDP, {_FIX}")
    return group


@contextlib.contextmanager
def _copied(group: Group, args: Any, folder: str) -> Iterator[None]:
    """Have rank 0 alone write in the body, and then copy its files to the other writers."""
    location, written = locate(group, folder, per_host=True, quiet=True), set[str]()

    def plan(_: object) -> dict[int, list[steps.Transfer]]:
        held: dict[int, dict[str, int]] = {writer: {} for writer in location.writer_of}
        sizes = {name: fs.size(location.folder / name) for name in written}
        held[0] = {name: size for name, size in sizes.items() if size is not None}
        return placement.plan_transfers(held, {}, {}, len(held))

    with collective_errors(group, f"cannot save the model to {folder}", location.folder):
        with shadowed(args, save_on_each_node=False), shadowed(_thread, written=written):
            yield
        if location.writers > 1:
            transfers = group.gather_scatter(steps.COPY_MODEL, None, plan, leaders_only=True) or []
            if group.rank == 0:
                transfer.carry_out(group, transfers, location.folder, location.folder)
            elif location.writes:
                with _staged(location.folder) as inbox:
                    transfer.carry_out(group, transfers, inbox, inbox)
            group.barrier("copy")
