"""Validates checkpoints, and changes nothing.

`scan` says what one file system holds of a checkpoint. `validate_copies` says what that amounts
to, for one copy or for those of all storage groups together. `corruption` checks that a file is
complete in its format: it reads only headers and ends, and loads no pickle.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickletools
import zipfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import files, layouts, manifest
from launch_safe.checkpoint.layouts.base import Layout, Role
from launch_safe.protocol.checkpoint import Entry, LocalCopy, Manifest, State, Validation
from launch_safe.util import fs
from launch_safe.util.messages import listed

_MISSING = "is missing"
_OUTSIDE = "is a link that leads outside the checkpoint"
_MAX_READ = 256 << 20
_MAX_SAFETENSORS_HEADER = 100 << 20  # The format's own limit.
_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_MAY_BE_EMPTY = (".distcp", ".swp")
_TORCH_SAVES = (".pt", ".pth", ".bin", ".pkl")
_SELF_CHECKING = (".json", ".safetensors", *_TORCH_SAVES)  # `corruption` sees if one is cut short


def candidates(folder: Path, layout: Layout) -> list[str]:
    """List the names that upstream takes for checkpoints, the highest number first."""
    try:
        with os.scandir(folder) as entries:  # The listing gives each one's type.
            steps = {e.name: layout.step_of(e.name) for e in entries if not e.is_file()}
    except (FileNotFoundError, NotADirectoryError):
        return []
    found = sorted(name for name, step in steps.items() if step is not None)
    return sorted(found, key=lambda name: -(steps[name] or 0))


def scan(checkpoint: Path, verify: bool = False, formats_too: bool = True) -> LocalCopy:
    """Compare a checkpoint with its manifest, or else check its structure.

    `verify`: read every file that has a checksum. `formats_too`: check unchanged files' ends.
    """
    try:
        return fs.retried(lambda: _scan(checkpoint, verify, formats_too), checkpoint)
    except manifest.Damaged as error:
        return LocalCopy(unreadable=f"{files.MANIFEST} {error}")
    except OSError as error:
        return LocalCopy(unreadable=f"it cannot be read: {error.strerror}")


def _scan(checkpoint: Path, verify: bool, formats_too: bool) -> LocalCopy:
    entries = fs.listing(checkpoint)
    try:
        copy = LocalCopy(manifest.read(checkpoint))
    except manifest.Newer as error:
        copy = LocalCopy(notes=[str(error)])
    if files.INCOMPLETE in entries or (
        layouts.with_role(entries, Role.INCOMPLETE) and not copy.manifest
    ):
        return LocalCopy(unreadable="its save or removal was cut short")
    if copy.manifest:
        root = Path(os.path.realpath(checkpoint))
        for name, entry in copy.manifest.files.items():
            _compare(root, name, entry, copy, verify, formats_too)
        _take_unlisted(root, copy.manifest, copy)
    else:
        _inspect_structure(checkpoint, copy)
    return copy


def _compare(
    root: Path, name: str, entry: Entry, copy: LocalCopy, verify: bool, formats_too: bool
) -> None:
    path, essential = root / name, layouts.has_role(name, Role.ESSENTIAL)
    if root not in Path(os.path.realpath(path)).parents:
        copy.bad[name] = _OUTSIDE
        return
    size = fs.size(path, strict=True)
    if size != entry.size and not entry.elsewhere:  # Another node may have saved this name again.
        size = fs.fresh_size(path, strict=True)
    if size is None:
        if entry.copy:
            copy.notes.append(f"the copy of {name} has been removed")
        elif not essential:
            copy.notes.append(f"{name} has been removed")
        elif not entry.elsewhere:
            copy.bad[name] = _MISSING
        return
    changed = size != entry.size
    fault = corruption(path, size) if essential and (changed or formats_too) else None
    is_self_checking = path.suffix in _SELF_CHECKING or path.name == ".metadata"
    may_change = not essential or layouts.has_role(name, Role.EDITABLE)
    if changed and not may_change and (fault or not is_self_checking):
        fault = f"has {size} bytes, not {entry.size}"
    if verify and entry.sha256 and not fault and not changed and fs.checksum(path) != entry.sha256:
        fault, changed = "does not match its checksum" if essential else None, True
    if entry.copy and (fault or changed):  # Its own node may have it as it was saved.
        copy.notes.append(f"the copy of {name} {fault or 'has been edited'}")
    elif fault:
        copy.bad[name] = fault
    elif changed:
        copy.notes.append(f"{name} has been edited")
        copy.good[name] = Entry(size)
    else:
        copy.good[name] = Entry(size, entry.sha256, copy=entry.copy)


def _take_unlisted(root: Path, record: Manifest, copy: LocalCopy) -> None:
    """Add files that the manifest only counts: people put a checkpoint together from all copies."""
    if record.unlisted_shards or record.unlisted_random_states:
        with contextlib.suppress(PermissionError):
            for name in manifest.among_elsewhere(record, files.walk(root)):
                if not corruption(root / name, size := fs.size(root / name, strict=True) or 0):
                    copy.good[name] = Entry(size)


def _inspect_structure(checkpoint: Path, copy: LocalCopy) -> None:
    found = files.walk(checkpoint, True)
    sizes = {name: fs.size(checkpoint / name, strict=True) or 0 for name in found}
    for name, size in sizes.items():
        is_essential = layouts.has_role(name, Role.ESSENTIAL)
        if is_essential and (fault := corruption(checkpoint / name, size)):
            copy.bad[name] = fault
        else:
            copy.good[name] = Entry(size)
    for index in [name for name in copy.good if name.endswith(".index.json")]:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            shards = read_json(checkpoint / index)["weight_map"].values()
            copy.bad.update({str(shard): _MISSING for shard in shards if shard not in sizes})


def of_latest_save(copies: Sequence[LocalCopy]) -> list[LocalCopy]:
    """Replace each copy that is not of the latest save of that name with an empty one."""
    records = [copy.manifest for copy in copies if copy.manifest]
    if not records:
        return list(copies)
    latest = max(records, key=lambda record: record.time).id
    return [c if c.manifest and c.manifest.id == latest else LocalCopy() for c in copies]


def fullest_manifest(copies: Sequence[LocalCopy]) -> Manifest | None:
    """Return, of the manifests of one save, one that names the most shards."""
    records = (copy.manifest for copy in copies if copy.manifest)
    return min(records, key=lambda record: record.unlisted_shards, default=None)


def validate_copies(
    copies: Sequence[LocalCopy], layout: Layout, all_groups: bool = False
) -> Validation:
    """Validate copies together. `all_groups`: there is no other, so a missing shard is lost."""
    copies = of_latest_save(copies)
    good = {name for copy in copies for name in copy.good}
    record = fullest_manifest(copies)
    # Another copy may hold more than an unreadable one, but without a manifest that proves nothing.
    if not record and (why := next((c.unreadable for c in copies if c.unreadable), None)):
        return Validation(State.TORN, why, loadable=False)
    bad = {n: why for copy in copies for n, why in copy.bad.items() if n not in good}
    if not record:
        bad = {**dict.fromkeys(layouts.missing(good, layout), _MISSING), **bad}
    elif all_groups:
        lost = (n for n, e in record.files.items() if (e.elsewhere or e.copy) and n not in good)
        bad = {**dict.fromkeys(lost, "is lost: no node has it any more"), **bad}
    if any(each.ignores_shards(good) for each in layouts.ALL):
        bad = {name: why for name, why in bad.items() if not layouts.has_role(name, Role.SHARD)}
    elif record and record.unlisted_shards and all_groups:
        shards = layouts.with_role(record.files, Role.SHARD)
        count = record.unlisted_shards + len(shards) - len(layouts.with_role(good, Role.SHARD))
        if count > 0:
            why = f"no node has {count} of its ZeRO shards any more"
            return Validation(State.TORN, why, loadable=False)
    if bad:
        fatal = {
            name: why
            for name, why in bad.items()
            if why != _OUTSIDE and not (why == _MISSING and layouts.has_role(name, Role.OPTIONAL))
        }
        reason = listed((f"{name} {why}" for name, why in (fatal or bad).items()), limit=3)
        pruned = all(
            why == _MISSING and layouts.has_role(name, Role.TRAINING_STATE)
            for name, why in bad.items()
        )
        found = [name for copy in copies for name in (*copy.good, *copy.bad)]
        stub = bool(found) and not record and not layouts.with_role(found, Role.ESSENTIAL)
        return Validation(State.TORN, reason, not fatal, pruned, stub)
    notes = list(dict.fromkeys(note for copy in copies for note in copy.notes))
    if notes or not record:
        return Validation(State.UNVERIFIED, listed(notes, limit=3) or None)
    return Validation(State.WHOLE)


def latest_whole(folder: Path) -> Path | None:
    """Return the last commit that is still whole, among folders of any name."""
    records = {folder / n: manifest.peek(folder / n) for n in fs.listing(folder) if n[0] != "_"}
    times = {path: record.time for path, record in records.items() if record}
    by_age = sorted(times, key=times.__getitem__, reverse=True)
    whole = (path for path in by_age if validate_folder(path, layouts.STATE).state == State.WHOLE)
    return next(whole, None)


def validate_folder(checkpoint: Path, layout: Layout) -> Validation:
    return validate_copies([scan(checkpoint)], layout)


def corruption(path: Path, size: int) -> str | None:
    """Say what is wrong with a file, as the end of a sentence that starts with its name.

    An I/O error that may pass says nothing about the file, and is raised.
    """
    try:
        if not size:
            return None if path.suffix in _MAY_BE_EMPTY else "is empty"
        return None if _is_complete(path, size) else "is cut short or damaged"
    except OSError as error:
        if fs.is_transient(error):
            raise
        return f"cannot be read: {error.strerror or error}"
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, zipfile.BadZipFile):
        return "is cut short or damaged"


def check_written(folder: Path, names: Iterable[str]) -> None:
    """Raise if the server has less of one of these fsynced files than its format needs.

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
        list(pool.map(lambda name: fs.retried(lambda: check(name), folder), names))


def _has_known_format(path: Path, name: str) -> bool:
    """Return False for a script's own `.bin` or `.json`, which may hold anything."""
    is_essential = layouts.has_role(name, Role.ESSENTIAL)
    if path.suffix == ".safetensors":
        return True
    if path.suffix not in _TORCH_SAVES:
        return is_essential
    start = fs.read_head(path, len(_ZIP))
    return start == _ZIP or (is_essential and not any(start))


def read_json(path: Path) -> Any:
    return json.loads(fs.read_head(path, _MAX_READ))


def _is_complete(path: Path, size: int) -> bool:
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
