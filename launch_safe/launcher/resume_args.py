"""Chooses the words that make a hand-written loop resume by its own option. Runs on the lead."""

from __future__ import annotations

import ast
import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from launch_safe.checkpoint import layouts, loop_checkpoints, manifest, validate
from launch_safe.checkpoint.resume import skip_warning
from launch_safe.launcher.command import Command
from launch_safe.protocol.config import LoopHistory
from launch_safe.protocol.rendezvous import RunIdentity
from launch_safe.protocol.resume_words import PLACEHOLDER
from launch_safe.runs import state_folder
from launch_safe.runs.history import History, read_history
from launch_safe.util import fs
from launch_safe.util.messages import say, warn
from launch_safe.util.paths import absolute

_USUAL = "--resume_from_checkpoint"
_MOST_RUNS, _FIRST_PLAN = 100, 1 << 16  # The latter is in bytes.
_NEEDED_GUARDS = {"loop", "checkpoint", "resume"}
# The options, with dashes or as Hydra spells them, by which scripts name their output folder.
_OUTPUT = re.compile(
    r"-o|(--)?out(put)?|(--)?(out(put)?|save)[-_]?path"
    r"|(--)?(out(put)?|save|project|work|run|exp|ckpt|checkpoints?)[-_]?(dir|folder)"
)


def words_for(command: Command) -> tuple[str, ...] | None:
    """Return the words that resume this script; None if they are unknown."""
    options, script = command.options, command.script[0]
    if not _NEEDED_GUARDS.issubset(options.guards):
        return None
    path = Path(script.replace(".", "/") + ".py" if command.args.module else script)
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
        source = path.read_bytes() if path.is_file() and not command.args.no_python else b""
        if options.resume_args is None and has_usual_option(source):
            return _USUAL, PLACEHOLDER
        flags = (word.partition("=")[0] for word in options.resume_args or () if word[:2] == "--")
        unknown = [flag for flag in flags if os.fsencode(flag) not in source]
        if unknown and b".add_argument(" in source:
            warn(
                f"--resume-args has {unknown[0]}, which is not in {script}. Check that it takes it."
            )
    return options.resume_args


def has_usual_option(source: bytes) -> bool:
    """Recognize the examples of diffusers and transformers, without running the script."""
    if _USUAL.encode() not in source or b".load_state(" not in source:
        return False
    calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    return any(
        any(getattr(argument, "value", None) == _USUAL for argument in call.args)
        and not any(_takes_no_path(keyword) for keyword in call.keywords)
        for call in calls
        if getattr(call.func, "attr", None) == "add_argument"
    )


def _takes_no_path(keyword: ast.keyword) -> bool:
    if keyword.arg == "type":
        return not ast.unparse(keyword.value).endswith(("str", "Path"))
    return keyword.arg in ("action", "choices")


def named_folders(arguments: Sequence[str]) -> Iterator[tuple[Path, bool]]:
    """Yield each argument that is a folder, and whether its option makes it the output folder."""
    for before, word in zip(["", *arguments], arguments):
        option, equals, value = word.partition("=")
        for name, text in ((before, word), *[(option, value)] * bool(equals)):
            if os.path.isdir(text):
                yield Path(absolute(text)), bool(_OUTPUT.fullmatch(name))


class Search:
    """Looks for the checkpoint that one attempt goes on from."""

    def __init__(self, command: Command, run: RunIdentity, history: History) -> None:
        self._command, self._run, self._history = command, run, history
        self._recorded = [Path(commit.path) for commit in history.loop_commits]

    def find(self, is_later: bool, nodes: int) -> LoopHistory:
        """`is_later`: the run has had an attempt. `nodes`: how many the job has."""
        history, resume = self._history, self._command.options.resume
        last = history.loop_commits[-1] if history.loop_commits else None
        is_wanted = resume or (is_later and (last or self._run.resume_words is not None))
        found, has_own = self._newest(resume) if is_wanted else (None, False)
        if last and not found and not has_own and nodes > 1:
            # It may be on another node's disk, and `load_state` fetches it.
            found = Path(last.path)
        lost = last.path if last and not found else None
        return LoopHistory(str(found) if found else None, lost, history.finished)

    def _folders_of_earlier_run(self) -> list[Path]:
        """Return where this command last saved, since a script may name its folder by itself."""
        for run in state_folder.launched(None, self._command.options.state_dir)[:_MOST_RUNS]:
            record = run / state_folder.FILE
            with contextlib.suppress(OSError):
                is_alike = self._run.launch.shape.encode() in fs.read_head(record, _FIRST_PLAN)
                if is_alike and (commits := read_history(run).loop_commits):
                    return [Path(commit.path).parent for commit in commits]
        return []

    def _newest(self, of_any_run: bool) -> tuple[Path | None, bool]:
        """Return the last commit that is whole, and whether this node has any of the run's."""
        named = list(named_folders(self._command.script[1:]))
        outputs = {folder for folder, is_output in named if is_output}
        homes = {Path.cwd(), *(folder for folder, _ in named), *(p.parent for p in self._recorded)}
        if of_any_run:
            homes.update(self._folders_of_earlier_run())
        loop_checkpoints.recover(homes | {folder.parent for folder in outputs})
        own: dict[Path, float] = {}
        others: dict[Path, float] = {}
        launch = self._run.launch
        for home in homes:
            for path in loop_checkpoints.around(home):
                record = manifest.peek(path)
                loop = record.loop if record else None
                if record and record.run == self._run.run:
                    if record.time >= launch.since and (not loop or loop.step):
                        own[path] = record.time
                elif of_any_run and (home in outputs or (loop and loop.shape == launch.shape)):
                    others[path] = loop_checkpoints.saved_at(path, record)
        times = own or others
        # The usual scripts take the step from the folder's name.
        reads_name = self._command.options.resume_args is None
        order = {
            path: (reads_name and path.name[-1:].isdigit(), times[path], path) for path in times
        }
        for path in sorted(order, key=order.__getitem__, reverse=True):
            found = validate.validate_folder(path, layouts.STATE)
            if not found.is_torn:
                return path, bool(own)
            say(skip_warning(path, found))
        return None, bool(own)
