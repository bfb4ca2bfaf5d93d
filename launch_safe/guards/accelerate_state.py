"""The `checkpoint` and `resume` guards for `Accelerator.save_state` and `load_state`.

Upstream, in every version, writes in place, deletes old checkpoints before it saves the new one,
loads the highest number without a look inside, and then numbers from 0 again.

Without DeepSpeed, FSDP or automatic naming, either call may come from one rank alone. Ranks work
together if all of them turn up, and else each writer commits by itself.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import (
    dir_lock,
    files,
    layouts,
    manifest,
    retention,
    staging,
    storage_groups,
    validate,
)
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.checkpoint.resume import Resume
from launch_safe.checkpoint.save import Save
from launch_safe.distributed.group import Group
from launch_safe.distributed.job import say_once
from launch_safe.guards import save_on_each_node, sharding
from launch_safe.guards.patching import Wrapper, bind, wraps
from launch_safe.runtime import collectives, context, optional_barrier, session
from launch_safe.util.paths import absolute

_FOLDER = "checkpoints"
# How long a rank waits for others that may never come. The main process is the one that often
# saves alone, so it waits least.
_PATIENCE, _MAIN_PATIENCE = 60.0, 10.0
_RESUME_PATIENCE = 600.0

_claimed: list[Path] = []


def _watch_attendance(module: Any) -> None:
    @wraps(module.Accelerator, "prepare")
    def _prepare(original: Wrapper, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        if accelerator.num_processes > 1 and (job := context.joined_job()):
            optional_barrier.start(job)
        return original(accelerator, *args, **kwargs)


def _team(accelerator: Any, title: str, collective: bool, patience: float) -> Group | None:
    """All ranks if they come, else this one. None if the ranks are not the launcher's."""
    job = context.joined_job()
    if accelerator.num_processes == 1 or not job:
        return session.group_for(accelerator.num_processes, title)
    collectives.carry_on()
    backend = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP"}.get(accelerator.distributed_type.value)
    if not collective and not (backend and accelerator._models):
        return optional_barrier.optional(job, title, patience) or session.alone()
    if (absent := optional_barrier.absent_rank(job, title)) is not None:
        raise CheckpointError(
            f"{job.describe([job.rank])} called {title}, and {job.describe([absent])} went on "
            f"without it. With {backend or 'automatic_checkpoint_naming'}, every rank must call "
            "it: take it out of `if accelerator.is_main_process`."
        )
    return session.group_for(accelerator.num_processes, title)


def _paths(team: Group, path: str | os.PathLike[str]) -> list[str]:
    """Up to two of the different paths that the ranks name."""
    own = absolute(path)
    return team.exchange("compare paths", own, lambda given: sorted(set(given.values()))[:2])


@contextlib.contextmanager
def _named_by_us(config: Any) -> Iterator[None]:
    automatic, config.automatic_checkpoint_naming = config.automatic_checkpoint_naming, False
    try:
        yield
    finally:
        config.automatic_checkpoint_naming = automatic


def commit_states(module: Any) -> None:
    _watch_attendance(module)

    @wraps(module.Accelerator, "save_state")
    def _save_state(original: Wrapper, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, accelerator, *args, **kwargs)
        config = accelerator.project_configuration
        automatic = config.automatic_checkpoint_naming
        folder = config.project_dir if automatic else call.arguments["output_dir"]
        if (
            folder is None
            or session.current_save()
            or accelerator.distributed_type == "MEGATRON_LM"
        ):
            return original(accelerator, *args, **kwargs)
        patience = _MAIN_PATIENCE if accelerator.is_main_process else _PATIENCE
        team = _team(accelerator, "save_state", automatic, patience)
        save = team and _plan_save(team, accelerator, folder)
        if not save:
            return original(accelerator, *args, **kwargs)
        _move_claim(save.place.folder)
        iteration = config.iteration
        try:
            with session.staged(save) as staged, _named_by_us(config):
                call.arguments["output_dir"] = str(staged)
                result = original(*call.args, **call.kwargs)
        except BaseException:
            config.iteration = iteration
            raise
        _rotate(save, config)
        return save.target if isinstance(result, Path) else str(save.target)


def _plan_save(team: Group, accelerator: Any, folder: str) -> Save | None:
    """None for a rank that writes only its own random state, and has nobody to wait for."""
    config = accelerator.project_configuration
    automatic = config.automatic_checkpoint_naming
    if not automatic and len(_paths(team, folder)) > 1:
        if accelerator.distributed_type in ("DEEPSPEED", "FSDP"):
            return None
        team = session.alone()
    on_each = config.save_on_each_node
    writes = accelerator.is_local_main_process if on_each else accelerator.is_main_process
    if team.size < accelerator.num_processes and not writes:
        return None
    place = storage_groups.locate(team, folder, save_on_each_node.asked_for(config))
    if not place.known:
        return None
    step = config.iteration if automatic else None
    label = session.metadata(layouts.STATE, step, accelerator.num_processes)
    if not automatic:
        return Save(team, place, ".", label, staging.MERGE)
    save = Save(team, place, f"{_FOLDER}/checkpoint_{step}", label, staging.ASIDE)
    taken = place.writes and _is_taken(save.target, config.total_limit)
    if team.exchange("check the name", taken or None, bool):
        raise ValueError(
            f"{save.target} already exists. Call load_state() first to go on from it, or set the "
            "project configuration's `iteration` to the number to start with."
        )
    return save


def _is_taken(target: Path, limit: int | None) -> bool:
    """Upstream makes room before it looks, so a name that the limit frees is not taken."""
    if validate.validate_folder(target, layouts.STATE).state == validate.TORN:
        return False
    return (
        limit is None
        or target.name in validate.candidates(target.parent, layouts.STATE)[: max(limit - 1, 0)]
    )


def _move_claim(folder: Path) -> None:
    """A script that names a new folder for each save holds only the latest.

    This comes before the save, so that the older folder does not get the later time stamp.
    """
    for earlier in _claimed:
        if earlier != folder:
            dir_lock.release(earlier)
    _claimed[:] = [folder]


def _rotate(save: Save, config: Any) -> None:
    if save.place.writes and config.automatic_checkpoint_naming and config.total_limit is not None:
        folder, limit = save.place.folder, max(config.total_limit, 1)
        retention.rotate(folder / _FOLDER, layouts.STATE, limit, (save.target.name,), folder)


def agree_on_state(module: Any) -> None:
    _watch_attendance(module)

    @wraps(module.Accelerator, "load_state")
    def _load_state(original: Wrapper, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, accelerator, *args, **kwargs)
        config, given = accelerator.project_configuration, call.arguments["input_dir"]
        known = given is not None or (config.automatic_checkpoint_naming and config.project_dir)
        resumes = bool(accelerator._optimizers) and not _claimed
        patience = _RESUME_PATIENCE if resumes else _PATIENCE
        team = _team(accelerator, "load_state", False, patience) if known else None
        if not team or accelerator.distributed_type == "MEGATRON_LM":
            return original(accelerator, *args, **kwargs)
        whole = kwargs.get("load_optimizer_states", True) and not kwargs.get("load_module_only")
        needs = sharding.load_requirements(
            layouts.STATE, accelerator.num_processes, accelerator, whole
        )
        per_host = save_on_each_node.asked_for(config)
        if given is None:
            place = storage_groups.locate(team, config.project_dir, per_host)
            if not place.known:
                return original(accelerator, *args, **kwargs)
            path = Resume(team, place, needs, _FOLDER).newest()
            if path:
                team.say_once(f"resuming from {path}", topic=f"resume {path.name}")
                call.arguments["input_dir"] = str(path)
        else:
            path = Path(absolute(os.path.expanduser(given)))
            if path.name.startswith(files.OURS) and (whole := validate.latest_whole(path.parent)):
                # The script has taken the newest folder, which a killed save left behind.
                say_once(f"warning: {path.name} is an unfinished save. Loading {whole.name}.")
                path, call.arguments["input_dir"] = whole, str(whole)
            if len(_paths(team, path)) > 1:
                team = session.alone()
            if (place := storage_groups.locate(team, path.parent, per_host)).known:
                Resume(team, place, needs).named(path.name)
        if path and team.size < accelerator.num_processes:
            _check_lone_load(path, resumes)
        result = original(*call.args, **call.kwargs)
        if path:
            _go_on_numbering(team, config, path)
        return result


def _check_lone_load(path: Path, resumes: bool) -> None:
    """Fine for an evaluation. At a resume on private disks, the ranks would train apart."""
    job = context.joined_job()
    if not job or not (groups := storage_groups.measure(job, path.parent)) or groups.count == 1:
        return
    text = (
        f"{job.describe([job.rank])} loads {path}, and other ranks load another checkpoint or "
        "none. If the script looks on each node's own disk, have every rank pass one path to "
        "load_state(), or use automatic_checkpoint_naming: nodes then fetch what they lack."
    )
    record = manifest.peek(path)
    savers = record and record.unlisted_random_states + sum(map(layouts.is_rng, record.files))
    if resumes and savers == job.world_size:
        raise CheckpointError(text)
    say_once(f"warning: {text}", topic="lone load")


def _go_on_numbering(team: Group, config: Any, loaded: Path) -> None:
    """Past the one that was loaded, and past later ones that a roll-back leaves in place."""
    if not config.automatic_checkpoint_naming or not config.project_dir:
        return
    folder = Path(config.project_dir, _FOLDER)

    def next_number(_: object) -> int:
        for name in validate.candidates(folder, layouts.STATE):
            if (
                name == loaded.name
                or validate.validate_folder(folder / name, layouts.STATE).state != validate.TORN
            ):
                return 1 + (layouts.step_of(name, layouts.STATE) or 0)
        return 0

    ours = absolute(loaded.parent) == absolute(folder)
    number = team.exchange("number the next save", None, next_number if ours else lambda _: 0)
    config.iteration = max(config.iteration, number)
