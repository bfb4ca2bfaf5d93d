"""The `resume` guard for `get_last_checkpoint`.

Upstream, in every version, answers with the highest-numbered folder, whole or not.
"""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import disk, names, recovery, resume, storage, survey
from launch_safe.coordination import job as jobs
from launch_safe.guards import rank
from launch_safe.guards.patching import Wrapper, wraps
from launch_safe.messages import say
from launch_safe.paths import absolute

# Handed to `train`, such a path means "the newest".
answers: set[str] = set()


def find_usable(module: Any) -> None:
    """`transformers.trainer` and scripts import the function after this has replaced it."""

    @wraps(module, "get_last_checkpoint")
    def _last(original: Wrapper, folder: Any) -> str | None:
        disk.refresh(Path(folder))
        original(folder)  # For its errors.
        name = _newest_here(Path(folder))
        if name is None:
            return None
        answers.add(absolute(os.path.join(folder, name)))
        return os.path.join(folder, name)


def _newest_here(folder: Path) -> str | None:
    """Scripts call this on one rank, so it looks at this node's disk alone."""
    job = None if rank.is_worker() else jobs.current()
    groups = None
    if any(name.startswith(names.OURS) for name in os.listdir(folder)):
        if job:
            groups = storage.ask(job, folder)
            group = groups.of_node[job.ticket.node] if groups else 0
            job.once(f"recover {group} {folder.absolute()}", lambda: _recover(folder))
        else:
            _recover(folder)
    reasons = {}
    for name in survey.candidates(folder, names.TRAINER):
        finding = survey.judge_folder(folder / name, names.TRAINER)
        if finding.state != survey.TORN:
            break
        reasons[name] = finding
    else:
        name = ""
    if reasons and job and (groups := groups or storage.ask(job, folder)) and groups.count > 1:
        return name or next(iter(reasons))  # Other nodes may have the rest: `train` will ask them.
    # A script may want only the weights. If it resumes, `train` refuses such a checkpoint.
    name = name or next((n for n in reasons if reasons[n].pruned or _has_model(folder / n)), "")
    broken = {n: finding.reason for n, finding in reasons.items() if not finding.stub}
    if broken and not name:
        raise resume.none_usable(folder, broken)
    for torn in itertools.takewhile(lambda n: n != name, reasons):
        rank.say_once(resume.passing_over(folder / torn, reasons[torn]))
    return name or None


def _recover(folder: Path) -> None:
    recovery.recover(folder)
    # The example scripts refuse a folder that holds no checkpoint and is not empty.
    if not survey.candidates(folder, names.TRAINER):
        recovery.clear_old(folder)
        for root in recovery.leftovers(folder):
            say(f"{root} is an unfinished save. If no job is writing it, it can be deleted.")


def _has_model(checkpoint: Path) -> bool:
    """A script's own loop may keep `save_pretrained`'s folders under Trainer's names."""
    holding = survey.examine(checkpoint)
    return not holding.manifest and not holding.bad and any(map(names.is_weights, holding.good))
