"""The `resume` guard for Trainer.

Upstream, in every version, lets each rank take the highest-numbered folder on its own disk
without a look inside, and goes on in silence if the optimizer or the random state is missing.

The `resume` guard for `get_last_checkpoint`.

Upstream, in every version, answers with the highest-numbered folder, whole or not.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from pathlib import Path
from typing import Any, cast

from launch_safe.checkpoint import files, layouts, recovery, resume, storage_groups, validate
from launch_safe.checkpoint.errors import CheckpointError, collective_errors
from launch_safe.checkpoint.resume import Origin, Resume
from launch_safe.distributed.group import Group
from launch_safe.distributed.job import current_job, say_once
from launch_safe.guards import save_on_each_node, sharding
from launch_safe.guards.patching import Wrapper, bind, wraps
from launch_safe.guards.trainer import rerun
from launch_safe.guards.trainer.rerun import Rerun
from launch_safe.protocol import config, shm, variables
from launch_safe.protocol.shm import Phase
from launch_safe.runtime import context, session
from launch_safe.runtime.own_checkpoints import Search
from launch_safe.util import fs
from launch_safe.util.messages import listed, say, warn
from launch_safe.util.paths import absolute

_trained_in: set[str] = set()


def agree_on_resume(module: Any) -> None:
    rerun.install(module)

    @wraps(module.Trainer, "train")
    def _train(original: Wrapper, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, trainer, *args, **kwargs)
        team = session.group_for(trainer.args.world_size, "resume")
        if not team:
            return original(*call.args, **call.kwargs)
        asked, trial = call.arguments["resume_from_checkpoint"], call.arguments["trial"]
        with session.numbered(trainer):
            with shm.phase(Phase.LOADING):
                if trial is None:
                    own, training, doubtful = _own_newest(team, trainer)
                    own = own or _folders_newest(team, trainer)
                else:
                    own, training, doubtful = None, {}, []
                path = own.path if own else _choose(team, trainer, asked)
            _spare(team, doubtful, path)
            call.arguments["resume_from_checkpoint"] = path
            with rerun.recorded(trainer, shm.own().call, path, own, training):
                return original(*call.args, **call.kwargs)


def _resuming(team: Group, trainer: Any, folder: str) -> Resume:
    place = storage_groups.locate(team, folder, save_on_each_node.asked_for(trainer.args))
    return Resume(
        team, place, sharding.load_requirements(layouts.TRAINER, team.size, trainer.accelerator)
    )


def _own_newest(team: Group, trainer: Any) -> tuple[Rerun | None, dict[str, Any], list[str]]:
    """After a restart or a requeue, find where this call of this run had got to.

    Also return the `training` object for its manifests, and the checkpoints that may be its own.
    """
    folder, path, resuming = trainer.args.output_dir, None, None
    # Only rank 0 searches, and only rank 0 calls the functions below.
    search = cast(Search, Search(trainer, shm.own().call) if team.rank == 0 else None)
    if config.is_later_attempt():
        resuming = _resuming(team, trainer, folder)
        path = resuming.newest(lambda found: search.choose_here(found))
        others = () if path else team.exchange("recall", None, lambda _: search.other_folders())
        for folder in others:
            resuming = _resuming(team, trainer, folder)
            if path := resuming.newest(lambda found: search.choose_there(found)):
                break
    known = team.exchange("identify the training", None, lambda _: search.conclude(path))
    session.renumber(trainer, known["number"])
    own = None
    if path and resuming:
        own = Rerun(_take(team, resuming, path, folder), known["is_over"])
    return own, known["training"], known["doubtful"]


def _spare(team: Group, doubtful: list[str], resumed: Any) -> None:
    """Keep from rotation the job's unfinished trainings that this call does not resume."""
    for path in doubtful:
        if not isinstance(resumed, (str, os.PathLike)) or absolute(resumed) != path:
            session.spared.add(path)
            if team.rank == 0:
                warn(
                    f"this job saved {path} before its requeue, but with another command, "
                    "environment, data or settings, so it is not resumed here. It stays until that "
                    "step is saved again. If it is this training's, submit the job anew with "
                    "resume_from_checkpoint set to it."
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
            times[name] = (folder / name / "trainer_state.json").stat().st_mtime
    return {name: latest for name in higher if times.get(name, math.inf) < times[latest]}


def _folders_newest(team: Group, trainer: Any) -> Rerun | None:
    """With `--resume`, take the folder's latest commit, whatever the script names."""
    if not config.current().resume:
        return None
    folder, number = trainer.args.output_dir, shm.own().call
    is_shared = absolute(folder) in _trained_in
    _trained_in.add(absolute(folder))

    def this_calls(found: dict[str, Origin | None]) -> list[str]:
        """Where several trainings of one script share the folder, each has its own."""
        numbers = {origin.call for origin in found.values() if origin}
        if is_shared or (len(numbers) > 1 and number in numbers):
            found = {name: o for name, o in found.items() if o and o.call == number}
        if older := _outdated(resuming.folder, found):
            team.say_once(
                f"--resume: skipping {listed(older)} in {folder}, since "
                f"{next(iter(older.values()))} was saved later"
            )
        return [name for name in found if name not in older]

    resuming = _resuming(team, trainer, folder)
    if path := resuming.newest(this_calls):
        return Rerun(_take(team, resuming, path, folder), is_over=False)
    team.say_once(f"--resume: {folder} holds no checkpoint of this training yet")
    return None


def _take(team: Group, resuming: Resume, path: Path, folder: str) -> str:
    answers.clear()
    _fetch_best(team, resuming, path)
    team.say_once(f"resuming from {path}", topic=_topic(path))
    return session.as_given(path, folder)


def _topic(path: Path) -> str:
    return f"resume {path.name} {os.environ.get(variables.ATTEMPT)} {shm.own().call}"


def _wish(asked: Any, output_dir: str) -> list[Any] | None:
    """Folder, name, whether the script chose that name itself, and whether it is `output_dir`."""
    if asked is None or asked is False:
        return None
    if asked is True:
        return [absolute(output_dir), None, False, True]
    path = absolute(asked)
    folder, name = os.path.split(path)
    return [
        folder,
        name,
        path not in answers,
        folder == absolute(output_dir),
    ]


def _reconcile(wishes: dict[int, Any]) -> list[Any] | None:
    """The folder, the name or None for the newest, and whether the folder is `output_dir`."""
    if not wishes:
        return None
    # A script may find the checkpoint on one rank and send its path to the others.
    found = {name for _, name, chosen, _ in wishes.values() if not chosen}
    named = {name: r for r, (_, name, chosen, _) in wishes.items() if chosen and name not in found}
    if len(named) > 1:
        (one, first), (other, second) = list(named.items())[:2]
        raise CheckpointError(
            f"rank {first} is told to resume from {one}, and rank {second} from {other}. Name the "
            "same checkpoint on all ranks, or pass resume_from_checkpoint=True."
        )
    speaker = next(iter(named.values())) if named else min(wishes)
    return [wishes[speaker][0], next(iter(named), None), wishes[speaker][3]]


def _choose(team: Group, trainer: Any, asked: Any) -> Any:
    args = trainer.args
    wish = _wish(asked, args.output_dir)
    answers.clear()  # After this training, the same path is no longer the newest.
    with collective_errors(team, "cannot resume", Path(args.output_dir)):
        agreed = team.exchange("start training", wish, _reconcile)
    if agreed is None:
        return asked
    folder, name, in_output_dir = agreed
    if wish:
        folder = wish[0]
    elif in_output_dir:
        folder = args.output_dir
    if absolute(args.output_dir) == folder:
        folder = args.output_dir  # Keep the script's spelling.
    resuming = _resuming(team, trainer, folder)
    if not resuming.place.known:  # Rank 0's view says nothing of the other nodes' files.
        return asked
    older: dict[str, str] = {}

    def highest_first(found: dict[str, Origin | None]) -> list[str]:
        older.update(_outdated(resuming.folder, found))
        return list(found)

    path = resuming.named(name) if name else resuming.newest(highest_first)
    if path is None:
        return asked if asked is True else None  # For True, upstream says that there is none.
    _fetch_best(team, resuming, path)
    if not name:
        team.say_once(f"resuming from {path}", topic=_topic(path))
    if path.name in older:
        warn(
            f"{path} has the highest step, but is left from an older training: "
            f"{older[path.name]} was saved later. To resume that one, name it or use --resume."
        )
    unchanged = wish and wish[1] and absolute(path) == os.path.join(*wish[:2])
    return asked if unchanged else session.as_given(path, folder)


def _fetch_best(team: Group, resuming: Resume, path: Path) -> None:
    """`load_best_model_at_end` reads it on every rank."""

    def best(_: object) -> str | None:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            name = Path(
                validate.read_json(path / "trainer_state.json")["best_model_checkpoint"]
            ).name
            return name if layouts.step_of(name, layouts.TRAINER) is not None else None
        return None

    if resuming.place.sites > 1 and (name := team.exchange("find the best", None, best)):
        resuming.also(name)


# Handed to `train`, such a path means "the newest".
answers: set[str] = set()


def find_usable(module: Any) -> None:
    """`transformers.trainer` and scripts import the function after this has replaced it."""

    @wraps(module, "get_last_checkpoint")
    def _last(original: Wrapper, folder: Any) -> str | None:
        fs.refresh(Path(folder))
        original(folder)  # For its errors.
        name = _newest_here(Path(folder))
        if name is None:
            return None
        answers.add(absolute(os.path.join(folder, name)))
        return os.path.join(folder, name)


def _newest_here(folder: Path) -> str | None:
    """Scripts call this on one rank, so it looks at this node's disk alone."""
    job = None if context.is_worker() else current_job()
    groups = None
    if any(name.startswith(files.OURS) for name in os.listdir(folder)):
        if job:
            groups = storage_groups.measure(job, folder)
            group = groups.of_node[job.config.node] if groups else 0
            job.once(f"recover {group} {folder.absolute()}", lambda: _recover(folder))
        else:
            _recover(folder)
    reasons = {}
    for name in validate.candidates(folder, layouts.TRAINER):
        finding = validate.validate_folder(folder / name, layouts.TRAINER)
        if finding.state != validate.TORN:
            break
        reasons[name] = finding
    else:
        name = ""
    if (
        reasons
        and job
        and (groups := groups or storage_groups.measure(job, folder))
        and groups.count > 1
    ):
        return name or next(iter(reasons))  # Other nodes may have the rest: `train` will ask them.
    # A script may want only the weights. If it resumes, `train` refuses such a checkpoint.
    name = name or next((n for n in reasons if reasons[n].pruned or _has_model(folder / n)), "")
    broken = {n: finding.reason for n, finding in reasons.items() if not finding.stub}
    if broken and not name:
        raise resume.none_usable(folder, broken)
    for torn in itertools.takewhile(lambda n: n != name, reasons):
        say_once(resume.skip_warning(folder / torn, reasons[torn]))
    return name or None


def _recover(folder: Path) -> None:
    recovery.recover(folder)
    # The example scripts refuse a folder that holds no checkpoint and is not empty.
    if not validate.candidates(folder, layouts.TRAINER):
        recovery.clear_old(folder)
        for root in recovery.leftovers(folder):
            say(f"{root} is an unfinished save. If no job is writing it, it can be deleted.")


def _has_model(checkpoint: Path) -> bool:
    """A script's own loop may keep `save_pretrained`'s folders under Trainer's names."""
    holding = validate.scan(checkpoint)
    return not holding.manifest and not holding.bad and any(map(layouts.is_weights, holding.good))
