"""Checks that a file is complete in its format. Only headers and ends are read, and no pickle."""

from __future__ import annotations

import json
import os
import pickletools
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import layouts
from launch_safe.checkpoint.layouts.base import Role
from launch_safe.util import fs

_MAX_READ = 256 << 20
_MAX_SAFETENSORS_HEADER = 100 << 20  # The format's own limit.
_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_MAY_BE_EMPTY = (".distcp", ".swp")
_TORCH_SAVES = (".pt", ".pth", ".bin", ".pkl")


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


def check_written(folder: Path, files: Iterable[str]) -> None:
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
        list(pool.map(lambda name: fs.retried(lambda: check(name), folder), files))


def _has_known_format(path: Path, name: str) -> bool:
    """Return False for a script's own `.bin` or `.json`, which may hold anything."""
    is_essential = layouts.has_role(name, Role.ESSENTIAL)
    if path.suffix == ".safetensors":
        return True
    if path.suffix not in _TORCH_SAVES:
        return is_essential
    start = fs.read_head(path, len(_ZIP))
    return start == _ZIP or (is_essential and not any(start))


def is_self_checking(path: Path) -> bool:
    """Return whether `corruption` would notice that the file is cut short."""
    return path.suffix in (".json", ".safetensors", *_TORCH_SAVES) or path.name == ".metadata"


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
