"""Whether a file is complete in its own format. Only headers and ends are read, and no pickle."""

from __future__ import annotations

import json
import os
import pickletools
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from launch_safe import textfile
from launch_safe.checkpoint import disk, mounts, names

_MAX_READ = 256 << 20
_MAX_SAFETENSORS_HEADER = 100 << 20  # The format's own limit.
_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_MAY_BE_EMPTY = (".distcp", ".swp")
_TORCH_SAVES = (".pt", ".pth", ".bin", ".pkl")


def flaw(path: Path, size: int) -> str | None:
    """What is wrong with it, as the end of a sentence that starts with its name.

    An I/O error that may pass says nothing about the file, and is raised.
    """
    try:
        if not size:
            return None if path.suffix in _MAY_BE_EMPTY else "is empty"
        return None if _complete(path, size) else "is cut short or damaged"
    except OSError as error:
        if disk.is_transient(error):
            raise
        return f"cannot be read: {error.strerror or error}"
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, zipfile.BadZipFile):
        return "is cut short or damaged"


def check_written(folder: Path, files: Iterable[str]) -> None:
    """Raise if the disk has less of one of these flushed files than its format needs.

    sshfs, and NFS under a quota, can report a failed write only at `close()`, where torch and
    safetensors do not look.
    """
    remote = mounts.may_lag(str(folder))

    def check(name: str) -> None:
        path = folder / name
        if remote:
            disk.drop_cache(path)
        if _has_known_format(path, name) and (why := flaw(path, path.stat().st_size)):
            raise OSError(f"{name} {why} on the disk, although its writer reported no error")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: disk.retried(lambda: check(name), folder), files))


def _has_known_format(path: Path, name: str) -> bool:
    """A script's own `.bin` or `.json` may hold anything."""
    if path.suffix == ".safetensors":
        return True
    if path.suffix not in _TORCH_SAVES:
        return names.is_essential(name)
    start = textfile.head(path, len(_ZIP))
    return start == _ZIP or (names.is_essential(name) and not any(start))


def is_self_checking(path: Path) -> bool:
    """Whether `flaw` would notice a cut."""
    return path.suffix in (".json", ".safetensors", *_TORCH_SAVES) or path.name == ".metadata"


def read_json(path: Path) -> Any:
    return json.loads(textfile.head(path, _MAX_READ))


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
