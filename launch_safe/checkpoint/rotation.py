"""Deletes the checkpoints that the user's limit asks for, the earliest commit first.

A broken checkpoint is neither counted nor deleted.
"""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from launch_safe.checkpoint import disk, names, survey
from launch_safe.messages import warn

# Upstream takes folder times that lie closer than this to be those of a copy, and goes by step.
_SAME_TIME = 1.0


def _usable_by_age(folder: Path, kind: str) -> list[str]:
    committed, modified = {}, {}
    for name in survey.candidates(folder, kind):
        holding = survey.examine(folder / name, formats_too=False)
        if survey.judge([holding], kind).state == survey.TORN:
            continue
        if holding.manifest:
            committed[name] = holding.manifest.time
        else:
            modified[name] = (folder / name).stat().st_mtime
    if modified and max(modified.values()) - min(modified.values()) < _SAME_TIME:
        modified = dict.fromkeys(modified, min(modified.values()))
    times = {**modified, **committed}
    return sorted(times, key=lambda name: (times[name], names.step_of(name, kind)))


def rotate(
    folder: Path, kind: str, limit: int | None, keep: Collection[str], scratch: Path
) -> None:
    """`keep`: names that stay whatever the limit. `scratch`: a claimed folder on the same disk."""
    if not limit or limit <= 0 or len(survey.candidates(folder, kind)) <= limit:
        return
    try:
        usable = _usable_by_age(folder, kind)
        spare = [name for name in usable if name not in keep]
        for name in spare[: max(len(usable) - limit, 0)]:
            if not (folder / name).is_symlink():  # Upstream leaves those too.
                disk.delete(folder / name, scratch)
    except OSError as error:
        warn(f"cannot delete an old checkpoint in {folder}: {error}")
