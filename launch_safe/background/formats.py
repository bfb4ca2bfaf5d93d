"""Writes a file from its parts in the buffer, with the writers of torch and safetensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import torch

from launch_safe.protocol.background import Format, Part


def write_file(path: str, parts: Sequence[Part], memory: Any) -> None:
    """Replace the empty file that holds its place. `memory` has the buffer's bytes."""
    Path(path).unlink(missing_ok=True)  # Mountpoint for S3 overwrites no file.
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    if parts and parts[0].format is Format.SAFETENSORS:
        _write_safetensors(path, parts[0], storage)
        return
    with Path(path).open("wb") as file:
        for part in parts:
            if part.format is Format.ARCHIVE:
                records = ((name, storage[at : at + size]) for name, at, size in part.blocks)
                write_archive(file, part.options, records)
            else:
                file.writelines(memoryview(memory)[at : at + size] for _, at, size in part.blocks)
            if part.end not in (None, file.tell()):
                raise OSError(f"an item of {path} has another length than its index says")


def write_archive(file: IO[bytes], options: Sequence[Any], records: Iterable[Any]) -> None:
    """Write (name, storage) pairs as `torch.save` does."""
    archive: Any = torch._C.PyTorchFileWriter(file, *options)
    try:
        for name, storage in records:
            archive.write_record(name, storage, storage.nbytes())
    except BaseException:
        with contextlib.suppress(Exception):  # In its destructor, an error would abort the process.
            archive.write_end_of_file()
        raise
    archive.write_end_of_file()


def _write_safetensors(path: str, part: Part, storage: Any) -> None:
    from safetensors.torch import save_file

    tensors = {}
    for (name, at, size), (dtype, shape) in zip(part.blocks, part.types):
        empty = torch.empty(0, dtype=getattr(torch, dtype), device="cpu")
        tensors[name] = empty.set_(storage[at : at + size], 0, shape)
    save_file(tensors, path, part.metadata)
