"""Has torch and safetensors write into the buffer of a background save, and not to the disk.

Upstream's saves pass their bytes through `torch.save`, `safetensors.torch.save_file`, or the
streams of torch's distributed checkpoint. These are replaced only while such a save runs, and only
for its own thread and staging. Whatever is unusual about a call leaves it to upstream.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from launch_safe.background import formats
from launch_safe.background.buffer import Source
from launch_safe.protocol.background import Format, Part
from launch_safe.runtime.background import Offer
from launch_safe.util import fs
from launch_safe.util.log import debug

if TYPE_CHECKING:
    from launch_safe.background.client import BackgroundSave

_OPEN_ARCHIVE = "_open_zipfile_writer"
_ARCHIVE_OPTIONS = ("get_crc32_options", "_get_storage_alignment")  # from torch 2.6 and 2.7
# The modules that bind `save_file` at their import.
_SAFETENSORS_USERS = (
    "safetensors.torch",
    "transformers.modeling_utils",
    "accelerate.utils.other",
    "peft.peft_model",
)
_SAFETENSORS_NATIVES = ("safe_open", "serialize_file")
_DCP = "torch.distributed.checkpoint.filesystem"
_OTHER_TORCH = "this torch is older than 2.3, or its `save` has changed inside"
_DEVICES = ("cpu", "cuda")


def offer(accelerator: Any, obstacle: str | None = None) -> Offer:
    if accelerator.distributed_type == "FSDP":  # Accelerate imports it only in its first save.
        importlib.import_module(_DCP)
    if obstacle or not _can_replay_archives():
        return Offer(_deferring, (), obstacle or _OTHER_TORCH)
    found = (getattr(sys.modules.get("safetensors"), name, None) for name in _SAFETENSORS_NATIVES)
    return Offer(_deferring, (getattr(torch.serialization, _OPEN_ARCHIVE), *filter(None, found)))


@contextlib.contextmanager
def _replaced(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Replace a function for this thread. `wrapper` gets the original, and the arguments."""
    original, thread, is_own = getattr(owner, name), threading.current_thread(), name in vars(owner)

    def patched(*args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is thread:
            return wrapper(original, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, patched)
    try:
        yield
    finally:
        setattr(owner, name, original) if is_own else delattr(owner, name)


@contextlib.contextmanager
def _deferring(save: BackgroundSave) -> Iterator[None]:
    wrappers: list[tuple[Any, str, Any]] = [(torch.serialization, _OPEN_ARCHIVE, _open_archive)]
    save_file = getattr(sys.modules.get(_SAFETENSORS_USERS[0]), "save_file", ...)
    for module in filter(None, map(sys.modules.get, _SAFETENSORS_USERS)):
        wrappers += [
            (module, n, _save_file) for n, each in vars(module).items() if each is save_file
        ]
    disk = getattr(sys.modules.get(_DCP), "FileSystem", None)
    if hasattr(disk, "create_stream"):
        wrappers.append((disk, "create_stream", _create_stream))
    with contextlib.ExitStack() as stack:
        for owner, name, wrapper in wrappers:
            stack.enter_context(_replaced(owner, name, functools.partial(wrapper, save)))
        yield


class _Records:
    """Stands in for torch's zip writer, and only notes what it is given."""

    def __init__(self) -> None:
        self.sources: list[tuple[str, Source]] = []
        self.options = [getattr(torch.serialization, n)() for n in _ARCHIVE_OPTIONS if _has(n)]

    def write_record(self, name: str, data: Any, size: int) -> None:
        self.sources.append(
            (name, Source(data.encode() if isinstance(data, str) else data, 0, size))
        )

    @contextlib.contextmanager
    def noting(self) -> Iterator[_Records]:
        """Once the pickle is written, keep torch from copying GPU storages to new memory."""

        def cpu(original: Callable[..., Any], storage: Any) -> Any:
            return (
                storage if self.sources and storage.device.type in _DEVICES else original(storage)
            )

        with _replaced(torch.UntypedStorage, "cpu", cpu):
            yield self

    def write(self, archive: Any) -> None:
        for name, (data, _, size) in self.sources:
            archive.write_record(name, data if isinstance(data, bytes) else data.cpu(), size)


def _has(name: str) -> bool:
    return hasattr(torch.serialization, name)


@functools.cache
def _can_replay_archives() -> bool:
    """Check on a sample that noting the records and writing them later gives torch's own bytes."""
    sample, stock, ours = {"a": torch.ones(3, device="cpu")}, io.BytesIO(), io.BytesIO()
    try:
        torch.save(sample, stock)
        records = _Records()
        with _replaced(torch.serialization, _OPEN_ARCHIVE, lambda *_: records.noting()):
            torch.save(sample, ours)
        stored = ((n, torch.UntypedStorage(list(s.data), device="cpu")) for n, s in records.sources)
        formats.write_archive(ours, records.options, stored)
    except Exception:
        debug("torch.save cannot be deferred", exc_info=True)
        return False
    return stock.getvalue() == ours.getvalue()


@contextlib.contextmanager
def _open_archive(save: BackgroundSave, original: Any, target: Any) -> Iterator[Any]:
    stream = getattr(target, "raw", target)  # The distributed checkpoint wraps its stream.
    is_item = isinstance(stream, _Stream) and type(target).__name__ in ("_Stream", "NoCloseWriter")
    path = save.takes(target)
    skips_data = getattr(getattr(torch.serialization, "_serialization_tls", None), "skip_data", 0)
    records = _Records()
    if not skips_data and ((is_item and records.options) or (path and _can_create(path))):
        with records.noting():
            yield records
        if blocks := save.copy(records.sources):
            if path:
                save.defer(path, [Part(Format.ARCHIVE, blocks, records.options)])
            else:
                stream.add_archive(blocks, records)
            return
        with original(target) as archive:
            records.write(archive)
    else:
        with original(target) as archive:
            yield archive


def _can_create(path: str) -> bool:
    """Leave it to upstream to overwrite a file, and to raise its own error for a missing folder."""
    return Path(path).parent.is_dir() and not Path(path).is_dir() and not fs.size(Path(path))


def _save_file(save: BackgroundSave, original: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("tensors", "filename", "metadata"), args), **kwargs)
    tensors, name, metadata = (given.pop(key, None) for key in ("tensors", "filename", "metadata"))
    path = save.takes(name)
    if path and not given and _can_create(path) and _are_plain(tensors, metadata or {}):
        sources = [
            (key, Source(t.untyped_storage(), t.storage_offset() * t.element_size(), t.nbytes))
            for key, t in tensors.items()
        ]
        if blocks := save.copy(sources):
            types = [(str(t.dtype).removeprefix("torch."), [*t.shape]) for t in tensors.values()]
            save.defer(path, [Part(Format.SAFETENSORS, blocks, types=types, metadata=metadata)])
            return None
    return original(*args, **kwargs)


def _are_plain(tensors: Any, metadata: Any) -> bool:
    """Return False for all that safetensors would refuse, or would have to convert."""
    if not (isinstance(tensors, dict) and isinstance(metadata, dict)):
        return False
    if not all(isinstance(text, str) for text in (*tensors, *metadata, *metadata.values())):
        return False
    for each in tensors.values():
        if type(each) not in (torch.Tensor, torch.nn.Parameter) or each.layout != torch.strided:
            return False
        if each.device.type not in _DEVICES or each.is_complex() or each.is_quantized:
            return False
        if not each.is_contiguous() or each.is_neg():
            return False
    spans = sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors.values() if t.nbytes)
    return all(end <= start for (_, end), (start, _) in zip(spans, spans[1:]))


def _create_stream(save: BackgroundSave, original: Any, disk: Any, path: Any, mode: str) -> Any:
    real = save.takes(path) if mode == "wb" and str(path).endswith(".distcp") else None
    return _Stream(save, real) if real else original(disk, path, mode)


class _Stream(io.RawIOBase):
    """A file of the distributed checkpoint, whose index holds the offset of each item."""

    def __init__(self, save: BackgroundSave, path: str) -> None:
        self._save, self._path, self._length = save, path, 0
        self._parts: list[Part] = []
        self._file = open(path, "ab")  # noqa: SIM115  For upstream's fsync, and if memory runs out.
        self._file.truncate(0)

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._length

    def fileno(self) -> int:
        return self._file.fileno()

    def write(self, data: Any) -> int:
        data = bytes(data)
        self._length += len(data)
        if blocks := self._save.copy([("", Source(data, 0, len(data)))]):
            self._parts.append(Part(Format.BYTES, blocks))
            return len(data)
        if self._parts:
            self._defer()
            self._save.write_now(self._path)
            self._file = open(self._path, "ab")  # noqa: SIM115
        return self._file.write(data)

    def add_archive(self, blocks: list[Any], records: _Records) -> None:
        """Find its length by a dry run, without the checksums that take the time."""
        counter, options = _Counter(), records.options
        archive: Any = torch._C.PyTorchFileWriter(counter, False, *options[1:])
        records.write(archive)
        archive.write_end_of_file()
        self._length += counter.length
        self._parts.append(Part(Format.ARCHIVE, blocks, options, self._length))

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._defer() if self._parts else self._file.close()

    def _defer(self) -> None:
        self._file.close()
        parts, self._parts = self._parts, []
        self._save.defer(self._path, parts)


class _Counter:
    length = 0

    def write(self, data: Any) -> None:
        self.length += len(data)
