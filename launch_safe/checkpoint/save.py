"""A save, across all ranks and disks.

1. Each site's writer claims the folder, clears dead staging and makes a new one.
2. Upstream writes into it, on all ranks.
3. Each node flushes its files and reports their sizes.
4. Each writer checks the files' structure, gets what its site lacks, and adds the manifest.
5. When all have, each gives its copy the real name.
6. Every node sees that name before any rank goes on.

An error before step 5 leaves nothing under a real name. `staging.py` covers a crash within it.

A mount that deletes nothing could never be rid of a staging. There, upstream writes in place.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import (
    dir_lock,
    errors,
    files,
    layouts,
    manifest,
    placement,
    recovery,
    staging,
    transfer,
    validate,
)
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.checkpoint.manifest import Entry, Manifest
from launch_safe.checkpoint.staging import PrepareRecord, Staging
from launch_safe.checkpoint.storage_groups import Location
from launch_safe.distributed.group import Group, PerNode
from launch_safe.util import fs
from launch_safe.util.paths import absolute
from launch_safe.util.polling import poll

_last_time: dict[Path, float] = {}


@dataclass(frozen=True)
class SaveMetadata:
    """What the manifest says of a save, beyond its files."""

    kind: str
    step: int | None
    ranks: int
    run: str
    call: int = 0
    checksums: bool = False
    training: dict[str, Any] = field(default_factory=dict)


class Save:
    def __init__(
        self, team: Group, place: Location, name: str, label: SaveMetadata, mode: str = staging.SWAP
    ) -> None:
        """`name` is relative to the place's folder, and `.` for that folder itself.

        `mode` says what happens to a folder that has the name already. With `ASIDE`, that is
        only for a broken one: a sound one is swapped.
        """
        self.team, self.place, self.label, self.mode = team, place, label, mode
        self.target = place.folder / name
        self._name = name
        self._staged_name = os.path.basename(absolute(self.target)) or "root"

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields the folder to write into, and commits it afterwards. All ranks call it."""
        team = self.team
        self._staging: Staging | None = None
        lead_out = " Nothing was committed, and older checkpoints are untouched."
        try:
            with errors.collective_errors(
                team, f"cannot save {self.target}", self.place.folder, lead_out
            ):
                staged = self._begin()
                yield staged
                team.exchange("write")
                order = team.exchange("flush", self._flush(staged), self._distribute)
                intent = self._prepare(staged, order)
            with errors.collective_errors(team, f"cannot commit {self.target}", self.place.folder):
                self._publish(intent, order)
        except BaseException:
            if self._staging and self.place.writes:
                self._staging.abandon()
            raise

    def _begin(self) -> Path:
        team, place = self.team, self.place
        root = self._open_site() if place.writes else None

        def decide(roots: dict[int, Any]) -> PerNode:
            save_id = secrets.token_hex(8)
            of_site = {team.node_of(rank): root for rank, root in roots.items()}
            listers = placement.listers(place.of_node)
            return PerNode(
                {
                    node: [save_id, of_site[site], node in listers, len(listers) == team.nodes]
                    for node, site in enumerate(place.of_node)
                }
            )

        decision = team.exchange("begin", root, decide)
        self._id, (inside, folder_name), self._lists, self._all_list = decision
        if folder_name is None:
            self.target.mkdir(parents=True, exist_ok=True)
            return self.target
        staged = self._home(inside) / manifest.checked_name(folder_name) / self._staged_name
        if not place.writes:
            self._await_staging(staged)
        return staged

    def _await_staging(self, staged: Path) -> None:
        """An object store shows no empty folder to other nodes, but it does show the claim."""

        def visible() -> bool:
            if not staged.parent.is_dir():
                fs.refresh(staged.parent)
            return staged.parent.is_dir()

        if not poll(visible, timeout=fs.LONGEST_LAG):
            raise CheckpointError(
                f"{self.team.name} does not see {staged.parent}, which another rank made on the "
                "disk that they share. Check that this folder is the same on both."
            )
        staged.mkdir(exist_ok=True)

    def _home(self, inside: bool) -> Path:
        """The folder that holds the staging."""
        return self.place.folder if inside else Path(absolute(self.place.folder)).parent

    def _open_site(self) -> list[Any]:
        """Returns whether the staging is inside the folder, and its name; None for no staging."""
        # A checkpoint that is the named folder itself is staged beside it while it is new.
        fs.refresh(self.place.folder)
        inside = self._name != "." or self.place.folder.exists()
        home = self._home(inside)
        home.mkdir(parents=True, exist_ok=True)
        if not files.can_delete(home):
            self.team.say_once(
                f"warning: files in {home} cannot be deleted, so checkpoints are written in place "
                "and a crash can tear one. Mountpoint for S3 needs --allow-delete.",
                topic="no deletion",
            )
            return [inside, None]
        if inside:
            dir_lock.acquire(home, self.label.run)
        # Beside it, other jobs may be saving other checkpoints.
        recovery.recover(home, committed=() if inside else None)
        recovery.clear_old(home)
        if inside and self._name == ".":
            recovery.recover(self._home(False))
        self._staging = Staging(home / files.scratch_name(staging.PURPOSE))
        self._relative_target = self._name if inside else self._staged_name
        self._staging.create(self._staged_name, self.label.run)
        return [inside, self._staging.root.name]

    def _flush(self, staged: Path) -> dict[str, int] | None:
        self._flushed = self._files_of_node(staged)
        if not self.team.leads_node:
            return None
        fs.fsync_all(staged, self._flushed)
        return {name: fs.size(staged / name) or 0 for name in self._flushed}

    def _files_of_node(self, staged: Path) -> list[str]:
        """On a node's leader: those that its ranks may have written, and on a writer all."""
        team = self.team
        listed = list(files.walk(staged)) if team.leads_node and self._lists else None
        told = None if self._all_list else team.exchange("list the files", listed, self._share_out)
        if not team.leads_node:
            return []
        if told and listed is None:
            expected, there_are_more = told
            if there_are_more:
                fs.sync_mount(staged)
            return [name for name in expected if fs.size(staged / name) is not None]
        ranks = layouts.writers(list(files.walk(staged)) if listed is None else listed)
        return [name for name in ranks if self.place.writes or team.is_on_this_node(ranks[name])]

    def _share_out(self, listings: dict[int, Any]) -> PerNode:
        site_of = self.place.of_node
        listed: dict[int, placement.Sizes] = {site: {} for site in site_of}
        for rank, names in listings.items():
            listed[site_of[self.team.node_of(rank)]].update(dict.fromkeys(names, 0))
        return PerNode(placement.flushes(self.team, site_of, listed), leaders_only=True)

    def _prepare(self, staged: Path, order: Any) -> PrepareRecord | None:
        team, place = self.team, self.place
        intent = None
        if place.writes:
            self._await_files(staged, order["own"])
            validate.check_written(staged, order["own"])
            transfer.carry_out(team, place.site, order["transfers"], staged, staged, False)
            fs.fsync_all(staged, order["files"].keys() - self._flushed)
            manifest.write(staged / files.MANIFEST, self._manifest(staged, order))
            fs.fsync(staged)
        if self._staging:
            mode = self._mode()
            kept = staging.written_for_this_save(self.target) if mode == staging.SWAP else []
            intent = PrepareRecord(self._id, self._staged_name, self._relative_target, mode, kept)
            self._staging.prepare(intent)
        if place.sites > 1:
            team.exchange("copy")
        return intent

    def _distribute(self, reports: dict[int, Any]) -> PerNode:
        """On rank 0: what each site holds and must still get, and what its other nodes will see."""
        site_of = self.place.of_node
        held: dict[int, dict[str, int]] = {site: {} for site in site_of}
        for rank, sizes in reports.items():
            files = held[site_of[self.team.node_of(rank)]]
            for name, size in sizes.items():
                files[name] = max(size, files.get(name, 0))  # A stale view shows too little.
        own = {site: dict(files) for site, files in held.items()}
        copies = placement.Copies(self.team, site_of, held)
        now = self._next_time()
        for_writers = {
            site: {
                "own": own[site],
                "files": files,
                "elsewhere": copies.elsewhere(site),
                "transfers": copies.orders[site],
                "time": now,
            }
            for site, files in held.items()
        }
        views = placement.views(self.team, site_of, held)
        for_others = {node: {"view": view} for node, view in views.items()}
        return PerNode({**for_writers, **for_others}, leaders_only=True)

    def _next_time(self) -> float:
        folder = self.target if self._name == "." else self.target.parent
        if folder not in _last_time:
            others = validate.candidates(folder, self.label.kind)
            records = [manifest.peek(self.target), *(manifest.peek(folder / n) for n in others)]
            _last_time[folder] = max((record.time for record in records if record), default=0)
        _last_time[folder] = round(max(time.time(), _last_time[folder] + 0.001), 3)
        return _last_time[folder]

    def _await_files(self, staged: Path, sizes: dict[str, int]) -> None:
        waiting = dict(sizes)

        def all_seen() -> bool:
            for name in [name for name in waiting if fs.has_size(staged / name, waiting[name])]:
                del waiting[name]
            return not waiting

        if not poll(all_seen, timeout=fs.LONGEST_LAG):
            raise OSError(f"{next(iter(waiting))} does not have the size that its writer reported")

    def _manifest(self, staged: Path, order: dict[str, Any]) -> Manifest:
        label, (listed, unlisted) = self.label, order["elsewhere"]
        files = {name: Entry(size, elsewhere=True) for name, size in listed.items()}
        for name, size in order["files"].items():
            files[name] = Entry(size, fs.checksum(staged / name) if label.checksums else None)
        return Manifest(
            self._id,
            label.kind,
            label.step,
            label.ranks,
            order["time"],
            label.run,
            label.call,
            files,
            training=label.training,
            **unlisted,
        )

    def _mode(self) -> str:
        if self.mode != staging.ASIDE:
            return self.mode
        holds_files = any(name != layouts.JIT_SENTINEL for name in fs.listing(self.target))
        finding = validate.validate_folder(self.target, self.label.kind)
        broken = holds_files and finding.state == validate.TORN and not finding.stub
        return staging.ASIDE if broken else staging.SWAP

    def _publish(self, intent: PrepareRecord | None, order: Any) -> None:
        team = self.team
        if intent and self._staging:
            self._staging.commit(intent)
            self._staging = None
            dir_lock.acquire(self.place.folder, self.label.run)
        team.exchange("commit")
        if team.nodes > self.place.sites:
            if team.leads_node and not self.place.writes:
                manifest.await_visible(self.target, self._id, order["view"])
            team.exchange("see the commit")

    def refresh(self) -> None:
        """On a writer: take into the manifest what callbacks have added, changed or removed."""
        before = manifest.peek(self.target)
        if not before or before.id != self._id:
            return
        entries = {name: entry for name, entry in before.files.items() if entry.elsewhere}
        committed = (self.target / files.MANIFEST).stat().st_mtime_ns
        changed = []
        for name in files.walk(self.target):
            status, entry = (self.target / name).stat(), before.files.get(name)
            if not entry or entry.size != status.st_size or status.st_mtime_ns > committed:
                changed.append(name)
                checksum = fs.checksum(self.target / name) if self.label.checksums else None
                entry = Entry(status.st_size, checksum)
            entries[name] = entry
        if entries != before.files:
            fs.fsync_all(self.target, changed)
            # Drafted outside, since an upload of the checkpoint may be listing it right now.
            draft = self.place.folder / files.scratch_name(files.TRASH)
            manifest.write(draft, replace(before, files=entries))
            fs.move_file(draft, self.target / files.MANIFEST)
            fs.fsync(self.target)
