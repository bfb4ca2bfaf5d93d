"""Whether a file is complete in its own format. Only headers and ends are read, and no pickle."""

from __future__ import annotations

import json
import pickletools
import zipfile
from pathlib import Path
from typing import Any

from launch_safe import textfile

_MAX_READ = 256 << 20
_MAX_SAFETENSORS_HEADER = 100 << 20  # The format's own limit.
_ZIP, _PICKLE = b"PK", b"\x80"
_TORCH_SAVES = (".pt", ".pth", ".bin", ".pkl")


def flaw(path: Path, size: int) -> str | None:
    """What is wrong with it, as the end of a sentence that starts with its name."""
    try:
        if not size:
            return None if path.suffix == ".distcp" else "is empty"
        return None if _complete(path, size) else "is cut short or damaged"
    except OSError as error:
        return f"cannot be read: {error.strerror or error}"
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, zipfile.BadZipFile):
        return "is cut short or damaged"


def is_self_checking(path: Path) -> bool:
    """Whether `flaw` would notice a cut."""
    return path.suffix in (".json", ".safetensors", *_TORCH_SAVES) or path.name == ".metadata"


def read_json(path: Path) -> Any:
    return json.loads(textfile.head(path, _MAX_READ))


def _complete(path: Path, size: int) -> bool:
    if path.suffix == ".json":
        return size > _MAX_READ or isinstance(read_json(path), dict)
    with path.open("rb") as file:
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
            start = file.read(2)
            # The format of torch before 1.6 has no end mark to check.
            return bool(zipfile.ZipFile(file).namelist()) if start == _ZIP else start[:1] == _PICKLE
    return True
