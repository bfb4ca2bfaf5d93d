"""The manifest: one JSON file that says what a checkpoint held when it was committed.

docs/checkpoints.md gives the format. A manifest is read as untrusted input.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import files, layouts
from launch_safe.util import fs
from launch_safe.util.messages import warn
from launch_safe.util.polling import poll

VERSION = 1
MAX_BYTES = 32 << 20


class Damaged(ValueError):
    """The text says how."""


class Newer(ValueError):
    """A later release wrote it."""


@dataclass(frozen=True)
class Entry:
    size: int
    sha256: str | None = None
    elsewhere: bool = False  # a shard on another node's disk


@dataclass(frozen=True)
class Manifest:
    id: str  # the same in every storage group's copy of one save
    kind: str
    step: int | None
    ranks: int
    time: float  # since 1970; it rises with each commit in a folder, whatever the clocks say
    run: str
    call: int  # which `train()` of the run wrote it
    files: dict[str, Entry] = field(default_factory=dict)
    # How many more are on other nodes' disks, and not among `files`.
    unlisted_shards: int = 0
    unlisted_random_states: int = 0
    # Identifies the training that wrote it; `runs.ownership` reads it. Empty if that is not known.
    training: dict[str, Any] = field(default_factory=dict)

    @property
    def shards_elsewhere(self) -> int:
        return self.unlisted_shards + sum(entry.elsewhere for entry in self.files.values())

    @property
    def is_partial(self) -> bool:
        """Whether the save has files that this disk has not."""
        return bool(self.shards_elsewhere or self.unlisted_random_states)

    def among_elsewhere(self, found: Iterable[str]) -> list[str]:
        """Those of these names whose files, in this save, are on other disks."""
        folders = {name.partition("/")[0] for name in self.files if layouts.is_zero_shard(name)}

        def is_elsewhere(name: str) -> bool:
            if name in self.files:
                return self.files[name].elsewhere
            if layouts.is_zero_shard(name):
                return bool(self.unlisted_shards) and name.partition("/")[0] in folders
            return bool(self.unlisted_random_states) and layouts.is_rng(name)

        return list(filter(is_elsewhere, found))

    def to_json(self) -> dict[str, Any]:
        files = {
            name: {key: value for key, value in asdict(entry).items() if value or key == "size"}
            for name, entry in sorted(self.files.items())
        }
        return {"version": VERSION, **vars(self), "files": files}

    @classmethod
    def from_json(cls, data: Any) -> Manifest:
        if _field(data, "version", int) > VERSION:
            raise Newer(f"its manifest has version {data['version']}, from a later launch-safe")
        files = {
            checked_name(name): Entry(
                _field(entry, "size", int),
                _field(entry, "sha256", str, type(None)),
                bool(_field(entry, "elsewhere", bool, type(None))),
            )
            for name, entry in _field(data, "files", dict).items()
        }
        return cls(
            id=_field(data, "id", str),
            kind=_field(data, "kind", str),
            step=_field(data, "step", int, type(None)),
            ranks=_field(data, "ranks", int),
            time=_field(data, "time", int, float),
            run=_field(data, "run", str),
            call=_field(data, "call", int),
            files=files,
            unlisted_shards=_field(data, "unlisted_shards", int, type(None)) or 0,
            unlisted_random_states=_field(data, "unlisted_random_states", int, type(None)) or 0,
            training=_field(data, "training", dict, type(None)) or {},
        )


def _field(data: Any, key: str, *kinds: type) -> Any:
    value = data.get(key) if isinstance(data, dict) else ...
    if type(value) not in kinds or (isinstance(value, (int, float)) and not 0 <= value < 2**63):
        raise Damaged(f"has no valid {key!r}")
    return value


def checked_name(name: str) -> str:
    """A name that stays inside its folder."""
    if "\0" in name or any(part in ("", ".", "..") for part in name.split("/")):
        raise Damaged(f"names {name[:80]!r}, which is no path inside the checkpoint")
    try:
        name.encode(errors="surrogateescape")
    except UnicodeError:
        raise Damaged(f"names {name[:80]!a}, which is no file name") from None
    return name


def read(checkpoint: Path) -> Manifest | None:
    """None if it has none. An I/O error that may pass is raised as it is."""
    path = checkpoint / files.MANIFEST
    size = fs.size(path, strict=True)
    if size is None:
        if path.is_symlink() or path.exists():
            raise Damaged("is not a regular file")
        return None
    if size > MAX_BYTES:
        raise Damaged(f"is over {MAX_BYTES >> 20} MB")
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        if fs.is_transient(error):
            raise
        raise Damaged(f"cannot be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise Damaged("is not valid JSON") from error
    return Manifest.from_json(data)


def peek(checkpoint: Path) -> Manifest | None:
    """None also if it cannot be read."""
    try:
        return fs.retried(lambda: read(checkpoint), checkpoint)
    except (ValueError, OSError):
        return None


def write(path: Path, manifest: Manifest) -> None:
    fs.write(path, json.dumps(manifest.to_json(), indent=1) + "\n")


_HEAD, _END = 256, b"\n}\n"  # A manifest as we write it has its id early on, and ends so.


def await_visible(checkpoint: Path, save_id: str | None, sizes: Mapping[str, int]) -> None:
    """On a node that did not write it: return once this node sees the checkpoint as it is."""

    def current() -> bool:
        fs.refresh(checkpoint.parent)
        fs.refresh(checkpoint)
        if save_id is None:
            return checkpoint.is_dir()
        if not _shows_manifest(checkpoint, save_id) or (checkpoint / files.INCOMPLETE).exists():
            return False
        return all(fs.has_size(checkpoint / name, size) for name, size in sizes.items())

    if not poll(current, timeout=fs.LONGEST_LAG):
        warn(f"{os.uname().nodename} does not see {checkpoint} after {fs.LONGEST_LAG:.0f} s")


def _shows_manifest(checkpoint: Path, save_id: str) -> bool:
    """It names every rank's files, so its two ends are tried before the whole."""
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
