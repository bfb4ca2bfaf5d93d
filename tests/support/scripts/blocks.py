"""`main_process_first` scenarios: blocks.py API SCENARIO..."""

import contextlib
import multiprocessing
import os
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import PartialState
from common import RANK, record

api, *scenarios = sys.argv[1:]
if "slow" in scenarios:
    dist.init_process_group("gloo", timeout=timedelta(seconds=30))
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
if api == "accelerate":
    state = PartialState(cpu=True)
    blocks = {"global": state.main_process_first, "local": state.local_main_process_first}
else:
    from transformers import TrainingArguments

    args = TrainingArguments("out", use_cpu=True, report_to=[])
    blocks = {
        "global": lambda: args.main_process_first(local=False),
        "local": lambda: args.main_process_first(desc="work"),
    }


def build(cache, seconds=0.4):
    """Whether this rank had to build the cache."""
    if os.path.exists(cache):
        return False
    time.sleep(seconds)
    os.makedirs(os.path.dirname(cache) or ".", exist_ok=True)
    torch.save(1, cache)
    return True


def order(block, kind):
    with block():
        start = time.time()
        time.sleep(0.2)
        return start, time.time()


def shared(block, kind):
    with block():
        return build(f"cache-{kind}")


def private(block, kind):
    with block():
        return build(f"{os.environ['PRIVATE']}/cache-{kind}")


def lagging(block, kind):
    cache = f"{os.environ['LAGGING']}/cache-{kind}"
    os.path.exists(cache)  # The disk now remembers that it is missing.
    dist.barrier()
    with block():
        return build(cache)


def nested(block, kind):
    with block(), blocks["global"](), blocks["local"]():
        return build(f"nested-{kind}")


def slow(block, kind):
    with block():
        return build(f"{os.environ['PRIVATE']}/slow-{kind}", seconds=3)


def barrier(block, kind):
    with block():
        dist.barrier()
    total = torch.ones(1)
    dist.all_reduce(total)
    return int(total)


def reduce_among_leaders(block, kind):
    """ZeRO-3 loading with one rank per node: all ranks are leaders, and need each other."""
    total = torch.ones(1)
    with blocks["local"]():
        dist.all_reduce(total)
    return int(total)


def caught(block, kind):
    with contextlib.suppress(KeyError), block():
        if RANK == 0:
            raise KeyError
        return "ran"
    return "caught"


def all_catch(block, kind):
    with contextlib.suppress(KeyError), block():
        raise KeyError
    return "caught"


def exits(block, kind):
    with block():
        if RANK == 0:
            sys.exit(0)
        record(ran=True)
    sys.exit(0)


def raises(block, kind):
    with block():
        if os.environ["CULPRIT"] == str(RANK):
            raise KeyError("planted")
        Path(f"ran-{RANK}").touch()
    time.sleep(5)


def dies(block, kind):
    with block():
        if os.environ["CULPRIT"] == str(RANK):
            os.kill(os.getpid(), 9)
        Path(f"ran-{RANK}").touch()


def _in_worker(kind):
    with blocks[kind]():
        return socket.gethostname()


def worker(block, kind):
    if RANK == 0:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply(_in_worker, [kind])
    return None


results = {}
for scenario in scenarios:
    for kind, block in blocks.items():
        results[f"{scenario} {kind}"] = globals()[scenario](block, kind)
        if dist.is_initialized():
            dist.barrier()
record(**results)
if dist.is_initialized():
    dist.destroy_process_group()
