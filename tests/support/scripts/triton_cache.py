"""Ranks of two nodes write the same files in a Triton cache."""

import fcntl
import os
import sys

from deepspeed.ops.transformer.inference.triton.matmul_ext import AutotuneCacheManager
from forks import Fork, pause, report
from triton.runtime.cache import FileCacheManager


def kernel_being_read():
    """On another node, a file that has lost its last name is stale."""
    cache = FileCacheManager("key")
    with open(cache.put(b"code", "kernel.cubin"), "rb") as reader:
        Fork(cache.put, b"code", "kernel.cubin").next()
        return "kept" if os.fstat(reader.fileno()).st_nlink else "lost"


def kernel_changed():
    cache = FileCacheManager("other")
    cache.put("old", "kernel.json")
    with open(cache.put("new", filename="kernel.json", binary=False)) as file:
        return [file.read(), os.listdir(cache.cache_dir)]


def put_table(table, slow):
    fcntl.flock = lambda *_: None  # As between the nodes of a disk whose locks are local.
    if slow:
        sys.addaudithook(lambda event, _: pause() if event == "os.rename" else None)
    AutotuneCacheManager("table").put(table)
    return "written"


def table():
    AutotuneCacheManager("table").put({})
    slow = Fork(put_table, {"by": "slow"}, True)
    assert slow.next() == "paused"
    results = [Fork(put_table, {"by": "fast"}, False).next(), slow.resume()]
    return [*results, AutotuneCacheManager("table").load()]


def table_cut_short():
    cache = AutotuneCacheManager("short")
    cache.put({"by": "someone"})
    os.truncate(cache.file_path, 5)
    return Fork(cache.load).next()


report(kernel_being_read, kernel_changed, table, table_cut_short)
