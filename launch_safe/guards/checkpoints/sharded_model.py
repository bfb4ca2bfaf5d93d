"""The `checkpoint` guard for `Trainer.save_model` when the model is split over the ranks.

Upstream, in every version, hangs if only some ranks call it, and under FSDP writes nothing unless
the state dict type is the full one. With `save_on_each_node`, only rank 0 has the weights, so the
other nodes get a folder without them (5.x) or with empty tensors (4.x).
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from launch_safe.checkpoint import disk, places, together, transfer
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.checkpoint.places import Place
from launch_safe.coordination.team import JobTeam, PerNode, Team
from launch_safe.guards import rank, sharding
from launch_safe.guards.checkpoints import attendance, saving, trainer_model
from launch_safe.guards.flag import node_flag
from launch_safe.guards.ordering import blocks
from launch_safe.guards.patching import Wrapper, bind, shadowed, wraps

_TITLE = "save_model"
_PATIENCE = 600.0  # for ranks that have neither come nor gone on to another collective
# In a callback, the others may be waiting for this rank in a guard that `attendance` cannot see.
_PATIENCE_IN_TRAINING = 10.0
_FIX = "every rank must call it: take it out of `if trainer.is_world_process_zero()`."


def save_whole(module: Any) -> None:
    @wraps(module.Trainer, "save_model")
    def _save_model(original: Wrapper, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, trainer, *args, **kwargs).arguments
        in_checkpoint = saving.current() or (call["_internal_call"] and call["output_dir"])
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


def _team(trainer: Any, skipped: bool) -> Team | None:
    """All ranks, or None to leave the call to upstream.

    `skipped`: upstream's call does nothing, so a script may make it on one rank.
    """
    if not (engine := sharding.engine_of(trainer)) and not skipped:
        return None
    if trainer.args.world_size == 1 or not (job := rank.member()):
        return saving.team_for(trainer.args.world_size, _TITLE)
    blocks.carry_on()
    if skipped:
        patience = _PATIENCE_IN_TRAINING if trainer.is_in_train else _PATIENCE
        if not (team := attendance.optional(job, _TITLE, patience)):
            rank.say_once(f"warning: save_model wrote no model. With FSDP, {_FIX}")
        return team
    if (absent := attendance.absentee(job, _TITLE)) is not None:
        raise CheckpointError(
            f"{job.describe([job.rank])} called save_model, and {job.describe([absent])} went on "
            f"without it. With {engine}, {_FIX}"
        )
    return JobTeam(job, _TITLE)


def _on_each_node(trainer: Any) -> bool:
    forced = node_flag.forced()
    asked = node_flag.asked_for(trainer.args) if forced is None else forced
    return asked and not sharding.by_transformers(trainer)


@contextlib.contextmanager
def _copied_to_each_disk(team: Team, args: Any, folder: str) -> Iterator[None]:
    """Rank 0 alone writes in the body. Then the other disks get its files."""
    place = places.agree(team, folder, per_host=True, quiet=True)
    with together.one_error(team, f"cannot save the model to {folder}", place.folder):
        with shadowed(args, save_on_each_node=False), trainer_model.noted() as written:
            yield
        if place.sites > 1:
            _copy(team, place, written)


def _copy(team: Team, place: Place, written: set[str]) -> None:
    def plan(_: object) -> PerNode:
        held: dict[int, dict[str, int]] = {site: {} for site in place.of_node}
        sizes = {name: disk.size(place.folder / name) for name in written}
        held[0] = {name: size for name, size in sizes.items() if size is not None}
        orders = transfer.orders(transfer.plan(held, {}, {}, len(held)), list(held))
        return PerNode(orders, leaders_only=True)

    orders = team.exchange("write", None, plan)
    if team.rank == 0:
        transfer.carry_out(team, place.site, orders, place.folder, place.folder, False)
    elif place.writes:
        with trainer_model.staged(place.folder) as inbox:
            transfer.carry_out(team, place.site, orders, inbox, inbox, False)
    team.exchange("copy")
