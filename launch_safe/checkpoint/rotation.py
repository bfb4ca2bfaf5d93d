"""Deletes the checkpoints that the user's limit asks for, the earliest commit first.

A broken checkpoint is neither counted nor deleted. One whose optimizer state was only removed,
as scripts do to save room, takes no sound one's place, but goes when it is past the limit.
"""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from launch_safe.checkpoint import disk, names, survey
from launch_safe.messages import warn

# Upstream takes folder times that lie closer than this to be those of a copy, and goes by step.
_SAME_TIME = 1.0


def _by_age(folder: Path, kind: str) -> dict[str, bool]:
    """Whether each is pruned, the oldest first."""
    committed, modified, pruned = {}, {}, {}
    for name in survey.candidates(folder, kind):
        holding = survey.examine(folder / name, formats_too=False)
        finding = survey.judge([holding], kind)
        if finding.state == survey.TORN and not finding.pruned:
            continue
        pruned[name] = finding.pruned
        if holding.manifest:
            committed[name] = holding.manifest.time
        else:
            modified[name] = (folder / name).stat().st_mtime
    if modified and max(modified.values()) - min(modified.values()) < _SAME_TIME:
        modified = dict.fromkeys(modified, min(modified.values()))
    times = {**modified, **committed}
    order = sorted(times, key=lambda name: (times[name], names.step_of(name, kind)))
    return {name: pruned[name] for name in order}


def rotate(
    folder: Path, kind: str, limit: int | None, keep: Collection[str], scratch: Path
) -> None:
    """`keep`: names that stay whatever the limit. `scratch`: a claimed folder on the same disk."""
    if not limit or limit <= 0 or len(survey.candidates(folder, kind)) <= limit:
        return
    try:
        pruned = _by_age(folder, kind)
        sound = [name for name in pruned if not pruned[name]]
        doomed = [name for name in sound if name not in keep][: max(len(sound) - limit, 0)]
        doomed += [name for name in list(pruned)[:-limit] if pruned[name] and name not in keep]
        for name in doomed:
            if not (folder / name).is_symlink():  # Upstream leaves those too.
                disk.delete(folder / name, scratch)
    except OSError as error:
        warn(f"cannot delete an old checkpoint in {folder}: {error}")
