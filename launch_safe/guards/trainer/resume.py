"""The `resume` guard for Trainer and `get_last_checkpoint`: the choice of a checkpoint.

Upstream, in every version, lets each rank take the highest-numbered folder that it sees without a
look inside, and continues in silence if the optimizer or the RNG state is missing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from launch_safe.checkpoint import fence, files, layouts, staging, storage_groups, validate
from launch_safe.checkpoint.errors import CheckpointError, collective_errors
from launch_safe.checkpoint.layouts.base import Role
from launch_safe.checkpoint.layouts.trainer import STATE_FILE
from launch_safe.checkpoint.resume import Resume, none_usable, skip_warning
from launch_safe.distributed.group import Group
from launch_safe.distributed.job import current_job, say_once
from launch_safe.guards import save_on_each_node, sharding
from launch_safe.guards.patching import Call, requires, wraps
from launch_safe.guards.trainer import FLAG, around_train, as_given, rerun
from launch_safe.protocol import checkpoint as steps
from launch_safe.protocol import config, events, reports, shm
from launch_safe.protocol.checkpoint import Origin, ResumeRequest
from launch_safe.runtime import context, session
from launch_safe.runtime.own_checkpoints import Search
from launch_safe.runtime.session import Continuation, TrainingSession
from launch_safe.util import fs
from launch_safe.util.messages import listed, say, warn
from launch_safe.util.paths import absolute

_trained_in: set[str] = set()  # the output folders of this process's calls under `--resume`
_answers: set[str] = set()  # of `get_last_checkpoint`. Given to `train`, one means "the newest".


@requires(
    f"{FLAG} TrainingArguments.ignore_data_skip Trainer.train(resume_from_checkpoint,trial)",
    "Trainer.accelerator Trainer.callback_handler",
)
def agree_on_resume(module: Any) -> None:
    rerun.install(module)
    around_train(module, _resume)


def _resume(call: Call, own: TrainingSession) -> Iterator[None]:
    """Choose the checkpoint: the call's own, else that of `--resume`, else the script's."""
    trainer, path, doubtful = call[0], call["resume_from_checkpoint"], list[str]()
    if not (group := context.group_for(trainer.args.world_size, "resume")):
        yield
        return
    with shm.phase(shm.Phase.LOADING):
        if call["trial"] is None:
            doubtful = find_own(group, trainer, own)
            own.continuation = own.continuation or _latest_in_folder(group, trainer)
        path = own.continuation.path if own.continuation else _scripts_choice(group, trainer, path)
    call["resume_from_checkpoint"], own.is_recorded = path, True
    own.resumed_from = os.fspath(path) if isinstance(path, (str, os.PathLike)) else None
    _spare(group, [p for p in doubtful if not own.resumed_from or p != absolute(own.resumed_from)])
    skips = trainer.args.ignore_data_skip
    try:
        yield
    finally:
        if own.continuation:
            trainer.args.ignore_data_skip = skips
    reports.event(events.Trained(own.call, trainer.state.global_step))


def _resuming(group: Group, trainer: Any, folder: str) -> Resume:
    location = storage_groups.locate(group, folder, save_on_each_node.asked_for(trainer.args))
    job = sharding.load_requirements(layouts.TRAINER, group.size, trainer.accelerator)
    return Resume(group, location, job)


def find_own(group: Group, trainer: Any, own: TrainingSession) -> list[str]:
    """Identify the session's training, and after a restart or a requeue find its checkpoint.

    Return the checkpoints that may be its own, and that it does not resume.
    """
    folder, path, resuming = trainer.args.output_dir, None, None
    search = cast(Search, None)  # Only rank 0 searches, and only rank 0 calls the lambdas below.
    if group.rank == 0:
        search = Search(
            folder, own.call, rerun.data_digest(trainer), rerun.settings_digest(trainer)
        )
    if config.is_later_attempt():
        resuming = _resuming(group, trainer, folder)
        path = resuming.newest(lambda found: search.choose_here(found))
        if not path:
            for folder in group.agree(steps.OTHER_FOLDERS, None, lambda _: search.other_folders()):
                resuming = _resuming(group, trainer, folder)
                if path := resuming.newest(lambda found: search.choose_there(found)):
                    break
    known = group.agree(steps.IDENTIFY_CALL, None, lambda _: search.conclude(path))
    own.call = shm.own().call = known.number  # The number that it had in an earlier attempt.
    own.training, own.progress = known.training, lambda: rerun.progress(trainer)
    if path and resuming:
        own.continuation = Continuation(_take(resuming, path, folder), known.is_over)
    return known.doubtful


def _spare(group: Group, paths: list[str]) -> None:
    """Keep from rotation the job's unfinished trainings that this call does not resume."""
    session.spared.update(paths)
    for path in paths if group.rank == 0 else ():
        warn(
            f"this job saved {path} before its requeue, but with another command, environment, "
            "data or settings, so it is not resumed here. It stays until that step is saved "
            "again. If it is this training's, submit the job again with resume_from_checkpoint "
            "set to it."
        )


def _outdated(folder: Path, found: dict[str, Origin | None]) -> dict[str, str]:
    """Map each checkpoint with a higher step than the latest commit, but saved before, to that."""
    times = {name: origin.time for name, origin in found.items() if origin}
    if not times:
        return {}
    latest = max(times, key=times.__getitem__)
    higher = list(itertools.takewhile(lambda name: name != latest, found))
    for name in set(higher) - set(times):  # Saved without launch-safe.
        with contextlib.suppress(OSError):
            times[name] = (folder / name / STATE_FILE).stat().st_mtime
    return {name: latest for name in higher if times.get(name, math.inf) < times[latest]}


def _latest_in_folder(group: Group, trainer: Any) -> Continuation | None:
    """Take the folder's latest commit under `--resume`, whatever the script names."""
    if not config.current().resume:
        return None
    folder, number = trainer.args.output_dir, session.of(trainer).call
    is_shared = absolute(folder) in _trained_in
    _trained_in.add(absolute(folder))

    def of_this_call(found: dict[str, Origin | None]) -> list[str]:
        numbers = {origin.call for origin in found.values() if origin}
        # Where several trainings of one script share the folder, each has its own checkpoints.
        if is_shared or (len(numbers) > 1 and number in numbers):
            found = {name: o for name, o in found.items() if o and o.call == number}
        if older := _outdated(resuming.folder, found):
            group.say_once(
                f"--resume: skipping {listed(older)} in {folder}, since "
                f"{next(iter(older.values()))} was saved later"
            )
        return [name for name in found if name not in older]

    resuming = _resuming(group, trainer, folder)
    if path := resuming.newest(of_this_call):
        return Continuation(_take(resuming, path, folder), is_over=False)
    group.say_once(f"--resume: {folder} holds no checkpoint of this training yet")
    return None


def _take(resuming: Resume, path: Path, folder: str, announce: bool = True) -> str:
    """Fetch the best checkpoint too, which `load_best_model_at_end` reads on every rank."""

    def best(_: object) -> str | None:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            name = Path(validate.read_json(path / STATE_FILE)["best_model_checkpoint"]).name
            return name if layouts.TRAINER.step_of(name) is not None else None
        return None

    _answers.clear()
    group = resuming.group
    if resuming.location.writers > 1 and (name := group.agree(steps.BEST_CHECKPOINT, None, best)):
        resuming.also(name)
    if announce:
        group.say_once(f"resuming from {path}", topic=f"resume {path.name} {shm.own().call}")
    return as_given(path, folder)


def _request(asked: Any, output_dir: str) -> ResumeRequest | None:
    if asked is None or asked is False:
        return None
    if asked is True:
        return ResumeRequest(absolute(output_dir), None, by_name=False, in_output_dir=True)
    folder, name = os.path.split(path := absolute(asked))
    return ResumeRequest(folder, name, path not in _answers, folder == absolute(output_dir))


def _reconcile(requests: dict[int, ResumeRequest]) -> ResumeRequest | None:
    """Make one request of all ranks'. Called on rank 0."""
    if not requests:
        return None
    # A script may find the checkpoint on one rank and send its path to the others.
    found = {each.name for each in requests.values() if not each.by_name}
    named = {each.name: rank for rank, each in requests.items() if each.name not in found}
    if len(named) > 1:
        (one, first), (other, second) = list(named.items())[:2]
        raise CheckpointError(
            f"rank {first} is told to resume from {one}, and rank {second} from {other}. Name the "
            "same checkpoint on all ranks, or pass resume_from_checkpoint=True."
        )
    if named:
        return requests[next(iter(named.values()))]
    return dataclasses.replace(requests[min(requests)], name=None)


def _scripts_choice(group: Group, trainer: Any, asked: Any) -> Any:
    """Return what to give upstream in place of the script's `resume_from_checkpoint`."""
    output_dir = trainer.args.output_dir
    request = _request(asked, output_dir)
    _answers.clear()  # After this training, the same path is no longer the newest.
    with collective_errors(group, "cannot resume", Path(output_dir)):
        agreed = group.agree(steps.REQUEST_RESUME, request, _reconcile)
    if agreed is None:
        return asked
    chosen = request or agreed
    folder = output_dir if chosen.in_output_dir else chosen.folder  # Keep the script's spelling.
    resuming, older = _resuming(group, trainer, folder), dict[str, str]()
    if not resuming.location.known:  # Rank 0's view says nothing of the other nodes' files.
        return asked

    def highest_first(found: dict[str, Origin | None]) -> list[str]:
        older.update(_outdated(resuming.folder, found))
        return list(found)

    path = resuming.named(agreed.name) if agreed.name else resuming.newest(highest_first)
    if path is None:
        return asked if asked is True else None  # For True, upstream says that there is none.
    spelled = _take(resuming, path, folder, announce=not agreed.name)
    if path.name in older:
        warn(
            f"{path} has the highest step, but is left from an older training: "
            f"{older[path.name]} was saved later. To resume that one, name it or use --resume."
        )
    wanted = request and request.name and os.path.join(request.folder, request.name)
    return asked if absolute(path) == wanted else spelled


def find_usable(module: Any) -> None:
    """Patch `get_last_checkpoint`, before `transformers.trainer` and scripts import it."""

    @wraps(module, "get_last_checkpoint")
    def _last(call: Call) -> str | None:
        fs.refresh(Path(folder := call[0]))
        call()  # For its errors.
        if not (name := _newest_here(Path(folder))):
            return None
        _answers.add(absolute(os.path.join(folder, name)))
        return os.path.join(folder, name)


def _newest_here(folder: Path) -> str:
    """Name the newest usable checkpoint that this node sees. Scripts call this on one rank."""
    job, groups = None if context.is_worker() else current_job(), None
    if any(name.startswith(files.OURS) for name in os.listdir(folder)):
        if job:
            groups = storage_groups.measure(job, folder)
            writer = groups.of_node[job.config.node] if groups else 0
            job.once(f"recover {writer} {folder.absolute()}", lambda: _recover(folder))
        else:
            _recover(folder)
    torn = {}
    for name in validate.candidates(folder, layouts.TRAINER):
        if not (found := validate.validate_folder(folder / name, layouts.TRAINER)).is_torn:
            break
        torn[name] = found
    else:
        name = ""
    if torn and job and not groups:
        groups = storage_groups.measure(job, folder)
    if torn and groups and groups.count > 1:
        return name or next(iter(torn))  # Other nodes may have the rest: `train` will ask them.
    # A script may want only the weights. If it resumes, `train` refuses such a checkpoint.
    name = name or next((n for n in torn if torn[n].pruned or _has_model(folder / n)), "")
    broken = {n: found.reason for n, found in torn.items() if not found.stub}
    if broken and not name:
        raise none_usable(folder, broken)
    for skipped in itertools.takewhile(lambda n: n != name, torn):
        say_once(skip_warning(folder / skipped, torn[skipped]))
    return name


def _recover(folder: Path) -> None:
    staging.recover(folder)
    # The example scripts refuse a folder that holds no checkpoint and is not empty.
    if not validate.candidates(folder, layouts.TRAINER):
        staging.clear_old(folder)
        fence.remove_if_alone(folder)
        for root in staging.leftovers(folder):
            say(f"{root} is an unfinished save. If no job is writing it, it can be deleted.")


def _has_model(checkpoint: Path) -> bool:
    """Recognize a folder of `save_pretrained` that a script's own loop has given Trainer's name."""
    copy = validate.scan(checkpoint)
    return not copy.manifest and not copy.bad and bool(layouts.with_role(copy.good, Role.WEIGHTS))
