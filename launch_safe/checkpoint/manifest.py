"""Reads and writes the manifest, which says what a checkpoint held when it was committed.

docs/checkpoints.md gives the format. A manifest is read as untrusted input.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from launch_safe.checkpoint import files, layouts
from launch_safe.checkpoint.layouts.base import Role
from launch_safe.protocol import codec
from launch_safe.protocol.checkpoint import Entry, Manifest, NodePlan, Origin, Training
from launch_safe.util import fs
from launch_safe.util.messages import warn

VERSION = 1
MAX_BYTES = 32 << 20
_HEAD, _END = 256, b"\n}\n"  # A manifest as we write it has its id early on, and ends so.


class Damaged(ValueError):
    """The manifest is corrupt. The text says how."""


class Newer(ValueError):
    """A later release wrote the manifest."""


def parse(text: bytes) -> Manifest:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Damaged("is not valid JSON") from error
    try:
        version = codec.decode(int, codec.decode(dict[str, object], data).get("version"))
        if version > VERSION:
            raise Newer(f"its manifest has version {version}, from a later launch-safe")
        record = codec.decode(Manifest, {**data, "training": None})
    except codec.DecodeError as error:
        raise Damaged(f"has no valid {error.field or 'version'!r}") from None
    sizes = (("size", entry.size) for entry in record.files.values())
    of_loop = vars(record.loop).items() if record.loop else ()
    for key, value in (("version", version), *vars(record).items(), *of_loop, *sizes):
        if isinstance(value, (int, float)) and not 0 <= value < 2**63:
            raise Damaged(f"has no valid {key!r}")
    for name in record.files:
        checked_name(name)
    with contextlib.suppress(codec.DecodeError):  # It is empty where no training is known.
        record = replace(record, training=codec.decode(Training, data.get("training")))
    return record


def checked_name(name: str) -> str:
    """Return `name`, or raise if it leads outside its folder."""
    if "\0" in name or any(part in ("", ".", "..") for part in name.split("/")):
        raise Damaged(f"names {name[:80]!r}, which is no path inside the checkpoint")
    try:
        name.encode(errors="surrogateescape")
    except UnicodeError:
        raise Damaged(f"names {name[:80]!a}, which is no file name") from None
    return name


def read(checkpoint: Path) -> Manifest | None:
    """Read a checkpoint's manifest; None if it has none. A transient I/O error is raised."""
    path = checkpoint / files.MANIFEST
    size = fs.size(path, strict=True)
    if size is None:
        if path.is_symlink() or path.exists():
            raise Damaged("is not a regular file")
        return None
    if size > MAX_BYTES:
        raise Damaged(f"is over {MAX_BYTES >> 20} MB")
    try:
        return parse(path.read_bytes())
    except OSError as error:
        if fs.is_transient(error):
            raise
        raise Damaged(f"cannot be read: {error.strerror}") from error


def peek(checkpoint: Path) -> Manifest | None:
    """Read it, or return None if that fails in any way."""
    with contextlib.suppress(ValueError, OSError):
        return fs.retried(lambda: read(checkpoint), checkpoint)
    return None


def write(path: Path, record: Manifest) -> None:
    entries = {
        name: {key: value for key, value in vars(entry).items() if value or key == "size"}
        for name, entry in sorted(record.files.items())
    }
    training = vars(record.training) if record.training else {}
    data = {"version": VERSION, **vars(record), "files": entries, "training": training}
    if record.loop:
        data["loop"] = vars(record.loop)
    else:
        del data["loop"]
    fs.write(path, json.dumps(data, indent=1) + "\n")


def origin(checkpoint: Path) -> Origin | None:
    """Return who saved the checkpoint, or None if it has no manifest that can be read."""
    if not (saved := peek(checkpoint)):
        return None
    has_optimizer = any(name == "scheduler.pt" or "optim" in name for name in saved.files)
    return Origin(checkpoint.name, saved.run, saved.call, saved.time, has_optimizer, saved.training)


def for_writer(record: Manifest, plan: NodePlan, entries: Mapping[str, Entry]) -> Manifest:
    """Return the manifest of one storage group's copy, which holds `entries`."""
    elsewhere = {name: Entry(size, elsewhere=True) for name, size in plan.elsewhere.items()}
    return replace(
        record,
        files={**elsewhere, **entries},
        unlisted_shards=plan.unlisted_shards,
        unlisted_random_states=plan.unlisted_random_states,
    )


def among_elsewhere(record: Manifest, names: Iterable[str]) -> list[str]:
    """Select the names whose files, in this save, are in other storage groups."""
    folders = {name.partition("/")[0] for name in layouts.with_role(record.files, Role.SHARD)}

    def is_elsewhere(name: str) -> bool:
        if name in record.files:
            return record.files[name].elsewhere
        if layouts.has_role(name, Role.SHARD):
            return bool(record.unlisted_shards) and name.partition("/")[0] in folders
        is_of_rank = layouts.has_role(name, Role.RNG | Role.POSITION)
        return is_of_rank and bool(record.unlisted_random_states)

    return list(filter(is_elsewhere, names))


def await_visible(checkpoint: Path, save_id: str | None, sizes: Mapping[str, int]) -> None:
    """Wait until this node sees the checkpoint as it is. Called on nodes that have no writer."""

    def is_current() -> bool:
        if save_id is None:
            return checkpoint.is_dir()
        if not _shows_manifest(checkpoint, save_id) or (checkpoint / files.INCOMPLETE).exists():
            return False
        return all(fs.has_size(checkpoint / name, size) for name, size in sizes.items())

    if not fs.wait_for(checkpoint, is_current, refreshed=[checkpoint.parent, checkpoint]):
        warn(f"{os.uname().nodename} does not see {checkpoint} after {fs.LONGEST_LAG:.0f} s")


def _shows_manifest(checkpoint: Path, save_id: str) -> bool:
    """Check the id. A manifest names every rank's files, so its two ends are tried first."""
    path = checkpoint / files.MANIFEST
    fs.refresh(path)
    if size := fs.size(path):
        with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
            head = file.read(_HEAD)
            file.seek(size - len(_END))
            if f'\n "id": "{save_id}",'.encode() in head and file.read() == _END:
                return True
    record = peek(checkpoint)
    return record is not None and record.id == save_id
