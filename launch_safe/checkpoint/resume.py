"""The choice of resume point, across all ranks and disks.

Each site's writer says what it holds. Rank 0 judges the copies together, so a checkpoint is
usable as long as each of its files is sound on some site. Sites then fetch what they lack.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Optional

from launch_safe.checkpoint import (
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
from launch_safe.checkpoint.validate import LocalCopy, Validation
from launch_safe.distributed.group import Group, PerNode
from launch_safe.util import fs
from launch_safe.util.messages import counted


@dataclass(frozen=True)
class LoadRequirements:
    """What the job that resumes is like."""

    kind: str
    ranks: int
    run: str
    zero: bool = False  # it loads ZeRO shards as they are, so their count must be its own
    deepspeed: bool = False
    verify: bool = False


class Origin(NamedTuple):
    run: str
    call: int
    time: float
    has_optimizer: bool
    training: dict[str, Any]


# From the checkpoints, the highest first and with None for no manifest, to those that count.
Choose = Callable[[dict[str, Optional[Origin]]], list[str]]


def skip_warning(path: Path, finding: Validation) -> str:
    return f"warning: passing over {path}: {finding.reason}"


def none_usable(folder: Path, reasons: dict[str, str | None]) -> CheckpointError:
    lines = "".join(f"\n  {name}: {reason}" for name, reason in list(reasons.items())[:8])
    return CheckpointError(
        f"{folder} holds {counted(len(reasons), 'checkpoint')}, and none is usable:{lines}\n"
        "Restore one, name one that you trust, or move them away to start again from step 0."
    )


def _union(lists: dict[int, Any]) -> list[str]:
    return sorted({item for items in lists.values() for item in items})


class Resume:
    """All ranks make one, and call the same methods."""

    def __init__(
        self, team: Group, place: Location, needs: LoadRequirements, within: str = "."
    ) -> None:
        """`within`: where in the place's folder the checkpoints are."""
        self.team, self.place, self.needs, self._within = team, place, needs, within
        self.folder = place.folder / within

    def newest(self, choose: Choose | None = None) -> Path | None:
        """The usable checkpoint with the highest step; None if there is no checkpoint at all.

        With `choose`, only those count that it picks on rank 0.
        """
        with self._one_error():
            reasons = {}
            found = self._recover(None)
            for name in self._chosen(found, choose) if choose else found:
                finding = self._gather(name, named=False)
                if finding.state != validate.TORN:
                    return self.folder / name
                if not finding.stub:
                    reasons[name] = finding.reason
                if self.team.rank == 0:
                    self.team.say_once(skip_warning(self.folder / name, finding))
            self._on_rank_0(none_usable(self.folder, reasons) if reasons else None)
            return None

    def named(self, name: str) -> Path:
        """That checkpoint and no other. If no node has it, upstream gets to say so."""
        path = self.folder / name
        with self._one_error():
            if self._recover(name):
                finding = self._gather(name, named=True)
                fix = "Name another checkpoint, or restore this one."
                speaks = self.team.rank == 0 and not finding.loadable
                if speaks and (other := validate.latest_whole(self.folder)):
                    fix = f"{other.name} is whole: name it, or move this one away."
                if files.MANIFEST in (finding.reason or ""):
                    fix = f"If the rest is sound, delete {files.MANIFEST} to load it unverified."
                broken = CheckpointError(f"cannot resume from {path}: {finding.reason}. {fix}")
                self._on_rank_0(None if finding.loadable else broken)
        return path

    def also(self, name: str) -> bool:
        """Get a further checkpoint onto every site, if it is still to be had."""
        with self._one_error():
            return self._gather(name, named=True, to_resume=False).loadable

    def _one_error(self) -> Any:
        return errors.collective_errors(
            self.team, f"cannot resume from {self.folder}", self.place.folder
        )

    def _on_rank_0(self, error: CheckpointError | None) -> None:
        if error and self.team.rank == 0:
            raise error
        self.team.exchange("agree")

    def _recover(self, only: str | None) -> list[str]:
        """Finish interrupted commits. Returns the names that some site has, the highest first."""
        team, kind = self.team, self.needs.kind

        def present() -> list[str]:
            if only is None:
                return validate.candidates(self.folder, kind)
            return [only] if (self.folder / only).is_dir() else []

        def recover(committed: list[str] | None) -> None:
            fs.refresh(self.folder)
            recovery.recover(self.place.folder, committed)
            if only:
                recovery.recover(self.folder / only, committed)

        if self.place.writes:
            recover(None)
        if self.place.sites > 1:
            ids = None
            if self.place.writes:
                records = (manifest.peek(self.folder / name) for name in present())
                ids = [record.id for record in records if record]
            committed = team.exchange("recover", ids, _union)
            if self.place.writes:
                recover(committed)
        found = team.exchange("list", present() if self.place.writes else None, _union)
        return sorted(found, key=lambda name: -(layouts.step_of(name, kind) or 0))

    def _chosen(self, found: list[str], choose: Choose) -> list[str]:
        def origin(record: Manifest) -> Origin:
            can_go_on = any(n == "scheduler.pt" or "optim" in n for n in record.files)
            return Origin(record.run, record.call, record.time, can_go_on, record.training)

        def decide(given: dict[int, Any]) -> list[str]:
            known = {name: Origin(*row) for rows in given.values() for name, row in rows.items()}
            return choose({name: known.get(name) for name in found})

        records = {n: manifest.peek(self.folder / n) for n in found if self.place.writes}
        origins = {name: origin(record) for name, record in records.items() if record}
        return self.team.exchange("choose", origins or None, decide)

    def _gather(self, name: str, named: bool, to_resume: bool = True) -> Validation:
        team, path = self.team, self.folder / name
        own = validate.scan(path, self.needs.verify) if self.place.writes else None
        decision = team.exchange(
            f"check {name}",
            own and own.to_json(),
            lambda held: self._decide(path, held, named, to_resume),
        )
        finding = Validation(**decision["finding"])
        if decision["taken"]:
            if own:
                self._fetch(name, own, decision)
            team.exchange(f"fetch {name}")
            if team.leads_node and not own:
                manifest.await_visible(path, decision["id"], decision["view"])
            team.exchange(f"see {name}")
        return finding

    def _decide(self, path: Path, given: dict[int, Any], named: bool, to_resume: bool) -> PerNode:
        team, site_of = self.team, self.place.of_node
        sites = [team.node_of(rank) for rank in sorted(given)]
        holdings = validate.matching([LocalCopy.from_json(given[rank]) for rank in sorted(given)])
        # One rank on its own cannot speak for the other nodes' disks.
        finding = validate.validate_copies(
            holdings, self.needs.kind, all_disks=team.size == self.needs.ranks
        )
        taken = finding.loadable if named else finding.state != validate.TORN
        record = validate.fullest(holdings)
        unchanged = record and finding.state == validate.WHOLE
        common = {
            "finding": vars(finding),
            "taken": taken,
            "id": record.id if record and unchanged else None,
        }
        decisions: dict[int, dict[str, Any]] = {node: common for node in range(team.nodes)}
        if not taken:
            return PerNode(decisions)

        if to_resume:
            files = {name for holding in holdings for name in holding.good}
            self._check_fit(path, files, record, finding)
        known = {site: dict(holding.good) for site, holding in zip(sites, holdings)}
        held = {site: {n: entry.size for n, entry in good.items()} for site, good in known.items()}
        copies = placement.Copies(team, site_of, held)
        self._check_offload(path, holdings, copies.transfers)
        for moved in copies.transfers:
            known[moved.target].update({name: known[moved.source][name] for name in moved.files})
        for site, orders in copies.orders.items():
            copy = None
            if record and orders:
                listed, unlisted = copies.elsewhere(site)
                away = {name: Entry(size, elsewhere=True) for name, size in listed.items()}
                copy = replace(record, files={**away, **known[site]}, **unlisted).to_json()
            decisions[site] = {**common, "transfers": orders, "manifest": copy}
        for node, view in placement.views(team, site_of, held).items():
            decisions[node] = {**common, "view": view}
        return PerNode(decisions)

    def _check_fit(
        self, path: Path, files: set[str], record: Manifest | None, finding: Validation
    ) -> None:
        """Refuse what upstream cannot load on this many ranks, and say what it loses in silence."""
        needs, say = self.needs, self.team.say_once
        if record:
            files = files | {name for name, entry in record.files.items() if entry.elsewhere}
        ways_out = (
            (
                layouts.zero_partitions(files) if needs.zero else None,
                "convert it with DeepSpeed's ds_to_universal.py and set checkpoint.load_universal",
            ),
            (layouts.fsdp_partitions(files), "save it again there as a SHARDED_STATE_DICT"),
        )
        for shards, way_out in ways_out:
            # A name that was saved again on fewer ranks may still hold the earlier save's shards.
            saved = min(shards, record.ranks) if shards and record else shards
            if saved not in (None, needs.ranks):
                raise CheckpointError(
                    f"{path} is sharded over {saved} ranks, and this job has {needs.ranks}. "
                    f"Resume on {saved} ranks, or {way_out}."
                )
        if finding.reason:
            say(f"warning: {path} is not as it was saved: {finding.reason}. Loading it anyway.")
        by_deepspeed = needs.deepspeed and any(name.endswith("_states.pt") for name in files)
        has_optimizer = by_deepspeed or (
            any(map(layouts.is_optimizer, files)) and "scheduler.pt" in files
        )
        if needs.kind == layouts.TRAINER and not has_optimizer:
            say(
                f"warning: {path} has no optimizer state for this job, so the optimizer and "
                "the schedule start afresh."
            )
        seeded = len({layouts.rank_of(name) for name in files if layouts.is_rng(name)})
        if record and record.ranks != needs.ranks:
            say(
                f"warning: {path} was saved by {counted(record.ranks, 'rank')} and is resumed "
                f"on {needs.ranks}, so batches and random numbers differ from an unbroken run's."
            )
        elif 0 < seeded < needs.ranks:
            say(
                f"warning: {path} has the random state of {seeded} of {needs.ranks} ranks, so "
                "random numbers may differ from an unbroken run's."
            )

    def _check_offload(
        self, path: Path, holdings: list[LocalCopy], transfers: list[transfer.Transfer]
    ) -> None:
        """With node-local storage, DeepSpeed names its NVMe offload files by local rank.

        They have the same names on every node, and so cannot follow a shard to another one.
        """
        offloading = layouts.offloading_ranks({name for held in holdings for name in held.good})
        moved = next((t for t in transfers if any(map(layouts.is_zero_shard, t.files))), None)
        if moved and 0 < offloading < self.needs.ranks:
            source, target = self.team.host_of(moved.source), self.team.host_of(moved.target)
            raise CheckpointError(
                f"{path} has NVMe offload files that belong to each node, and the nodes are in "
                f"another order: {target} now has ranks that {source} had. Resume with the nodes "
                "in their earlier order, or move each node's copy to the node that has its ranks."
            )

    def _fetch(self, name: str, own: LocalCopy, decision: dict[str, Any]) -> None:
        site, path, orders = self.place.site, self.folder / name, decision["transfers"]
        incoming = [n for _, fields in orders if fields["target"] == site for n in fields["files"]]
        stage = Staging(self.place.folder / files.scratch_name(staging.PURPOSE))
        inbox = stage.root / name
        try:
            if incoming:
                stage.create(name, self.needs.run)
            transfer.carry_out(self.team, site, orders, path, inbox, announce=True)
            if incoming:
                fs.fsync_all(inbox, incoming)
                record = decision["manifest"] and Manifest.from_json(decision["manifest"])
                if record:
                    manifest.write(inbox / files.MANIFEST, record)
                same_save = not record or (own.manifest and own.manifest.id == record.id)
                # A folder of `save_state` may hold other things, and is never moved.
                movable = layouts.step_of(name, self.needs.kind) is not None
                mode = staging.ASIDE if movable and not same_save else staging.MERGE
                target = str(Path(self._within, name))
                intent = PrepareRecord(record.id if record else "", name, target, mode)
                stage.prepare(intent)
                stage.commit(intent)
        except BaseException:
            stage.abandon()
            raise
