"""Faults as they look under NCCL, one in each attempt, in the order of the arguments.

A collective is queued, and the rank blocks later in the script. An error aborts the process from a
native thread, after the lines that torch's watchdog and the C++ runtime print.
"""

import ctypes
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

TIMEOUT = (
    "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=21, OpType=ALLREDUCE, "
    "NumelIn=1, NumelOut=1, Timeout(ms)=20000) ran for 20008 milliseconds before timing out."
)
ASSERTION = (
    "IndexKernel.cu:113: operator(): block: [0,0,0], thread: [0,0,0] Assertion `i < n` failed."
)


def item(work):
    work.wait()


def load_batch():
    time.sleep(600)


def abort(message):
    prefix = "[PG ID 0 PG GUID 0(default_pg) Rank 0] Process group watchdog thread terminated"
    print("terminate called after throwing an instance of 'c10::DistBackendError'", file=sys.stderr)
    print(f"  what():  {prefix} with exception: {message}\nframe #0: ...", file=sys.stderr)
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None)


def queue(group=None):
    return dist.all_reduce(torch.zeros(1), group=group, async_op=True)


def stuck():
    """Neither rank is ahead, and neither's collective ends."""
    groups = [dist.new_group(), dist.new_group()]
    item(queue(groups[rank]))


def subgroup():
    group = dist.new_group([0, 1])
    (item(queue(group)) if rank == 0 else load_batch())


def watchdog_timeout():
    if rank == 1:
        load_batch()
    work = queue()
    time.sleep(0.5)
    abort(TIMEOUT)
    item(work)


def gloo_timeout():
    group = dist.new_group(timeout=timedelta(seconds=2))
    dist.all_reduce(torch.zeros(1), group=group) if rank == 0 else load_batch()


def device_assert():
    if rank == 1:
        print(ASSERTION, file=sys.stderr)
        abort("CUDA error: device-side assert triggered")
        load_batch()
    item(queue())


def leave():
    """Its child keeps the sockets open, so the peer gets no error, as within a node under NCCL."""
    if rank == 1:
        if not os.fork():
            with open("child", "w") as file:
                file.write(str(os.getpid()))
            time.sleep(60)
        os._exit(0)
    item(queue())


def own_work():
    """The small one ends first, so gloo's status shows unfinished work from then on."""
    works = [dist.all_reduce(torch.zeros(size), async_op=True) for size in (10**7, 1)]
    for work in works:
        work.wait()
    time.sleep(5)


def last_rank_works_on():
    """No fault: rank 1 leaves before its last collectives have been counted."""
    (dist.send if rank else dist.recv)(torch.zeros(1), 1 - rank)
    for work in [dist.all_reduce(torch.zeros(size), async_op=True) for size in (10**6, 1)]:
        work.wait()
    time.sleep(12) if rank == 0 else os._exit(0)


fault, rank = sys.argv[1 + int(os.environ["LAUNCH_SAFE_ATTEMPT"])], int(os.environ["RANK"])
dist.init_process_group("gloo")
dist.barrier()
globals()[fault]()
