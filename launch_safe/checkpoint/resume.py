"""Chooses the checkpoint to resume from, across all ranks and storage groups.

Each group's writer says what it holds. Rank 0 validates the copies together, so a checkpoint is
usable as long as each of its files is sound somewhere, and gives each node a `ResumePlan`.
Carrying out the plans gives each group the files that it lacks.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Optional

from launch_safe.checkpoint import fence, files, layouts, manifest, staging, transfer, validate
from launch_safe.checkpoint.errors import CheckpointError, collective_errors
from launch_safe.checkpoint.layouts.base import LoadRequirements, Role
from launch_safe.checkpoint.layouts.records import position_file
from launch_safe.checkpoint.staging import Mode, PrepareRecord, Staging
from launch_safe.checkpoint.storage_groups import Location
from launch_safe.distributed.group import Group
from launch_safe.protocol import checkpoint as protocol
from launch_safe.util import fs
from launch_safe.util.messages import counted

# From the checkpoints, the highest first and with None for no manifest, to those that count.
Choose = Callable[[dict[str, Optional[protocol.Origin]]], list[str]]


def skip_warning(path: Path, validation: protocol.Validation) -> str:
    return f"warning: skipping {path}: {validation.reason}"


def none_usable(folder: Path, reasons: Mapping[str, str | None]) -> CheckpointError:
    lines = "".join(f"\n  {name}: {reason}" for name, reason in list(reasons.items())[:8])
    return CheckpointError(
        f"{folder} holds {counted(len(reasons), 'checkpoint')}, and none is usable:{lines}\n"
        "Restore one, name one that you trust, or move them away to start again from step 0."
    )


def check_fit(
    path: Path, names: set[str], saved_by: int | None, job: LoadRequirements
) -> list[str]:
    """Refuse what upstream cannot load in this job, and return what it would lose in silence."""
    for shards, fix in filter(None, (each.fixed_ranks(names, job) for each in layouts.ALL)):
        # A name that was saved again on fewer ranks may still hold the earlier save's shards.
        if (saved := min(shards, saved_by or shards)) != job.ranks:
            raise CheckpointError(
                f"{path} is sharded over {saved} ranks, and this job has {job.ranks}. "
                f"Resume on {saved} ranks, or {fix}."
            )
    losses = [text for each in layouts.ALL if (text := each.lost_state(names, job))]
    seeded = len(set(layouts.writers(layouts.with_role(names, Role.RNG)).values()))
    if saved_by not in (None, job.ranks):
        if not (job.resizes and position_file(0) in names):
            losses.append(
                f"was saved by {counted(saved_by or 0, 'rank')} and is resumed on {job.ranks}, so "
                "batches and random numbers differ from an unbroken run's"
            )
    elif 0 < seeded < job.ranks:
        losses.append(
            f"has the RNG state of {seeded} of {job.ranks} ranks, so random numbers may "
            "differ from an unbroken run's"
        )
    return losses


def _current_files(copies: list[protocol.LocalCopy]) -> list[dict[str, protocol.Entry]]:
    """List each group's sound files, without the copies of shards that have since been edited."""
    sizes = {name: e.size for copy in copies for name, e in copy.good.items() if not e.copy}
    return [
        {
            name: e
            for name, e in copy.good.items()
            if not e.copy or sizes.get(name, e.size) == e.size
        }
        for copy in copies
    ]


def _union(lists: dict[int, list[str]]) -> list[str]:
    return sorted({item for items in lists.values() for item in items})


class Resume:
    """Finds and fetches a folder's checkpoints. All ranks make one, and call the same methods."""

    def __init__(
        self, group: Group, location: Location, job: LoadRequirements, within: str = "."
    ) -> None:
        """`within`: where in the location's folder the checkpoints are."""
        self.group, self.location, self._job, self._within = group, location, job, within
        self.folder = location.folder / within

    def newest(self, choose: Choose | None = None) -> Path | None:
        """Fetch the usable checkpoint with the highest step. Return None if there is none at all.

        With `choose`, only those count that it picks on rank 0.
        """
        with self._collective_errors():
            reasons, found = {}, self._recover(None)
            for name in self._chosen(found, choose) if choose else found:
                plan = self.plan(name, named=False)
                if self.carry_out(plan):
                    return self.folder / name
                if not plan.validation.stub:
                    reasons[name] = plan.validation.reason
                if self.group.rank == 0:
                    self.group.say_once(skip_warning(self.folder / name, plan.validation))
            if reasons and self.group.rank == 0:
                raise none_usable(self.folder, reasons)
            self.group.barrier("agree")
            return None

    def named(self, name: str) -> Path:
        """Fetch that checkpoint and no other. If no node has it, upstream gets to say so."""
        path = self.folder / name
        with self._collective_errors():
            if self._recover(name):
                plan = self.plan(name, named=True)
                if not self.carry_out(plan) and self.group.rank == 0:
                    raise self._refusal(path, plan.validation.reason or "")
                self.group.barrier("agree")
        return path

    def also(self, name: str) -> bool:
        """Fetch a further checkpoint, whose weights alone are wanted, if it is still to be had."""
        with self._collective_errors():
            return self.carry_out(self.plan(name, named=True, to_resume=False))

    def plan(self, name: str, named: bool, to_resume: bool = True) -> protocol.ResumePlan:
        """Validate a checkpoint and return this node's plan. It changes no file.

        `named`: the user has asked for this one, so it is taken if upstream could load it.
        """
        own = validate.scan(self.folder / name, self._job.verify) if self.location.writes else None
        decide = functools.partial(self._make_plans, name, named, to_resume)
        plan = self.group.gather_scatter(protocol.PLAN_RESUME.to(f"check {name}"), own, decide)
        assert plan
        return plan

    def carry_out(self, plan: protocol.ResumePlan) -> bool:
        """Make the checkpoint loadable on every node. Return False if it is not to be loaded."""
        if not plan.node:
            return False
        if self.location.writes:
            self._fetch(plan.name, plan.node.transfers, plan.manifest)
        self.group.barrier(f"fetch {plan.name}")
        if self.group.leads_node and not self.location.writes:
            manifest.await_visible(self.folder / plan.name, plan.save_id, plan.node.files)
        self.group.barrier(f"see {plan.name}")
        return True

    def _refusal(self, path: Path, reason: str) -> CheckpointError:
        fix = "Name another checkpoint, or restore this one."
        if files.MANIFEST in reason:
            fix = f"If the rest is sound, delete {files.MANIFEST} to load it unverified."
        elif other := validate.latest_whole(self.folder):
            fix = f"{other.name} is whole: name it, or move this one away."
        return CheckpointError(f"cannot resume from {path}: {reason}. {fix}")

    def _collective_errors(self) -> contextlib.AbstractContextManager[None]:
        lead_in = f"cannot resume from {self.folder}"
        return collective_errors(self.group, lead_in, self.location.folder)

    def _recover(self, only: str | None) -> list[str]:
        """Finish interrupted commits. Return the names that some group has, the highest first."""
        group, layout, writes = self.group, self._job.layout, self.location.writes

        def present() -> list[str]:
            if only is None:
                return validate.candidates(self.folder, layout)
            return [only] if (self.folder / only).is_dir() else []

        def recover(committed: list[str] | None) -> None:
            if writes:
                fs.refresh(self.folder)
                staging.recover(self.location.folder, committed)
                if only:
                    staging.recover(self.folder / only, committed)

        if writes and only is None and present():  # A cut-off node must not rotate what we load.
            with contextlib.suppress(OSError):
                fence.put_up(self.location.folder)
        recover(None)
        if self.location.writers > 1:
            records = [manifest.peek(self.folder / name) for name in (present() if writes else ())]
            ids = [record.id for record in records if record]
            recover(group.agree(protocol.COMMITTED_SAVES, ids or None, _union))
        found = group.agree(protocol.LIST_CHECKPOINTS, present() if writes else None, _union)
        return sorted(found, key=lambda name: -(layout.step_of(name) or 0))

    def _chosen(self, found: list[str], choose: Choose) -> list[str]:
        def decide(given: dict[int, list[protocol.Origin]]) -> list[str]:
            known = {origin.place: origin for each in given.values() for origin in each}
            return choose({name: known.get(name) for name in found})

        own = found if self.location.writes else []
        origins = [origin for name in own if (origin := manifest.origin(self.folder / name))]
        return self.group.agree(protocol.CHOOSE_CHECKPOINTS, origins or None, decide)

    def _make_plans(
        self, name: str, named: bool, to_resume: bool, given: dict[int, protocol.LocalCopy]
    ) -> dict[int, protocol.ResumePlan]:
        """Plan for all nodes, from each writer's copy. Called on rank 0."""
        group, job, path = self.group, self._job, self.folder / name
        copies = validate.of_latest_save([given[rank] for rank in sorted(given)])
        # One rank on its own cannot speak for the other nodes' file systems.
        found = validate.validate_copies(copies, job.layout, all_groups=group.size == job.ranks)
        if not found.loadable or (found.is_torn and not named):
            return dict.fromkeys(range(group.nodes), protocol.ResumePlan(name, found))

        record = validate.fullest_manifest(copies)
        entries = dict(zip(map(group.node_of, sorted(given)), _current_files(copies)))
        present = {file for copy in copies for file in copy.good}
        if to_resume:
            saved = record.files if record else {}
            elsewhere = {n for n, entry in saved.items() if entry.elsewhere or entry.copy}
            losses = check_fit(path, present | elsewhere, record.ranks if record else None, job)
            if found.reason:
                losses.insert(0, f"is not as it was saved: {found.reason}. Loading it anyway")
            for loss in losses:
                group.say_once(f"warning: {path} {loss}.")

        held = {writer: {n: e.size for n, e in good.items()} for writer, good in entries.items()}
        nodes = self.location.planner(group).plan(held)
        by_number = {each.number: each for node in nodes.values() for each in node.transfers}
        transfers = [by_number[number] for number in sorted(by_number)]
        self._check_movable(path, present, transfers)
        for moved in transfers:
            for file in moved.files:
                entries[moved.target][file] = replace(entries[moved.source][file], copy=False)
        plans, save_id = {}, record.id if record and found.state == protocol.State.WHOLE else None
        for number, node in nodes.items():
            new = None
            if record and node.transfers:
                new = manifest.for_writer(record, node, entries[number])
            plans[number] = protocol.ResumePlan(name, found, node, save_id, new)
        return plans

    def _check_movable(
        self, path: Path, names: set[str], transfers: list[protocol.Transfer]
    ) -> None:
        moving, ranks = {name for each in transfers for name in each.files}, self._job.ranks
        for layout in layouts.ALL:
            if staying := layout.cannot_move(names, moving, ranks):
                moved = next(t for t in transfers if layout.cannot_move(names, t.files, ranks))
                source, target = map(self.group.host_of, (moved.source, moved.target))
                raise CheckpointError(
                    f"{path} has {staying} that belong to each node, and the nodes are in another "
                    f"order: {target} now has ranks that {source} had. Resume with the nodes in "
                    "their earlier order, or move each node's copy to the node that has its ranks."
                )

    def _fetch(
        self, name: str, transfers: list[protocol.Transfer], record: protocol.Manifest | None
    ) -> None:
        """Send and receive files, and commit those received as a save would. Called on writers."""
        path, stage = self.folder / name, Staging.new(self.location.folder)
        inbox, incoming = stage.root / name, transfer.incoming(self.group.node, transfers)
        try:
            if incoming:
                stage.create(name, self._job.run)
            transfer.carry_out(self.group, transfers, path, inbox, announce=True)
            if incoming:
                fs.fsync_all(inbox, incoming)
                if record:
                    manifest.write(inbox / files.MANIFEST, record)
                own = validate.scan(path, formats_too=False).manifest
                same_save = not record or (own and own.id == record.id)
                # A folder of `save_state` may hold other things, and is never moved.
                movable = self._job.layout.step_of(name) is not None
                mode = Mode.ASIDE if movable and not same_save else Mode.MERGE
                target = str(Path(self._within, name))
                prepared = PrepareRecord(record.id if record else "", name, target, mode)
                stage.prepare(prepared)
                stage.commit(prepared)
        except BaseException:
            stage.abandon()
            raise
