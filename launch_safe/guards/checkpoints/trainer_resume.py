"""The `resume` guard for Trainer.

Upstream, in every version, lets each rank take the highest-numbered folder on its own disk
without a look inside, and goes on in silence if the optimizer or the random state is missing.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from launch_safe import variables
from launch_safe.checkpoint import formats, names, places
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.checkpoint.resume import Origin, Resume
from launch_safe.checkpoint.together import one_error
from launch_safe.coordination import board, brief
from launch_safe.coordination.team import Team
from launch_safe.guards.checkpoints import calls, last_checkpoint, saving, trainer_rerun
from launch_safe.guards.flag import node_flag
from launch_safe.guards.patching import Wrapper, bind, wraps
from launch_safe.messages import warn
from launch_safe.paths import absolute

_trained_in: set[str] = set()


def agree_on_resume(module: Any) -> None:
    trainer_rerun.install(module)

    @wraps(module.Trainer, "train")
    def _train(original: Wrapper, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, trainer, *args, **kwargs)
        team = saving.team_for(trainer.args.world_size, "resume")
        if not team:
            return original(*call.args, **call.kwargs)
        asked, trial = call.arguments["resume_from_checkpoint"], call.arguments["trial"]
        with saving.numbered(trainer):
            with board.phase(board.LOADING):
                own = None
                if trial is None:
                    own = _own_newest(team, trainer) or _folders_newest(team, trainer)
                path = own.path if own else _choose(team, trainer, asked)
            call.arguments["resume_from_checkpoint"] = path
            with trainer_rerun.recorded(trainer, board.own().call, path, own):
                return original(*call.args, **call.kwargs)


def _resuming(team: Team, trainer: Any, folder: str) -> Resume:
    place = places.agree(team, folder, node_flag.asked_for(trainer.args))
    return Resume(team, place, saving.needs(names.TRAINER, team.size, trainer.accelerator))


def _own_newest(team: Team, trainer: Any) -> trainer_rerun.Rerun | None:
    """After a restart or a requeue: where this call of this run had got to."""
    if not brief.is_later_attempt():
        return None
    output_dir, counted = trainer.args.output_dir, board.own().call
    known = team.exchange(
        "recall", None, lambda _: calls.recall(counted, output_dir, calls.mark(trainer))
    )
    saving.renumber(trainer, known["number"])

    def ours(found: dict[str, Origin | None]) -> list[str]:
        return [
            name
            for name, origin in found.items()
            if origin and (origin.run, origin.call) == (saving.run_id(), known["number"])
            if origin.has_optimizer and origin.time >= known["since"]
        ]

    for folder in () if known.get("anew") else (output_dir, *known["elsewhere"]):
        resuming = _resuming(team, trainer, folder)
        if path := resuming.newest(ours):
            is_over = names.step_of(path.name, names.TRAINER) == known["ended"]
            return trainer_rerun.Rerun(_take(team, resuming, path, folder), is_over)
    if known["saved"] is not None and team.rank == 0:
        warn(
            f"an earlier attempt saved step {known['saved']} in {known['folder']}, but this one "
            "finds no such checkpoint with an optimizer's state. It starts as the first did."
        )
    return None


def _folders_newest(team: Team, trainer: Any) -> trainer_rerun.Rerun | None:
    """With `--resume`, it comes before what the script names."""
    if not brief.current().resume:
        return None
    folder, number = trainer.args.output_dir, board.own().call
    is_shared = absolute(folder) in _trained_in
    _trained_in.add(absolute(folder))

    def this_calls(found: dict[str, Origin | None]) -> list[str]:
        """Where several trainings of one script share the folder, each has its own."""
        numbers = {origin.call for origin in found.values() if origin}
        if not is_shared and (len(numbers) < 2 or number not in numbers):
            return list(found)
        return [name for name, origin in found.items() if origin and origin.call == number]

    resuming = _resuming(team, trainer, folder)
    if path := resuming.newest(this_calls):
        return trainer_rerun.Rerun(_take(team, resuming, path, folder), is_over=False)
    team.say_once(f"--resume: {folder} holds no checkpoint of this training yet")
    return None


def _take(team: Team, resuming: Resume, path: Path, folder: str) -> str:
    last_checkpoint.answers.clear()
    _fetch_best(team, resuming, path)
    team.say_once(f"resuming from {path}", topic=_topic(path))
    return saving.as_given(path, folder)


def _topic(path: Path) -> str:
    return f"resume {path.name} {os.environ.get(variables.ATTEMPT)} {board.own().call}"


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
        path not in last_checkpoint.answers,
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


def _choose(team: Team, trainer: Any, asked: Any) -> Any:
    args = trainer.args
    wish = _wish(asked, args.output_dir)
    last_checkpoint.answers.clear()  # After this training, the same path is no longer the newest.
    with one_error(team, "cannot resume", Path(args.output_dir)):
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
    path = resuming.named(name) if name else resuming.newest()
    if path is None:
        return asked if asked is True else None  # For True, upstream says that there is none.
    _fetch_best(team, resuming, path)
    if not name:
        team.say_once(f"resuming from {path}", topic=_topic(path))
    unchanged = wish and wish[1] and absolute(path) == os.path.join(*wish[:2])
    return asked if unchanged else saving.as_given(path, folder)


def _fetch_best(team: Team, resuming: Resume, path: Path) -> None:
    """`load_best_model_at_end` reads it on every rank."""

    def best(_: object) -> str | None:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            name = Path(
                formats.read_json(path / "trainer_state.json")["best_model_checkpoint"]
            ).name
            return name if names.step_of(name, names.TRAINER) is not None else None
        return None

    if resuming.place.sites > 1 and (name := team.exchange("find the best", None, best)):
        resuming.also(name)
