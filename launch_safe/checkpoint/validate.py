"""Judges checkpoints, and changes nothing.

`examine` says what one disk holds of a checkpoint. `judge` says what that amounts to, for one
disk or for all storage groups together.

Whether a file is complete in its own format. Only headers and ends are read, and no pickle.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickletools
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import files, layouts, manifest
from launch_safe.checkpoint.manifest import Entry, Manifest
from launch_safe.util import fs
from launch_safe.util.messages import listed

WHOLE, UNVERIFIED, TORN = "whole", "unverified", "torn"
_MISSING = "is missing"
_OUTSIDE = "is a link that leads outside the checkpoint"


@dataclass
class LocalCopy:
    manifest: Manifest | None = None
    good: dict[str, Entry] = field(default_factory=dict)
    bad: dict[str, str] = field(default_factory=dict)  # name to what is wrong with it
    notes: list[str] = field(default_factory=list)  # changes that leave it sound
    ruin: str | None = None  # why nothing of it can be trusted

    def to_json(self) -> dict[str, Any]:
        good = {name: vars(entry) for name, entry in self.good.items()}
        return {**vars(self), "manifest": self.manifest and self.manifest.to_json(), "good": good}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> LocalCopy:
        record = data["manifest"] and Manifest.from_json(data["manifest"])
        good = {name: Entry(**entry) for name, entry in data["good"].items()}
        return cls(**{**data, "manifest": record, "good": good})


@dataclass(frozen=True)
class Validation:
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
            steps = {e.name: layouts.step_of(e.name, kind) for e in entries if not e.is_file()}
    except (FileNotFoundError, NotADirectoryError):
        return []
    found = sorted(name for name, step in steps.items() if step is not None)
    return sorted(found, key=lambda name: -(steps[name] or 0))


def scan(checkpoint: Path, verify: bool = False, formats_too: bool = True) -> LocalCopy:
    """`verify`: read every file that has a checksum. `formats_too`: check unchanged files' ends."""
    try:
        return fs.retried(lambda: _scan(checkpoint, verify, formats_too), checkpoint)
    except manifest.Damaged as error:
        return LocalCopy(ruin=f"{files.MANIFEST} {error}")
    except OSError as error:
        return LocalCopy(ruin=f"it cannot be read: {error.strerror}")


def _scan(checkpoint: Path, verify: bool, formats_too: bool) -> LocalCopy:
    holding, entries = LocalCopy(), fs.listing(checkpoint)
    try:
        holding.manifest = manifest.read(checkpoint)
    except manifest.Newer as error:
        holding.notes.append(str(error))
    if files.INCOMPLETE in entries or (layouts.JIT_SENTINEL in entries and not holding.manifest):
        return LocalCopy(ruin="its save or removal was cut short")
    if holding.manifest:
        root = Path(os.path.realpath(checkpoint))
        for name, entry in holding.manifest.files.items():
            _compare(root, name, entry, holding, verify, formats_too)
        _take_unlisted(root, holding.manifest, holding)
    else:
        _inspect_structure(checkpoint, holding)
    return holding


def _compare(
    root: Path, name: str, entry: Entry, holding: LocalCopy, verify: bool, formats_too: bool
) -> None:
    path, essential = root / name, layouts.is_essential(name)
    if root not in Path(os.path.realpath(path)).parents:
        holding.bad[name] = _OUTSIDE
        return
    size = fs.size(path, strict=True)
    if size != entry.size and not entry.elsewhere:  # Another node may have saved this name again.
        size = fs.fresh_size(path, strict=True)
    if size is None:
        if not essential:
            holding.notes.append(f"{name} has been removed")
        elif not entry.elsewhere:
            holding.bad[name] = _MISSING
        return
    changed = size != entry.size
    flaw = corruption(path, size) if essential and (changed or formats_too) else None
    if changed and essential and (flaw or not is_self_checking(path)) and name != "latest":
        flaw = f"has {size} bytes, not {entry.size}"
    if verify and entry.sha256 and not flaw and not changed and fs.checksum(path) != entry.sha256:
        flaw, changed = "does not match its checksum" if essential else None, True
    if flaw:
        holding.bad[name] = flaw
    elif changed:
        holding.notes.append(f"{name} has been edited")
        holding.good[name] = Entry(size)
    else:
        holding.good[name] = Entry(size, entry.sha256)


def _take_unlisted(root: Path, record: Manifest, holding: LocalCopy) -> None:
    """People put a checkpoint together from all disks, under any one's manifest."""
    if record.unlisted_shards or record.unlisted_random_states:
        with contextlib.suppress(PermissionError):
            for name in record.among_elsewhere(files.walk(root)):
                if not corruption(root / name, size := fs.size(root / name, strict=True) or 0):
                    holding.good[name] = Entry(size)


def _inspect_structure(checkpoint: Path, holding: LocalCopy) -> None:
    found = files.walk(checkpoint, True)
    sizes = {name: fs.size(checkpoint / name, strict=True) or 0 for name in found}
    for name, size in sizes.items():
        if layouts.is_essential(name) and (flaw := corruption(checkpoint / name, size)):
            holding.bad[name] = flaw
        else:
            holding.good[name] = Entry(size)
    for index in [name for name in holding.good if name.endswith(".index.json")]:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            shards = read_json(checkpoint / index)["weight_map"].values()
            holding.bad.update({str(shard): _MISSING for shard in shards if shard not in sizes})


def matching(holdings: Sequence[LocalCopy]) -> list[LocalCopy]:
    """Each holding if it is of the latest save of that name, else an empty one in its place."""
    records = [holding.manifest for holding in holdings if holding.manifest]
    if not records:
        return list(holdings)
    latest = max(records, key=lambda record: record.time).id
    return [h if h.manifest and h.manifest.id == latest else LocalCopy() for h in holdings]


def fullest(holdings: Sequence[LocalCopy]) -> Manifest | None:
    """Of the manifests of one save, one that names the most shards."""
    records = (holding.manifest for holding in holdings if holding.manifest)
    return min(records, key=lambda record: record.unlisted_shards, default=None)


def validate_copies(
    holdings: Sequence[LocalCopy], kind: str, all_disks: bool = False
) -> Validation:
    """`all_disks`: these are all the job's disks, so a shard that none has is lost."""
    holdings = matching(holdings)
    good = {name for holding in holdings for name in holding.good}
    record = fullest(holdings)
    # Another disk may hold more than a ruined one, but without a manifest that proves nothing.
    if not record and (ruin := next((h.ruin for h in holdings if h.ruin), None)):
        return Validation(TORN, ruin, loadable=False)
    bad = {n: why for holding in holdings for n, why in holding.bad.items() if n not in good}
    if not record:
        bad = {**dict.fromkeys(_lacking(good, kind), _MISSING), **bad}
    elif all_disks:
        lost = (n for n, entry in record.files.items() if entry.elsewhere and n not in good)
        bad = {**dict.fromkeys(lost, "is lost: no node has it any more"), **bad}
    if "latest_universal" in good:  # Converted by ds_to_universal.py: the shards are not read.
        bad = {name: why for name, why in bad.items() if not layouts.is_zero_shard(name)}
    elif record and record.unlisted_shards and all_disks:
        saved = record.unlisted_shards + sum(map(layouts.is_zero_shard, record.files))
        if (count := saved - sum(map(layouts.is_zero_shard, good))) > 0:
            return Validation(
                TORN, f"no node has {count} of its ZeRO shards any more", loadable=False
            )
    if bad:
        fatal = {
            name: why
            for name, why in bad.items()
            if why != _OUTSIDE and not (why == _MISSING and layouts.is_optional(name))
        }
        reason = listed((f"{name} {why}" for name, why in (fatal or bad).items()), limit=3)
        pruned = all(
            why == _MISSING
            and (layouts.is_optional(name) or name.startswith("global_step") or name == "latest")
            for name, why in bad.items()
        )
        found = [name for h in holdings for name in (*h.good, *h.bad)]
        stub = bool(found) and not record and not any(map(layouts.is_essential, found))
        return Validation(TORN, reason, not fatal, pruned, stub)
    notes = list(dict.fromkeys(note for holding in holdings for note in holding.notes))
    if notes or not record:
        return Validation(UNVERIFIED, listed(notes, limit=3) or None)
    return Validation(WHOLE)


def _layout(files: Collection[str], expected: str) -> str:
    """Scripts give the folders of `save_state` any name, Trainer's `checkpoint-N` too."""
    if "trainer_state.json" in files and "random_states_0.pkl" not in files:
        return layouts.TRAINER
    by_save_state = any(name.startswith("random_states_") for name in files)
    return layouts.STATE if by_save_state else expected


def _lacking(files: Collection[str], kind: str) -> Iterator[str]:
    """What a checkpoint without a manifest should have, going by what it does have."""
    if _layout(files, kind) == layouts.TRAINER:
        if not any(layouts.is_weights(name) or name.endswith(".safetensors") for name in files):
            yield "model.safetensors"
        if "trainer_state.json" not in files:
            yield "trainer_state.json"
        has_optimizer = any(map(layouts.is_optimizer, files))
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
    present = {layouts.rank_of(name) for name in files if layouts.is_zero_shard(name)}
    for rank in range(min(layouts.zero_partitions(files) or 0, len(files) + 1)):
        if rank not in present:
            yield f"the ZeRO shard of rank {rank}"


def latest_whole(folder: Path) -> Path | None:
    """Among folders of any name: the last one committed that is still whole."""
    records = {folder / n: manifest.peek(folder / n) for n in fs.listing(folder) if n[0] != "_"}
    times = {path: record.time for path, record in records.items() if record}
    by_age = sorted(times, key=times.__getitem__, reverse=True)
    return next(
        (path for path in by_age if validate_folder(path, layouts.STATE).state == WHOLE), None
    )


def validate_folder(checkpoint: Path, kind: str, **how: bool) -> Validation:
    return validate_copies([scan(checkpoint, **how)], kind)


_MAX_READ = 256 << 20
_MAX_SAFETENSORS_HEADER = 100 << 20  # The format's own limit.
_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_MAY_BE_EMPTY = (".distcp", ".swp")
_TORCH_SAVES = (".pt", ".pth", ".bin", ".pkl")


def corruption(path: Path, size: int) -> str | None:
    """What is wrong with it, as the end of a sentence that starts with its name.

    An I/O error that may pass says nothing about the file, and is raised.
    """
    try:
        if not size:
            return None if path.suffix in _MAY_BE_EMPTY else "is empty"
        return None if _complete(path, size) else "is cut short or damaged"
    except OSError as error:
        if fs.is_transient(error):
            raise
        return f"cannot be read: {error.strerror or error}"
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, zipfile.BadZipFile):
        return "is cut short or damaged"


def check_written(folder: Path, files: Iterable[str]) -> None:
    """Raise if the disk has less of one of these flushed files than its format needs.

    sshfs, and NFS under a quota, can report a failed write only at `close()`, where torch and
    safetensors do not look.
    """
    remote = fs.may_lag(str(folder))

    def check(name: str) -> None:
        path = folder / name
        if remote:
            fs.drop_cache(path)
        if _has_known_format(path, name) and (why := corruption(path, path.stat().st_size)):
            raise OSError(f"{name} {why} on the disk, although its writer reported no error")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: fs.retried(lambda: check(name), folder), files))


def _has_known_format(path: Path, name: str) -> bool:
    """A script's own `.bin` or `.json` may hold anything."""
    if path.suffix == ".safetensors":
        return True
    if path.suffix not in _TORCH_SAVES:
        return layouts.is_essential(name)
    start = fs.read_head(path, len(_ZIP))
    return start == _ZIP or (layouts.is_essential(name) and not any(start))


def is_self_checking(path: Path) -> bool:
    """Whether `flaw` would notice a cut."""
    return path.suffix in (".json", ".safetensors", *_TORCH_SAVES) or path.name == ".metadata"


def read_json(path: Path) -> Any:
    return json.loads(fs.read_head(path, _MAX_READ))


def _complete(path: Path, size: int) -> bool:
    if path.suffix == ".json":
        return size > _MAX_READ or isinstance(read_json(path), dict)
    with path.open("rb") as file:
        if not os.pread(file.fileno(), 1, size - 1):  # The size was a cached one.
            return False
        if path.suffix == ".safetensors":
            length = int.from_bytes(file.read(8), "little")
            if length > min(size, _MAX_SAFETENSORS_HEADER):
                return False
            header = json.loads(file.read(length))
            ends = [t["data_offsets"][1] for name, t in header.items() if name != "__metadata__"]
            return size == 8 + length + max(ends, default=0)
        if path.name == ".metadata":
            # From a buffer, where a damaged length cannot ask for more memory than the file has.
            return size > _MAX_READ or all(pickletools.genops(file.read()))  # It runs no opcode.
        if path.suffix in _TORCH_SAVES:
            start = file.read(len(_ZIP))
            # The format of torch before 1.6 has no end mark to check.
            return bool(zipfile.ZipFile(file).namelist()) if start == _ZIP else start[:1] == _PICKLE
    return True
