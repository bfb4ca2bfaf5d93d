"""The buffer of a background save, in a process that forks as a data loader does."""

import gc
import mmap
import os

import pytest
import torch

from launch_safe.background.buffer import Buffer, Source

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def source(tensor):
    return Source(tensor.untyped_storage(), 0, tensor.nbytes)


def test_it_keeps_its_bytes_as_it_grows():
    buffer, tensors = Buffer(), [torch.rand(size) for size in (3, 0, 5_000_000, 9_000_001)]
    offsets = [at for tensor in tensors for at in buffer.add([source(tensor)])]
    for at, tensor in zip(offsets, tensors):
        assert buffer.view()[at : at + tensor.nbytes] == tensor.numpy().tobytes()
    buffer.close()


def test_a_fork_that_collects_it_keeps_its_own_memory():
    buffer = Buffer()
    buffer.add([source(torch.ones(10_000_000))])
    if not (pid := os.fork()):
        pieces = [mmap.mmap(-1, 1 << 20) for _ in range(2000)]  # Some take its addresses.
        del buffer
        gc.collect()
        os._exit(sum(piece[0] for piece in pieces))
    assert os.waitpid(pid, 0)[1] == 0
    buffer.close()
