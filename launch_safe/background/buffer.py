"""The memory into which a rank copies its tensors, and from which the writer process reads them.

It is a `memfd`: it has no name, so it goes with the last of the two processes, and the size of
/dev/shm does not limit it. It is kept between saves, since new pages take longer than the copy.

It is mapped through libc. A fork does not inherit the mapping, and there Python's `mmap` object
would, when collected, unmap whatever has taken its addresses.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from launch_safe.util import cgroup, procfs
from launch_safe.util.log import debug
from launch_safe.util.messages import byte_size

_ALIGNMENT = 64
_GROWTH = 128 << 20  # Between two such steps, a rank sees what its neighbours have taken.
_KEPT_FREE = 0.2  # of each limit
_WRITER_MEMORY = 300 << 20  # It imports torch.
_PER_THREAD = 16 << 20
_ROUNDING = 4 << 20  # So that a slightly longer pickle does not make it grow, and be pinned again.
_PORTABLE = 1  # cudaHostRegisterPortable
_MAY_MOVE = 1  # MREMAP_MAYMOVE
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


class MemoryShort(OSError):
    """There is no room for the buffer, or for more of it. The text says why."""


class Source(NamedTuple):
    """Bytes to copy: a stretch of a storage on the CPU or a GPU, or a `bytes`."""

    data: Any
    offset: int
    size: int


class Buffer:
    def __init__(self) -> None:
        _check_room(0)
        self.descriptor = _libc("memfd_create", b"launch-safe-save", _CLOSE_ON_EXEC)
        self.used = 0
        self._address = self._size = 0
        self._has_gpu_data = self._is_pinned = False

    def add(self, sources: Sequence[Source]) -> list[int]:
        """Copy the sources behind what it holds, and return their offsets."""
        offsets, end = [], self.used
        for source in sources:
            offsets.append(end)
            end += -(-source.size // _ALIGNMENT) * _ALIGNMENT
        if end >= self._size:
            self._grow((end // _ROUNDING + 1) * _ROUNDING)
        moves, devices = [], set()
        for offset, (data, start, size) in zip(offsets, sources):
            if isinstance(data, bytes):
                ctypes.memmove(self._address + offset, data, size)
            elif data.device.type == "cpu":
                moves.append((self._address + offset, data.data_ptr() + start, size))
            elif size:
                devices.add(data.device)
                whole = torch.empty(0, dtype=torch.uint8, device=data.device).set_(data)
                self._tensor(offset, size).copy_(whole[start : start + size], non_blocking=True)
        _move_all(moves)
        for device in devices:
            torch.cuda.current_stream(device).synchronize()
        self.used, self._has_gpu_data = end, self._has_gpu_data or bool(devices)
        return offsets

    def view(self) -> Any:
        """Return its bytes. The view is valid until the next `add`."""
        return (ctypes.c_char * self._size).from_address(self._address)

    def pin(self) -> None:
        """Let the GPU copy straight into it. torch's own pinned memory comes in powers of two."""
        if self._has_gpu_data and not self._is_pinned:
            error = int(torch.cuda.cudart().cudaHostRegister(self._address, self._size, _PORTABLE))
            debug("pinning %d bytes gives %d", self._size, error)
            self._is_pinned, self._has_gpu_data = not error, not error
            if error:
                _clear_cuda_error()

    def close(self) -> None:
        self._unpin()
        if self._size:
            _libc("munmap", self._address, self._size)
        os.close(self.descriptor)

    def _tensor(self, offset: int, size: int) -> torch.Tensor:
        return torch.frombuffer(self.view(), dtype=torch.uint8, count=size, offset=offset)

    def _unpin(self) -> None:
        if self._is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self._address)
            self._is_pinned = False

    def _grow(self, size: int) -> None:
        self._unpin()
        try:
            for start in range(self._size, size, _GROWTH):
                _check_room(size - start)
                os.posix_fallocate(self.descriptor, start, min(_GROWTH, size - start))
            if self._size:
                self._address = _libc("mremap", self._address, self._size, size, _MAY_MOVE)
            else:
                access = mmap.PROT_READ | mmap.PROT_WRITE
                self._address = _libc("mmap", 0, size, access, mmap.MAP_SHARED, self.descriptor, 0)
                _libc("madvise", self._address, size, mmap.MADV_DONTFORK)
        except OSError as error:
            os.ftruncate(self.descriptor, self._size)
            raise MemoryShort(f"memory is short ({error})" if error.errno else error) from None
        self._size = size


def _libc(name: str, *arguments: int | bytes) -> int:
    function = ctypes.CDLL(None, use_errno=True)[name]
    function.restype = ctypes.c_long if name in ("mmap", "mremap") else ctypes.c_int
    result = int(function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def _check_room(needed: int) -> None:
    """Leave room for the writer process, for this rank's peak, and a share of each limit."""
    fields = (procfs.field(os.getpid(), "status", name) for name in ("VmHWM", "VmRSS"))
    peak, now = (int(text.removesuffix("kB") or 0) for text in fields)  # gVisor has no peak.
    for limit, free in cgroup.memory():
        wanted = needed + _WRITER_MEMORY + 1024 * max(peak - now, 0) + int(_KEPT_FREE * limit)
        if free < wanted:
            left, whole, least = (byte_size(max(count, 0)) for count in (free, limit, wanted))
            raise MemoryShort(f"memory is short: {left} of {whole} are free, and not {least}")


def _move_all(moves: list[tuple[int, int, int]]) -> None:
    """Copy (target, source, size) by address, on as many threads as torch uses."""
    total = sum(size for _, _, size in moves)
    threads = max(min(torch.get_num_threads(), total // _PER_THREAD), 1)

    def move_share(number: int) -> None:
        first, last = total * number // threads, total * (number + 1) // threads
        for target, source, size in moves:
            if (start := max(first, 0)) < (end := min(last, size)):
                ctypes.memmove(target + start, source + start, end - start)
            first, last = first - size, last - size

    if threads == 1:
        move_share(0)
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(move_share, range(threads)))


def _clear_cuda_error() -> None:
    """CUDA keeps a failed call's error, and torch would raise it at the script's next kernel."""
    try:
        torch.zeros(1, device="cuda").add_(1)
    except RuntimeError:
        debug("CUDA's error is cleared")
