"""The all-reduce and the speed trials. They run in a child of each rank.

Each figure is the best of many tries, since noise only ever makes a try slower.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from launch_safe.distributed.job import current_job
from launch_safe.doctor import hosts
from launch_safe.doctor.findings import Facts
from launch_safe.protocol.codec import Name

_MB = 1 << 20
# By device type: the largest all-reduce, a message between two nodes, and a matrix's side.
_SIZES = {"cpu": (16 * _MB, 2 * _MB, 256), "cuda": (256 * _MB, 32 * _MB, 2048)}
_TRIAL = 0.15  # seconds
_PASSES = 2
_LONG_ENOUGH = 0.1  # an all-reduce that takes this long is not tried in a larger size


def own_device() -> Any:
    if hosts.wants_cpu() or not torch.cuda.is_available():
        return torch.device("cpu")
    local_rank = int(os.environ["LOCAL_RANK"]) if current_job() else 0
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def ring(leaders: list[int]) -> list[tuple[int, int]]:
    """Pairs that give each node two partners, in an order in which many can run at once."""
    pairs = list(zip(leaders, leaders[1:]))
    return pairs[::2] + pairs[1::2] + ([(leaders[-1], leaders[0])] if len(leaders) > 2 else [])


def _timed(device: Any, action: Callable[..., object], *args: Any) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    action(*args)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def _flops(device: Any) -> float:
    side = _SIZES[device.type][2]
    matrix = torch.ones(side, side, device=device)
    best = _timed(device, torch.mm, matrix, matrix)  # It loads the kernels.
    end = time.monotonic() + _TRIAL
    while time.monotonic() < end:
        best = min(best, _timed(device, torch.mm, matrix, matrix))
    return 2 * side**3 / best


def _slowest(device: Any, seconds: float) -> float:
    value = torch.tensor([seconds], device=device)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return value.item()


def _all_reduce(device: Any, size: int, tries: int) -> float:
    """Each element has a sum that float32 holds exactly, so any order of adding must give it."""
    pattern = (torch.arange(size // 4, dtype=torch.int32, device=device) % 251 + 1).float()
    weights = [rank % 3 + 1 for rank in range(dist.get_world_size())]
    best = math.inf
    for _ in range(tries):
        values = pattern * weights[dist.get_rank()]
        _slowest(device, 0.0)  # Start together.
        best = min(best, _slowest(device, _timed(device, dist.all_reduce, values)))
        if wrong := int((values != pattern * sum(weights)).sum()):
            raise ArithmeticError(f"{wrong} of {len(values)} sums are wrong")
    return best


def _link(device: Any, first: int, second: int) -> float:
    """Bytes a second, there and back. The message's first element says whether another follows."""
    size = _SIZES[device.type][1]
    message = torch.ones(size // 4, device=device)

    def lead() -> None:
        dist.send(message, second)
        dist.recv(message, second)

    def echo() -> None:
        dist.recv(message, first)
        dist.send(message, first)

    leads = dist.get_rank() == first
    best = _timed(device, lead if leads else echo)  # It waits for the partner, and connects.
    end = time.monotonic() + _TRIAL
    while message[0].item():
        if leads and time.monotonic() > end:
            message[0] = 0
        best = min(best, _timed(device, lead if leads else echo))
    return 2 * size / best


def run(timeout: float) -> Iterator[Facts]:
    yield {"stage": "opening the device"}
    torch.set_num_threads(1)
    job, device = current_job(), own_device()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    backend = "nccl" if device.type == "cuda" else "gloo"
    flops = _flops(device)
    yield {"device": str(device), "device_name": name, "backend": backend, "flops": flops}

    yield {"stage": "connecting to the other ranks"}
    rank, size, store = 0, 1, dist.HashStore()
    if job:
        keys = job.rounds.under(Name("doctor/group"))
        rank, size, store = job.rank, job.world_size, keys.for_torch(Name("torch"))
        keys.barrier("opened", size)
        if keys.propose("backend", backend) != backend:
            raise RuntimeError("some ranks have a GPU and others have none")
    # The rank's own limit comes first: it can say where each rank stands.
    patience = timedelta(seconds=2 * timeout + 60)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=patience)

    yield {"stage": "in the all-reduce"}
    latency, amount = _all_reduce(device, 4, tries=10), _MB
    while (seconds := _all_reduce(device, amount, tries=3)) < _LONG_ENOUGH:
        if amount >= _SIZES[device.type][0]:
            break
        amount *= 4
    yield {"latency": latency, "bytes": amount, "seconds": seconds, "stage": "timing the links"}

    pairs = [pair for pair in ring(job.leaders() if job else []) if rank in pair]
    links = dict.fromkeys(pairs, 0.0)
    for _ in range(_PASSES):
        links = {pair: max(links[pair], _link(device, *pair)) for pair in pairs}
        _slowest(device, 0.0)
    own = [[second, speed] for (first, second), speed in links.items() if first == rank]
    yield {"links": own, "flops": max(flops, _flops(device))}
