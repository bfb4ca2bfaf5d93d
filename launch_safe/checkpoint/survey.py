"""Judges checkpoints, and changes nothing.

`examine` says what one disk holds of a checkpoint. `judge` says what that amounts to, for one
disk or for all storage groups together.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import disk, formats, manifest, names
from launch_safe.checkpoint.manifest import Entry, Manifest
from launch_safe.messages import listed

WHOLE, UNVERIFIED, TORN = "whole", "unverified", "torn"
_MISSING = "is missing"
_OUTSIDE = "is a link that leads outside the checkpoint"


@dataclass
class Holding:
    manifest: Manifest | None = None
    good: dict[str, Entry] = field(default_factory=dict)
    bad: dict[str, str] = field(default_factory=dict)  # name to what is wrong with it
    notes: list[str] = field(default_factory=list)  # changes that leave it sound
    ruin: str | None = None  # why nothing of it can be trusted

    def to_json(self) -> dict[str, Any]:
        good = {name: vars(entry) for name, entry in self.good.items()}
        return {**vars(self), "manifest": self.manifest and self.manifest.to_json(), "good": good}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Holding:
        record = data["manifest"] and Manifest.from_json(data["manifest"])
        good = {name: Entry(**entry) for name, entry in data["good"].items()}
        return cls(**{**data, "manifest": record, "good": good})


@dataclass(frozen=True)
class Finding:
    state: str
    reason: str | None = None
    # Torn, but upstream would load it: good enough when the user asks for it by name.
    loadable: bool = True
    pruned: bool = False  # all that it lacks is the state of the training, not the model
    stub: bool = False  # a script's own files, written before a save that never came


def candidates(folder: Path, kind: str) -> list[str]:
    """The names that upstream takes for checkpoints, the highest number first."""
    try:
        with os.scandir(folder) as entries:  # The listing gives each one's type.
            steps = {e.name: names.step_of(e.name, kind) for e in entries if not e.is_file()}
    except (FileNotFoundError, NotADirectoryError):
        return []
    found = sorted(name for name, step in steps.items() if step is not None)
    return sorted(found, key=lambda name: -(steps[name] or 0))


def examine(checkpoint: Path, verify: bool = False, formats_too: bool = True) -> Holding:
    """`verify`: read every file that has a checksum. `formats_too`: check unchanged files' ends."""
    try:
        return disk.retried(lambda: _examine(checkpoint, verify, formats_too), checkpoint)
    except manifest.Damaged as error:
        return Holding(ruin=f"{names.MANIFEST} {error}")
    except OSError as error:
        return Holding(ruin=f"it cannot be read: {error.strerror}")


def _examine(checkpoint: Path, verify: bool, formats_too: bool) -> Holding:
    holding, entries = Holding(), disk.listing(checkpoint)
    try:
        holding.manifest = manifest.read(checkpoint)
    except manifest.Newer as error:
        holding.notes.append(str(error))
    if names.INCOMPLETE in entries or (names.JIT_SENTINEL in entries and not holding.manifest):
        return Holding(ruin="its save or removal was cut short")
    if holding.manifest:
        root = Path(os.path.realpath(checkpoint))
        for name, entry in holding.manifest.files.items():
            _compare(root, name, entry, holding, verify, formats_too)
        _take_unlisted(root, holding.manifest, holding)
    else:
        _inspect_structure(checkpoint, holding)
    return holding


def _compare(
    root: Path, name: str, entry: Entry, holding: Holding, verify: bool, formats_too: bool
) -> None:
    path, essential = root / name, names.is_essential(name)
    if root not in Path(os.path.realpath(path)).parents:
        holding.bad[name] = _OUTSIDE
        return
    size = disk.size(path, strict=True)
    if size != entry.size and not entry.elsewhere:  # Another node may have saved this name again.
        size = disk.fresh_size(path, strict=True)
    if size is None:
        if not essential:
            holding.notes.append(f"{name} has been removed")
        elif not entry.elsewhere:
            holding.bad[name] = _MISSING
        return
    changed = size != entry.size
    flaw = formats.flaw(path, size) if essential and (changed or formats_too) else None
    if changed and essential and (flaw or not formats.is_self_checking(path)) and name != "latest":
        flaw = f"has {size} bytes, not {entry.size}"
    if verify and entry.sha256 and not flaw and not changed and disk.checksum(path) != entry.sha256:
        flaw, changed = "does not match its checksum" if essential else None, True
    if flaw:
        holding.bad[name] = flaw
    elif changed:
        holding.notes.append(f"{name} has been edited")
        holding.good[name] = Entry(size)
    else:
        holding.good[name] = Entry(size, entry.sha256)


def _take_unlisted(root: Path, record: Manifest, holding: Holding) -> None:
    """People put a checkpoint together from all disks, under any one's manifest."""
    if record.unlisted_shards or record.unlisted_random_states:
        with contextlib.suppress(PermissionError):
            for name in record.among_elsewhere(disk.walk(root)):
                if not formats.flaw(root / name, size := disk.size(root / name, strict=True) or 0):
                    holding.good[name] = Entry(size)


def _inspect_structure(checkpoint: Path, holding: Holding) -> None:
    found = disk.walk(checkpoint, True)
    sizes = {name: disk.size(checkpoint / name, strict=True) or 0 for name in found}
    for name, size in sizes.items():
        if names.is_essential(name) and (flaw := formats.flaw(checkpoint / name, size)):
            holding.bad[name] = flaw
        else:
            holding.good[name] = Entry(size)
    for index in [name for name in holding.good if name.endswith(".index.json")]:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            shards = formats.read_json(checkpoint / index)["weight_map"].values()
            holding.bad.update({str(shard): _MISSING for shard in shards if shard not in sizes})


def matching(holdings: Sequence[Holding]) -> list[Holding]:
    """Each holding if it is of the latest save of that name, else an empty one in its place."""
    records = [holding.manifest for holding in holdings if holding.manifest]
    if not records:
        return list(holdings)
    latest = max(records, key=lambda record: record.time).id
    return [h if h.manifest and h.manifest.id == latest else Holding() for h in holdings]


def fullest(holdings: Sequence[Holding]) -> Manifest | None:
    """Of the manifests of one save, one that names the most shards."""
    records = (holding.manifest for holding in holdings if holding.manifest)
    return min(records, key=lambda record: record.unlisted_shards, default=None)


def judge(holdings: Sequence[Holding], kind: str, all_disks: bool = False) -> Finding:
    """`all_disks`: these are all the job's disks, so a shard that none has is lost."""
    holdings = matching(holdings)
    good = {name for holding in holdings for name in holding.good}
    record = fullest(holdings)
    # Another disk may hold more than a ruined one, but without a manifest that proves nothing.
    if not record and (ruin := next((h.ruin for h in holdings if h.ruin), None)):
        return Finding(TORN, ruin, loadable=False)
    bad = {n: why for holding in holdings for n, why in holding.bad.items() if n not in good}
    if not record:
        bad = {**dict.fromkeys(_lacking(good, kind), _MISSING), **bad}
    elif all_disks:
        lost = (n for n, entry in record.files.items() if entry.elsewhere and n not in good)
        bad = {**dict.fromkeys(lost, "is lost: no node has it any more"), **bad}
    if "latest_universal" in good:  # Converted by ds_to_universal.py: the shards are not read.
        bad = {name: why for name, why in bad.items() if not names.is_zero_shard(name)}
    elif record and record.unlisted_shards and all_disks:
        saved = record.unlisted_shards + sum(map(names.is_zero_shard, record.files))
        if (count := saved - sum(map(names.is_zero_shard, good))) > 0:
            return Finding(TORN, f"no node has {count} of its ZeRO shards any more", loadable=False)
    if bad:
        fatal = {
            name: why
            for name, why in bad.items()
            if why != _OUTSIDE and not (why == _MISSING and names.is_optional(name))
        }
        reason = listed((f"{name} {why}" for name, why in (fatal or bad).items()), limit=3)
        pruned = all(
            why == _MISSING
            and (names.is_optional(name) or name.startswith("global_step") or name == "latest")
            for name, why in bad.items()
        )
        found = [name for h in holdings for name in (*h.good, *h.bad)]
        stub = bool(found) and not record and not any(map(names.is_essential, found))
        return Finding(TORN, reason, not fatal, pruned, stub)
    notes = list(dict.fromkeys(note for holding in holdings for note in holding.notes))
    if notes or not record:
        return Finding(UNVERIFIED, listed(notes, limit=3) or None)
    return Finding(WHOLE)


def _layout(files: Collection[str], expected: str) -> str:
    """Scripts give the folders of `save_state` any name, Trainer's `checkpoint-N` too."""
    if "trainer_state.json" in files and "random_states_0.pkl" not in files:
        return names.TRAINER
    by_save_state = any(name.startswith("random_states_") for name in files)
    return names.STATE if by_save_state else expected


def _lacking(files: Collection[str], kind: str) -> Iterator[str]:
    """What a checkpoint without a manifest should have, going by what it does have."""
    if _layout(files, kind) == names.TRAINER:
        if not any(names.is_weights(name) or name.endswith(".safetensors") for name in files):
            yield "model.safetensors"
        if "trainer_state.json" not in files:
            yield "trainer_state.json"
        has_optimizer = any(map(names.is_optimizer, files))
        by_deepspeed = any(name.startswith("global_step") for name in files)
        if has_optimizer and "scheduler.pt" not in files:
            yield "scheduler.pt"
        if "scheduler.pt" in files and not has_optimizer and not by_deepspeed:
            yield "optimizer.pt"
        if by_deepspeed and "latest" not in files and "latest_universal" not in files:
            yield "latest"
    elif not files:
        yield "every file"
    elif "random_states_0.pkl" not in files:  # Rank 0 writes it after the model and optimizer.
        yield "random_states_0.pkl"
    for folder in {name.partition("/")[0] for name in files if name.endswith(".distcp")}:
        if f"{folder}/.metadata" not in files:
            yield f"{folder}/.metadata"
    present = {names.rank_of(name) for name in files if names.is_zero_shard(name)}
    for rank in range(min(names.zero_partitions(files) or 0, len(files) + 1)):
        if rank not in present:
            yield f"the ZeRO shard of rank {rank}"


def latest_whole(folder: Path) -> Path | None:
    """Among folders of any name: the last one committed that is still whole."""
    records = {folder / n: manifest.peek(folder / n) for n in disk.listing(folder) if n[0] != "_"}
    times = {path: record.time for path, record in records.items() if record}
    by_age = sorted(times, key=times.__getitem__, reverse=True)
    return next((path for path in by_age if judge_folder(path, names.STATE).state == WHOLE), None)


def judge_folder(checkpoint: Path, kind: str, **how: bool) -> Finding:
    return judge([examine(checkpoint, **how)], kind)
