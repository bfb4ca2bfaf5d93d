"""Saves a checkpoint so that it is whole or absent, across all ranks and storage groups.

1. Each group's writer locks the folder, clears dead staging and makes a new one.
2. Upstream writes into it, on all ranks.
3. Each node fsyncs its files and reports their sizes.
4. Each writer checks the files' structure, fetches what its group lacks, exchanges copies of
   shards, and adds the manifest.
5. When all have, each gives its copy the real name.
6. Every node sees that name before any rank continues.

An error before step 5 leaves nothing under a real name. `staging.py` covers a crash within it.

Step 1 is the save's *begin*, and steps 3 to 6 *finalize* it. In a background save, the ranks hand
it over during step 2, and their writer processes carry on from there.

A mount that deletes nothing could never be rid of a staging. There, upstream writes in place.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from launch_safe.checkpoint import (
    dir_lock,
    fence,
    files,
    layouts,
    manifest,
    retention,
    staging,
    transfer,
    validate,
)
from launch_safe.checkpoint.errors import CheckpointError, collective_errors
from launch_safe.checkpoint.layouts.base import Role
from launch_safe.checkpoint.shard_copies import ShardCopies
from launch_safe.checkpoint.staging import Mode, PrepareRecord, Staging
from launch_safe.checkpoint.storage_groups import Location
from launch_safe.distributed.group import Group
from launch_safe.protocol import checkpoint as steps
from launch_safe.protocol import events
from launch_safe.protocol.checkpoint import (
    Cleanup,
    CommitPlan,
    Entry,
    Manifest,
    PendingSave,
    SaveMetadata,
    SaveStart,
    Sizes,
    StagingFolder,
)
from launch_safe.util import fs
from launch_safe.util.atomic import AtomicWrite
from launch_safe.util.messages import warn
from launch_safe.util.paths import absolute

_last_time: dict[Path, float] = {}  # of the latest commit in each folder


class Save:
    def __init__(
        self,
        group: Group,
        location: Location,
        name: str,
        about: SaveMetadata,
        mode: Mode = Mode.SWAP,
    ) -> None:
        """`name` is relative to the location's folder, and `.` for that folder itself.

        `mode` says what happens to a folder that has the name already. With `ASIDE`, that is
        only for a broken one: a sound one is swapped.
        """
        self.group, self.location, self.about, self._mode = group, location, about, mode
        self.target, self._name = location.folder / name, name
        self._staged_name = os.path.basename(absolute(self.target)) or "root"
        self._layout, self._script_start = (
            layouts.OF_KIND[about.kind],
            psutil.Process().create_time(),
        )
        self._start: SaveStart | None = None
        self._id, self._time, self._is_handed_over = "", 0.0, False
        self._staging: Staging | None = None  # on a writer, until the commit
        self._copies: ShardCopies | None = None  # on a writer

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """Yield the folder to write into, and commit it afterwards. All ranks call it."""
        group, folder = self.group, self.location.folder
        lead_out = " Nothing was committed, and older checkpoints are untouched."
        try:
            with collective_errors(group, f"cannot save {self.target}", folder, lead_out):
                start = self._start = self._start or self._begin()
                yield (staged := self._staged(start))
                group.barrier("write")
                if self._is_handed_over:
                    return
                synced = self._sync(start, staged)
                plan = group.gather_scatter(steps.SYNC_FILES, synced, self._plan, leaders_only=True)
                if plan and self.location.writes:
                    self._complete(staged, plan, synced or {})
                record = self._prepare(start)
            with collective_errors(group, f"cannot commit {self.target}", folder):
                self._commit(record, plan.node.files if plan else {})
        except BaseException:
            if self._staging:
                self._staging.abandon()
            raise

    def hand_over(self) -> PendingSave:
        """Leave the rest to a writer process. All ranks call it, as the last thing in `staged`."""
        assert self._start
        at, when = self.location, self._next_time() if self.group.rank == 0 else 0.0
        if self._staging:
            dir_lock.hand_over(self._staging.root)
        self._staging, self._is_handed_over = None, True
        place = absolute(at.folder), at.writers, at.writes, at.writer_of, self._name
        return PendingSave(*place, self.about, self._mode, self._start, when, self._script_start)

    @classmethod
    def take_over(cls, pending: PendingSave, group: Callable[[], Group]) -> Save:
        """Return the save, for its `staged` to continue. Called in a writer process."""
        location = Location(
            Path(pending.folder), pending.writers, pending.writes, pending.writer_of
        )
        save, start = (
            cls(Group(), location, pending.name, pending.about, Mode(pending.mode)),
            pending.start,
        )
        save._start, save._id, save._time = start, start.id, pending.time
        save._script_start = pending.script_start
        if location.writes:
            save._staging = Staging(save._staged(start).parent)
            with contextlib.suppress(OSError):  # `prepare` fails if the staging has been removed.
                dir_lock.take_over(save._staging.root, pending.about.run)
        save.group = group()  # After the lock, since the store's client takes seconds to import.
        return save

    def event(self, seconds: float, pause: float | None = None) -> events.Commit:
        about, times = self.about, (round(seconds, 3), pause and round(pause, 3))
        step = about.loop.step if about.loop else about.step
        return events.Commit(absolute(self.target), step, about.call, *times)

    def _begin(self) -> SaveStart:
        group, location = self.group, self.location

        def decide(given: dict[int, StagingFolder]) -> dict[int, SaveStart]:
            save_id, listers = secrets.token_hex(8), location.planner(group).listers()
            made = {group.node_of(rank): folder for rank, folder in given.items()}
            return {
                node: SaveStart(save_id, made[writer], node in listers, len(listers) == group.nodes)
                for node, writer in enumerate(location.writer_of)
            }

        own = self._make_staging() if location.writes else None
        start = group.gather_scatter(steps.BEGIN_SAVE, own, decide)
        assert start
        self._id, staged = start.id, self._staged(start)
        if start.staging.name is None:
            staged.mkdir(parents=True, exist_ok=True)
        elif not location.writes:
            root = staged.parent
            # An object store shows no empty folder to other nodes, but this one has the lock file.
            if not root.is_dir() and not fs.wait_for(root, root.is_dir, refreshed=[root]):
                raise CheckpointError(
                    f"{group.name} does not see {root}, which another rank made on the "
                    "file system that they share. Check that this folder is the same on both."
                )
            staged.mkdir(exist_ok=True)
        return start

    def _staged(self, start: SaveStart) -> Path:
        if start.staging.name is None:
            return self.target
        root = self._home(start.staging.inside) / manifest.checked_name(start.staging.name)
        return root / self._staged_name

    def _home(self, inside: bool) -> Path:
        """Return the folder that holds the staging."""
        return self.location.folder if inside else Path(absolute(self.location.folder)).parent

    def _make_staging(self) -> StagingFolder:
        """Lock the folder, clear what dead jobs left, and make the staging. Called on writers."""
        # A checkpoint that is the named folder itself is staged beside it while it is new.
        fs.refresh(self.location.folder)
        inside = self._name != "." or self.location.folder.exists()
        home = self._home(inside)
        home.mkdir(parents=True, exist_ok=True)
        if not files.can_delete(home):
            self.group.say_once(
                f"warning: files in {home} cannot be deleted, so checkpoints are written in place "
                "and a crash can corrupt one. Mountpoint for S3 needs --allow-delete.",
                topic="no deletion",
            )
            return StagingFolder(None, inside)
        if inside:
            dir_lock.acquire(home, self.about.run)
            fence.put_up(home)
        # Beside it, other jobs may be saving other checkpoints.
        staging.recover(home, committed=() if inside else None)
        staging.clear_old(home)
        if inside and self._name == ".":
            staging.recover(self._home(False))
        self._staging = Staging.new(home)
        self._staging.create(self._staged_name, self.about.run)
        return StagingFolder(self._staging.root.name, inside)

    def _sync(self, start: SaveStart, staged: Path) -> Sizes | None:
        """Fsync what this node's ranks may have written, and on a writer all. Return the sizes."""
        group, location, told = self.group, self.location, None
        names = list(files.walk(staged)) if group.leads_node and start.lists else None
        if not start.all_list:
            told = group.gather_scatter(
                steps.LIST_FILES, names, lambda all_: location.planner(group).plan_syncs(all_), True
            )
        if not group.leads_node:
            return None
        if told and names is None:
            if told.whole_mount:
                fs.sync_mount(staged)
            names = [name for name in told.files if fs.size(staged / name) is not None]
        else:
            ranks = layouts.writers(list(files.walk(staged)) if names is None else names)
            names = [n for n in ranks if location.writes or group.is_on_this_node(ranks[n])]
        fs.fsync_all(staged, names)
        return {name: fs.size(staged / name) or 0 for name in names}

    def _next_time(self) -> float:
        """Choose a time after every commit in the folder. Called on rank 0."""
        folder = self.target if self._name == "." else self.target.parent
        if folder not in _last_time:
            others = validate.candidates(folder, self._layout)
            records = [manifest.peek(self.target), *(manifest.peek(folder / n) for n in others)]
            _last_time[folder] = max((record.time for record in records if record), default=0)
        _last_time[folder] = round(max(time.time(), _last_time[folder] + 0.001), 3)
        return _last_time[folder]

    def _plan(self, reports: dict[int, Sizes]) -> dict[int, CommitPlan]:
        """Plan the copies. Called on rank 0."""
        now, planner = self._time or self._next_time(), self.location.planner(self.group)
        plans = planner.plan(planner.by_writer(reports), self.about.shard_copies)
        return {node: CommitPlan(plan, now) for node, plan in plans.items()}

    def _complete(self, staged: Path, plan: CommitPlan, synced: Sizes) -> None:
        """Check the group's files, fetch the others, and write the manifest. Called on writers."""
        node, about = plan.node, self.about
        fetched = set(transfer.incoming(self.group.node, node.transfers))
        own = [name for name in node.files if name not in fetched]
        unseen = list(own)

        def sees_all() -> bool:
            unseen[:] = [n for n in unseen if not fs.has_size(staged / n, node.files[n])]
            return not unseen

        if not fs.wait_for(staged, sees_all):
            raise OSError(f"{unseen[0]} does not have the size that its writer reported")
        validate.check_written(staged, own)
        transfer.carry_out(self.group, node.transfers, staged, staged)
        fs.fsync_all(staged, node.files.keys() - synced)
        entries = {name: self._entry(staged / name, size) for name, size in node.files.items()}
        self._copies = ShardCopies(self.group, node)
        for name, size in self._copies.exchange(staged).items():
            entries[name] = replace(self._entry(staged / name, size), copy=True)
        facts = about.kind, about.step, about.ranks, plan.time, about.run, about.call
        record = Manifest(self._id, *facts, {}, training=about.training, loop=about.loop)
        manifest.write(staged / files.MANIFEST, manifest.for_writer(record, node, entries))
        fs.fsync(staged)

    def _entry(self, path: Path, size: int) -> Entry:
        return Entry(size, fs.checksum(path) if self.about.checksums else None)

    def _prepare(self, start: SaveStart) -> PrepareRecord | None:
        """Record that this group's copy is whole, and wait until every group's is."""
        record = None
        if self._staging:
            mode = Mode.SWAP if self._mode is Mode.ASIDE and not self._is_broken() else self._mode
            swaps = mode is Mode.SWAP
            kept = staging.written_for_this_save(self.target, self._script_start) if swaps else []
            target = self._name if start.staging.inside else self._staged_name
            record = PrepareRecord(self._id, self._staged_name, target, mode, kept)
            self._staging.prepare(record)
        if self.location.writers > 1:
            self.group.barrier("copy")
        return record

    def _is_broken(self) -> bool:
        """Return whether a torn checkpoint has the target's name."""
        holds_files = any(not layouts.has_role(n, Role.INCOMPLETE) for n in fs.listing(self.target))
        found = validate.validate_folder(self.target, self._layout)
        return holds_files and found.is_torn and not found.stub

    def _commit(self, record: PrepareRecord | None, expected: Sizes) -> None:
        group = self.group
        if record and self._staging:
            fence.check(self.location.folder, self._staging.discard)
            self._staging.commit(record)
            self._staging = None
            dir_lock.acquire(self.location.folder, self.about.run)
            fence.put_up(self.location.folder)
        group.barrier("commit")
        if group.nodes > self.location.writers:
            if group.leads_node and not self.location.writes:
                manifest.await_visible(self.target, self._id, expected)
            group.barrier("see the commit")

    def clean_up(self, cleanup: Cleanup) -> None:
        """Refresh the manifest and rotate. Called after the commit, on all ranks."""
        if not self.location.writes or fence.is_superseded(self.location.folder):
            return
        try:
            if cleanup.refresh:
                self.refresh()
        except OSError as error:
            warn(f"cannot update the manifest of {self.target}: {error}")
            return
        keep = self.target.name, *cleanup.keep
        retention.rotate(
            self.target.parent, self._layout, cleanup.limit, keep, self.location.folder
        )
        if self._copies:
            self._copies.make_room(self.target, of_any_run=self._name != ".")

    def refresh(self) -> None:
        """Update the manifest to what callbacks have added, changed or removed. For writers."""
        before, path = manifest.peek(self.target), self.target / files.MANIFEST
        if not before or before.id != self._id:
            return
        entries = {name: entry for name, entry in before.files.items() if entry.elsewhere}
        committed, changed = path.stat().st_mtime_ns, []
        for name in files.walk(self.target):
            status, entry = (self.target / name).stat(), before.files.get(name)
            if not entry or entry.size != status.st_size or status.st_mtime_ns > committed:
                changed.append(name)
                entry = self._entry(self.target / name, status.st_size)
            entries[name] = entry
        if entries != before.files:
            fs.fsync_all(self.target, changed)
            # The temporary file is outside, since an upload may be listing the checkpoint now.
            with AtomicWrite(path, fs.move_file, self.location.folder) as temporary:
                manifest.write(Path(temporary), replace(before, files=entries))
            fs.fsync(self.target)
