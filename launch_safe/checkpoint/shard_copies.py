"""Keeps copies of other storage groups' shards, so that a checkpoint outlasts a node's disk.

`placement.py` plans them. A copy has the shard's own name, so a resume finds it like any file, and
the manifest marks it. Copies must never cost a save its room: a writer takes them only if the next
save would still fit, and deletes those of older checkpoints when it would not.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from launch_safe.checkpoint import files, layouts, manifest, transfer, validate
from launch_safe.checkpoint.layouts.base import Role
from launch_safe.distributed.group import Group
from launch_safe.protocol.checkpoint import Entry, Manifest, NodePlan, Sizes
from launch_safe.util import fs
from launch_safe.util.atomic import AtomicWrite
from launch_safe.util.messages import byte_size, warn
from launch_safe.util.paths import absolute

_GROWTH = 1.05  # of a checkpoint from one save to the next
_AT_RISK = "If the node that saved a shard is lost, so is the checkpoint."


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(folder).free


class ShardCopies:
    """One writer's part in the copies of one save."""

    def __init__(self, group: Group, plan: NodePlan) -> None:
        self._group, self._plan = group, plan
        self._offers = [each.files for each in plan.copies if each.target == group.node]
        self._offered_bytes = sum(size for sizes in self._offers for size in sizes.values())
        self._next_save = int(sum(plan.files.values()) * _GROWTH)  # in bytes, without copies
        self._has_failed = False

    def exchange(self, staged: Path) -> Sizes:
        """Send and receive the copies, and return those that this group now has, fsynced.

        Called once the group has all other files.
        """
        if what := self._plan.uncopied:
            self._group.say_once(
                f"warning: ZeRO's shards are not copied to other nodes, since their {what} "
                f"cannot be. {_AT_RISK} --shard-copies 0 turns this warning off.",
                topic="shards cannot be copied",
            )
        accepted = self._with_room(staged) if self._offers else {}
        error = transfer.offer(self._group, self._plan.copies, staged, accepted)
        if accepted and not error:
            try:
                fs.fsync_all(staged, accepted)
                validate.check_written(staged, accepted)
            except OSError as late:
                error = late
        if not error:
            return accepted
        self._has_failed = True
        for name in accepted:
            (staged / name).unlink(missing_ok=True)
        self._warn_of_no_room(f"writing them failed with {error.strerror or error}")
        return {}

    def _with_room(self, staged: Path) -> Sizes:
        """Choose the offers that fit. A group's shards are of use only together."""
        accepted: Sizes = {}
        free = free_bytes(staged)
        for sizes in self._offers:
            if sum(accepted.values()) + sum(sizes.values()) + self._next_save <= free:
                accepted.update(sizes)
        if self._offered_bytes + self._next_save > free:
            self._warn_of_no_room(
                f"they need {byte_size(self._offered_bytes)}, the next save "
                f"{byte_size(self._next_save)}, and {byte_size(free)} is free"
            )
        return accepted

    def _warn_of_no_room(self, why: str) -> None:
        self._group.say_once(
            f"warning: {os.uname().nodename} has no room for copies of other nodes' ZeRO shards, "
            f"so saves go on without them while that lasts: {why}. {_AT_RISK} Make room, or use "
            "--shard-copies 0.",
            topic="no room for copies",
        )

    def make_room(self, checkpoint: Path, of_any_run: bool) -> None:
        """Delete older checkpoints' copies, the oldest first, until the next save's would fit.

        Called after the commit of `checkpoint` and the rotation. `of_any_run`: this job has locked
        the folder that holds it.
        """
        if not (self._plan.elsewhere or self._plan.unlisted_shards):
            return
        folder = Path(absolute(checkpoint)).parent
        own_ranks = set(layouts.writers(layouts.with_role(self._plan.files, Role.SHARD)).values())

        def is_short() -> bool:
            # A failed write may have met a quota, which the free space does not show. And the next
            # save takes its copies only if the one after it would fit too.
            needed = 2 * self._next_save + self._offered_bytes
            return self._has_failed or free_bytes(folder) < needed

        try:
            for path, record in _older(folder, checkpoint, of_any_run) if is_short() else ():
                if _delete_copies(path, record, own_ranks):
                    self._group.say_once(
                        f"warning: {folder} on {os.uname().nodename} is nearly full, so older "
                        "checkpoints lose their copies of other nodes' ZeRO shards, starting with "
                        f"{path.name}. Its own shards stay.",
                        topic="older copies deleted",
                    )
                if not is_short():
                    return
        except OSError as error:
            warn(f"cannot delete the copies of shards in {folder}: {error}")


def _older(folder: Path, checkpoint: Path, of_any_run: bool) -> list[tuple[Path, Manifest]]:
    """List the earlier checkpoints whose copies are this job's to delete, the oldest first.

    One of another number of ranks is left alone: its conversion reads all shards on each disk.
    """
    if not (newest := manifest.peek(checkpoint)):
        return []
    paths = (folder / name for name in fs.listing(folder) if not name.startswith("_"))
    found = [
        (path, record)
        for path in paths
        if path.is_dir() and not path.is_symlink() and (record := manifest.peek(path))
        if record.id != newest.id and record.time <= newest.time and record.ranks == newest.ranks
        if of_any_run or record.run == newest.run
    ]
    return sorted(found, key=lambda each: each[1].time)


def _delete_copies(checkpoint: Path, record: Manifest, own_ranks: Collection[int | None]) -> bool:
    """Return whether it had any. One stays if its rank has since moved to this storage group."""
    ranks = layouts.writers([name for name, entry in record.files.items() if entry.copy])
    root = Path(os.path.realpath(checkpoint))
    names = [
        name
        for name, rank in ranks.items()
        if rank not in own_ranks and root in Path(os.path.realpath(root / name)).parents
    ]
    if not names:
        return False
    before = checkpoint.stat()
    for name in names:  # First, since the new manifest needs room. A missing copy tears nothing.
        (checkpoint / name).unlink(missing_ok=True)
    gone = {name: Entry(record.files[name].size, elsewhere=True) for name in names}
    with AtomicWrite(checkpoint / files.MANIFEST, fs.move_file, checkpoint.parent) as temporary:
        manifest.write(Path(temporary), replace(record, files={**record.files, **gone}))
    fs.fsync(checkpoint)
    with contextlib.suppress(OSError):  # Upstream's rotation goes by the folders' times.
        os.utime(checkpoint, ns=(before.st_atime_ns, before.st_mtime_ns))
    return True
