"""The `checkpoint` guard for `Trainer.save_model`.

Upstream, in every version, writes the final weights under their real names, so a job that dies
then leaves a cut file that looks like the result. Scripts call it on one rank, so nobody
is waited for.

The `checkpoint` guard for `Trainer.save_model` when the model is split over the ranks.

Upstream, in every version, hangs if only some ranks call it, and under FSDP writes nothing unless
the state dict type is the full one. With `save_on_each_node`, only rank 0 has the weights, so the
other nodes get a folder without them (5.x) or with empty tensors (4.x).
"""

from __future__ import annotations

import contextlib
import inspect
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import (
    errors,
    files,
    layouts,
    recovery,
    staging,
    storage_groups,
    transfer,
    validate,
)
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.checkpoint.staging import PrepareRecord, Staging
from launch_safe.checkpoint.storage_groups import Location
from launch_safe.distributed.group import Group, PerNode, StoreGroup
from launch_safe.distributed.job import say_once
from launch_safe.guards import save_on_each_node, sharding
from launch_safe.guards.patching import Wrapper, bind, shadowed, wraps
from launch_safe.runtime import collectives, context, optional_barrier, session
from launch_safe.util import fs

_inside = threading.local()
_guarded: set[type] = set()


def stage_final_model(module: Any) -> None:
    _guard(module.Trainer)

    @wraps(module.Trainer, "__init__")
    def _init(original: Wrapper, trainer: Any, *args: Any, **kwargs: Any) -> None:
        for subclass in type(trainer).__mro__:
            if inspect.isfunction(vars(subclass).get("_save")):
                _guard(subclass)
        original(trainer, *args, **kwargs)


def _guard(trainer_class: type) -> None:
    if trainer_class in _guarded:
        return
    _guarded.add(trainer_class)

    @wraps(trainer_class, "_save")
    def _save(original: Wrapper, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, trainer, *args, **kwargs)
        by_all = sharding.by_transformers(trainer)
        nested = getattr(_inside, "active", False) or session.current_save()
        if nested or by_all or not trainer.args.should_save or "output_dir" not in call.arguments:
            return original(trainer, *args, **kwargs)
        folder = Path(call.arguments["output_dir"] or trainer.args.output_dir)
        _inside.active = True
        try:
            lead_in = f"cannot save the model to {folder}"
            with (
                errors.collective_errors(session.alone(), lead_in, folder),
                staged(folder) as draft,
            ):
                call.arguments["output_dir"] = str(draft)
                return original(*call.args, **call.kwargs)
        finally:
            _inside.active = False


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a folder to write a model into, whose files then move to `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    if not files.can_delete(folder):
        yield folder
        return
    stage = Staging(folder / files.scratch_name(staging.PURPOSE))
    draft = stage.root / "model"
    try:
        recovery.recover(folder)
        recovery.clear_old(folder)
        stage.create(draft.name, session.run_id())
        if (folder / "README.md").is_file():  # PEFT adds to the model card that it finds.
            shutil.copyfile(folder / "README.md", draft / "README.md")
        yield draft
        _publish(stage, draft, folder)
    except BaseException:
        stage.abandon()
        raise


@contextlib.contextmanager
def noted() -> Iterator[set[str]]:
    """Yields a set that gains the name of each file that the body stages."""
    _inside.written = set()
    try:
        yield _inside.written
    finally:
        vars(_inside).pop("written", None)


def _publish(stage: Staging, draft: Path, folder: Path) -> None:
    written = set(files.walk(draft))
    fs.fsync_all(draft, written)
    validate.check_written(draft, written)
    intent = PrepareRecord("", draft.name, ".", staging.MERGE)
    stage.prepare(intent)
    stage.commit(intent)
    if hasattr(_inside, "written"):
        _inside.written.update(written)
    # As `save_pretrained` would have: drop the shards of an earlier save in the same format.
    suffixes = {
        os.path.splitext(name)[1] for name in written if "adapter" not in name and _is_model(name)
    }
    for name in fs.listing(folder):
        stale = layouts.WEIGHT_SHARD.fullmatch(name) and name not in written
        if stale and os.path.splitext(name)[1] in suffixes:
            (folder / name).unlink(missing_ok=True)


def _is_model(name: str) -> bool:
    return layouts.is_weights(name) or bool(layouts.WEIGHT_SHARD.fullmatch(name))


_TITLE = "save_model"
_PATIENCE = 600.0  # for ranks that have neither come nor gone on to another collective
# In a callback, the others may be waiting for this rank in a guard that `attendance` cannot see.
_PATIENCE_IN_TRAINING = 10.0
_FIX = "every rank must call it: take it out of `if trainer.is_world_process_zero()`."


def save_whole(module: Any) -> None:
    @wraps(module.Trainer, "save_model")
    def _save_model(original: Wrapper, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, trainer, *args, **kwargs).arguments
        in_checkpoint = session.current_save() or (call["_internal_call"] and call["output_dir"])
        plugin = trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None
        skipped = plugin is not None and "FULL_STATE_DICT" not in str(plugin.state_dict_type)
        team = None if in_checkpoint else _team(trainer, skipped)
        if not team:
            return original(trainer, *args, **kwargs)
        with contextlib.ExitStack() as stack:
            if skipped and not sharding.is_in_fsdp(trainer.model):  # FSDP1's gather would raise.
                stack.enter_context(shadowed(trainer, is_fsdp_enabled=False))
            elif plugin and skipped:
                full = type(plugin.state_dict_type).FULL_STATE_DICT
                stack.enter_context(shadowed(plugin, state_dict_type=full))
            if _on_each_node(trainer):
                folder = call["output_dir"] or trainer.args.output_dir
                stack.enter_context(_copied_to_each_disk(team, trainer.args, folder))
            return original(trainer, *args, **kwargs)


def _team(trainer: Any, skipped: bool) -> Group | None:
    """All ranks, or None to leave the call to upstream.

    `skipped`: upstream's call does nothing, so a script may make it on one rank.
    """
    if not (engine := sharding.engine_of(trainer)) and not skipped:
        return None
    if trainer.args.world_size == 1 or not (job := context.joined_job()):
        return session.group_for(trainer.args.world_size, _TITLE)
    collectives.carry_on()
    if skipped:
        patience = _PATIENCE_IN_TRAINING if trainer.is_in_train else _PATIENCE
        if not (team := optional_barrier.optional(job, _TITLE, patience)):
            say_once(f"warning: save_model wrote no model. With FSDP, {_FIX}")
        return team
    if (absent := optional_barrier.absent_rank(job, _TITLE)) is not None:
        raise CheckpointError(
            f"{job.describe([job.rank])} called save_model, and {job.describe([absent])} went on "
            f"without it. With {engine}, {_FIX}"
        )
    return StoreGroup(job, _TITLE)


def _on_each_node(trainer: Any) -> bool:
    forced = save_on_each_node.forced()
    asked = save_on_each_node.asked_for(trainer.args) if forced is None else forced
    return asked and not sharding.by_transformers(trainer)


@contextlib.contextmanager
def _copied_to_each_disk(team: Group, args: Any, folder: str) -> Iterator[None]:
    """Rank 0 alone writes in the body. Then the other disks get its files."""
    place = storage_groups.locate(team, folder, per_host=True, quiet=True)
    with errors.collective_errors(team, f"cannot save the model to {folder}", place.folder):
        with shadowed(args, save_on_each_node=False), noted() as written:
            yield
        if place.sites > 1:
            _copy(team, place, written)


def _copy(team: Group, place: Location, written: set[str]) -> None:
    def plan(_: object) -> PerNode:
        held: dict[int, dict[str, int]] = {site: {} for site in place.of_node}
        sizes = {name: fs.size(place.folder / name) for name in written}
        held[0] = {name: size for name, size in sizes.items() if size is not None}
        orders = transfer.orders(transfer.plan(held, {}, {}, len(held)), list(held))
        return PerNode(orders, leaders_only=True)

    orders = team.exchange("write", None, plan)
    if team.rank == 0:
        transfer.carry_out(team, place.site, orders, place.folder, place.folder, False)
    elif place.writes:
        with staged(place.folder) as inbox:
            transfer.carry_out(team, place.site, orders, inbox, inbox, False)
    team.exchange("copy")
