"""Deletes the checkpoints that the user's limit asks for, the earliest commit first.

A broken checkpoint is neither counted nor deleted. One whose optimizer state was only removed,
as scripts do to save room, takes no sound one's place, but goes when it is past the limit.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from launch_safe.checkpoint import files, validate
from launch_safe.checkpoint.layouts.base import Layout
from launch_safe.util.messages import warn
from launch_safe.util.paths import absolute

# Upstream takes folder times that lie closer than this to be those of a copy, and goes by step.
_SAME_TIME = 1.0
# Callbacks prune the checkpoints before the newest, so these are examined again at each save.
_RECENT = 3


class _Seen(NamedTuple):
    time: float  # of its commit, or else of its folder
    committed: bool
    pruned: bool


# What this process has found in each folder. None stands for a broken checkpoint.
_known: dict[tuple[Path, Layout], dict[str, _Seen | None]] = {}


def _examine(checkpoint: Path, layout: Layout) -> _Seen | None:
    copy = validate.scan(checkpoint, formats_too=False)
    found, record = validate.validate_copies([copy], layout), copy.manifest
    if found.is_torn and not found.pruned:
        return None
    return _Seen(record.time if record else checkpoint.stat().st_mtime, bool(record), found.pruned)


def _by_age(known: Mapping[str, _Seen | None], layout: Layout) -> dict[str, bool]:
    """Map each usable checkpoint to whether it is pruned, the oldest first."""
    usable = {name: seen for name, seen in known.items() if seen}
    times = {name: seen.time for name, seen in usable.items()}
    modified = {name: seen.time for name, seen in usable.items() if not seen.committed}
    if modified and max(modified.values()) - min(modified.values()) < _SAME_TIME:
        times.update(dict.fromkeys(modified, min(modified.values())))
    order = sorted(times, key=lambda name: (times[name], layout.step_of(name)))
    return {name: usable[name].pruned for name in order}


def _past_limit(pruned: dict[str, bool], limit: int, keep: Collection[str]) -> list[str]:
    sound = [name for name in pruned if not pruned[name]]
    surplus = [name for name in sound if name not in keep][: max(len(sound) - limit, 0)]
    return surplus + [name for name in list(pruned)[:-limit] if pruned[name] and name not in keep]


def _choose(
    folder: Path, layout: Layout, present: list[str], limit: int, keep: Collection[str]
) -> list[str]:
    """Examine only the new and the recent checkpoints, and each one that is about to go."""
    before = _known.get((Path(absolute(folder)), layout), {})
    known = {name: before[name] for name in present if name in before}
    _known[Path(absolute(folder)), layout] = known
    due = {name for name in present if name not in known or name in keep}
    due.update(list(_by_age(known, layout))[-_RECENT:])
    examined: set[str] = set()
    while True:
        known.update({name: _examine(folder / name, layout) for name in due})
        examined |= due
        chosen = _past_limit(_by_age(known, layout), limit, keep)
        if not (due := set(chosen) - examined):
            return chosen


def rotate(
    folder: Path, layout: Layout, limit: int | None, keep: Collection[str], scratch: Path
) -> None:
    """Delete those past the limit, except `keep`. `scratch` is a locked folder on that mount."""
    if not limit or limit <= 0 or len(present := validate.candidates(folder, layout)) <= limit:
        return
    try:
        for name in _choose(folder, layout, present, limit, keep):
            if not (folder / name).is_symlink():  # Upstream leaves those too.
                files.delete(folder / name, scratch)
    except OSError as error:
        warn(f"cannot delete an old checkpoint in {folder}: {error}")
