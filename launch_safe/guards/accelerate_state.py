"""The `checkpoint` and `resume` guards for `Accelerator.save_state` and `load_state`.

Upstream, in every version, writes in place, deletes old checkpoints before it saves the new one,
loads the highest number without a look inside, and then numbers from 0 again.

Without DeepSpeed, FSDP or automatic naming, either call may come from one rank alone. Ranks work
together if all of them turn up, and else each writer commits by itself.
"""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import dir_lock, files, layouts, manifest, validate
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.checkpoint.layouts.base import Role
from launch_safe.checkpoint.resume import Resume
from launch_safe.checkpoint.save import Save
from launch_safe.checkpoint.staging import Mode
from launch_safe.checkpoint.storage_groups import locate, measure
from launch_safe.distributed.group import Group
from launch_safe.distributed.job import say_once
from launch_safe.guards import loader, loop, save_on_each_node, sharding
from launch_safe.guards.loop import verify
from launch_safe.guards.patching import Call, requires, shadowed, wraps
from launch_safe.protocol import checkpoint as steps
from launch_safe.protocol import variables
from launch_safe.runtime import background, context, optional_barrier, session
from launch_safe.util.paths import absolute

_FOLDER = "checkpoints"
_STATES = """Accelerator.project_configuration Accelerator._models ProjectConfiguration.iteration
    ProjectConfiguration.automatic_checkpoint_naming ProjectConfiguration.save_on_each_node"""
# How long a rank waits for others that may never come. The main process is the one that often
# saves alone, so it waits least.
_TIMEOUT, _MAIN_TIMEOUT = 60.0, 10.0
_RESUME_TIMEOUT = 600.0

_locked: list[Path] = []


def _publish_counts(module: Any) -> None:
    @wraps(module.Accelerator, "prepare")
    def _prepare(call: Call) -> Any:
        if call[0].num_processes > 1 and (job := context.joined_job()):
            optional_barrier.start(job)
        return call()


def _group(accelerator: Any, title: str, collective: bool, timeout: float) -> Group | None:
    """Return all ranks if they come, else this one. None if the ranks are not the launcher's."""
    if accelerator.num_processes == 1 or not (job := context.joined_job()):
        return context.group_for(accelerator.num_processes, title)
    backend = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP"}.get(accelerator.distributed_type.value)
    if not collective and not (backend and accelerator._models):
        return optional_barrier.optional(job, title, timeout) or Group()
    fix = (
        f"With {backend or 'automatic_checkpoint_naming'}, every rank must call it: take it out of "
        "`if accelerator.is_main_process`."
    )
    return optional_barrier.require_all(job, title, f"called {title}", fix)


@requires(_STATES, "ProjectConfiguration.total_limit Accelerator.save_state(output_dir)")
def commit_states(module: Any) -> None:
    _publish_counts(module)

    @wraps(module.Accelerator, "save_state")
    def _save_state(call: Call) -> Any:
        accelerator, config = call[0], call[0].project_configuration
        automatic = config.automatic_checkpoint_naming
        folder = config.project_dir if automatic else call["output_dir"]
        is_megatron = accelerator.distributed_type == "MEGATRON_LM"
        if folder is None or session.current_save() or is_megatron:
            return call()
        background.finish()
        if not (tracker := loop.current()):
            return _commit(call, folder, None)[0]
        target = Path(folder, _numbered(config) if automatic else ".")
        with tracker.saving(accelerator, target) as origin:
            result, save = _commit(call, folder, origin)
        if save:
            ranks = accelerator.num_processes
            tracker.loop.saved(save.group, save.target, accelerator.is_main_process, ranks)
        return result


def _commit(call: Call, folder: str, origin: steps.LoopOrigin | None) -> tuple[Any, Save | None]:
    """Return what `save_state` returns, and the save if this rank has had a part in a commit."""
    accelerator, config = call[0], call[0].project_configuration
    automatic, iteration = config.automatic_checkpoint_naming, config.iteration
    timeout = _MAIN_TIMEOUT if accelerator.is_main_process else _TIMEOUT
    group = _group(accelerator, "save_state", automatic, timeout)
    if not group or not (save := _plan_save(group, accelerator, folder, origin)):
        return call(), None
    _move_lock(save.location.folder)
    by_name = shadowed(config, automatic_checkpoint_naming=False)
    try:
        with session.staged(save, _offer(accelerator)) as staged, by_name:
            call["output_dir"] = str(staged)
            result = call()
            loader.record(accelerator, staged)
            if loop.current() and variables.guard_is_on("verify"):
                verify.record(accelerator, save.group, staged)
    except BaseException:
        config.iteration = iteration
        raise
    rotates = automatic and config.total_limit is not None
    background.clean_up(save, steps.Cleanup(limit=max(config.total_limit, 1) if rotates else None))
    return save.target if isinstance(result, Path) else str(save.target), save


def _numbered(config: Any) -> str:
    return f"{_FOLDER}/checkpoint_{config.iteration}"


def _offer(accelerator: Any) -> background.Offer | None:
    """Save in the background only if the user says so: the next line may read the folder."""
    if not background.is_wanted(by_default=False):
        return None
    from launch_safe.guards import deferred_writes

    return deferred_writes.offer(accelerator)


def _plan_save(
    group: Group, accelerator: Any, folder: str, origin: steps.LoopOrigin | None
) -> Save | None:
    """Return None for a rank that writes only its own RNG state, and has nobody to wait for."""
    config = accelerator.project_configuration
    automatic = config.automatic_checkpoint_naming
    if not automatic and not group.all_equal(absolute(folder)):
        if accelerator.distributed_type in ("DEEPSPEED", "FSDP"):
            return None
        group = Group()
    on_each = config.save_on_each_node
    writes = accelerator.is_local_main_process if on_each else accelerator.is_main_process
    if group.size < accelerator.num_processes and not writes:
        return None
    location = locate(group, folder, save_on_each_node.asked_for(config))
    if not location.known:
        return None
    step = config.iteration if automatic else None
    about = session.TrainingSession().metadata(layouts.STATE, step, accelerator.num_processes)
    about = replace(about, loop=origin)
    if not automatic:
        return Save(group, location, ".", about, Mode.MERGE)
    save = Save(group, location, _numbered(config), about, Mode.ASIDE)
    taken = location.writes and _is_taken(save.target, config.total_limit)
    if group.agree(steps.NAME_IS_TAKEN, taken or None, bool):
        raise ValueError(
            f"{save.target} already exists. Call load_state() first to resume from it, or set the "
            "project configuration's `iteration` to the number to start with."
        )
    return save


def _is_taken(target: Path, limit: int | None) -> bool:
    """Return False for a name that the limit frees: upstream makes room before it looks."""
    if validate.validate_folder(target, layouts.STATE).is_torn:
        return False
    if limit is None:
        return True
    return target.name in validate.candidates(target.parent, layouts.STATE)[: max(limit - 1, 0)]


def _move_lock(folder: Path) -> None:
    """Hold only the latest folder's lock, since a script may name a new one for each save.

    This comes before the save, so that the older folder does not get the later time stamp.
    """
    for earlier in _locked:
        if earlier != folder:
            dir_lock.release(earlier)
    _locked[:] = [folder]


@requires(_STATES, "Accelerator._optimizers Accelerator.load_state(input_dir)")
def agree_on_state(module: Any) -> None:
    _publish_counts(module)

    @wraps(module.Accelerator, "load_state")
    def _load_state(call: Call) -> Any:
        accelerator, config, given = call[0], call[0].project_configuration, call["input_dir"]
        background.finish()
        if (tracker := loop.current()) and given is None:
            tracker.loads_by_itself()
        known = given is not None or (config.automatic_checkpoint_naming and config.project_dir)
        resumes = bool(accelerator._optimizers) and not _locked
        timeout = _RESUME_TIMEOUT if resumes else _TIMEOUT
        group = _group(accelerator, "load_state", False, timeout) if known else None
        if not group or accelerator.distributed_type == "MEGATRON_LM":
            return call()
        options, per_host = call.kwargs, save_on_each_node.asked_for(config)
        ranks = accelerator.num_processes
        whole = options.get("load_optimizer_states", True) and not options.get("load_module_only")
        job = sharding.load_requirements(layouts.STATE, ranks, accelerator, whole)
        if given is None:
            if not (location := locate(group, config.project_dir, per_host)).known:
                return call()
            if path := Resume(group, location, job, _FOLDER).newest():
                group.say_once(f"resuming from {path}", topic=f"resume {path.name}")
                call["input_dir"] = str(path)
        else:
            path = Path(absolute(os.path.expanduser(given)))
            if path.name.startswith(files.OURS) and (other := validate.latest_whole(path.parent)):
                # The script has taken the newest folder, which a killed save left behind.
                say_once(f"warning: {path.name} is an unfinished save. Loading {other.name}.")
                path, call["input_dir"] = other, str(other)
            if not group.all_equal(absolute(path)):
                group = Group()
            if (location := locate(group, path.parent, per_host)).known:
                Resume(group, location, job).named(path.name)
        if path and group.size < ranks:
            _check_lone_load(path, resumes)
        result = call()
        if path:
            _continue_numbering(group, config, path)
        # Later in a job, a load goes back to other weights, and the data go on.
        if path and resumes and group.size == ranks and variables.guard_is_on("data"):
            loader.restore(group, accelerator, path)
        if tracker and path:
            tracker.loaded(group, accelerator, path, whole)
        return result


def _check_lone_load(path: Path, resumes: bool) -> None:
    """Allow a load on one rank, as for an evaluation, but not where ranks would train apart."""
    job = context.joined_job()
    if not job or not (groups := measure(job, path.parent)) or groups.count == 1:
        return
    text = (
        f"{job.describe([job.rank])} loads {path}, and other ranks load another checkpoint or "
        "none. If the script looks on each node's own disk, have every rank pass one path to "
        "load_state(), or use automatic_checkpoint_naming: nodes then fetch what they lack."
    )
    record = manifest.peek(path)
    if resumes and record:
        listed = layouts.with_role(record.files, Role.RNG)
        if record.unlisted_random_states + len(listed) == job.world_size:
            raise CheckpointError(text)
    say_once(f"warning: {text}", topic="lone load")


def _continue_numbering(group: Group, config: Any, loaded: Path) -> None:
    """Number the next save past the loaded one, and past later ones that a roll-back leaves."""
    if not config.automatic_checkpoint_naming or not config.project_dir:
        return
    folder = Path(config.project_dir, _FOLDER)

    def next_number(_: object) -> int:
        for name in validate.candidates(folder, layouts.STATE):
            path = folder / name
            if name == loaded.name or not validate.validate_folder(path, layouts.STATE).is_torn:
                return 1 + (layouts.STATE.step_of(name) or 0)
        return 0

    ours = absolute(loaded.parent) == absolute(folder)
    number = group.agree(steps.NEXT_NUMBER, None, next_number if ours else lambda _: 0)
    config.iteration = max(config.iteration, number)
