"""Times a matrix product, an all-reduce and the links between nodes, in a child of each rank.

Each figure is the best of many tries, since noise only ever makes a try slower.
"""

import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from launch_safe.distributed.job import current_job
from launch_safe.doctor import hosts
from launch_safe.protocol import doctor as keys
from launch_safe.protocol.doctor import AllReduce, ChildReport, Rank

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


def _ring(leaders: list[int]) -> list[tuple[int, int]]:
    """Return pairs that give each node two partners, in an order in which many can run at once."""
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
    """Return the best time. Raise if a sum is wrong: float32 holds each exactly, in any order."""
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
    """Return the bytes a second between two ranks. Called on both."""
    size = _SIZES[device.type][1]
    message = torch.ones(size // 4, device=device)
    leads = dist.get_rank() == first

    def round_trip() -> None:
        for transfer in (dist.send, dist.recv) if leads else (dist.recv, dist.send):
            transfer(message, second if leads else first)

    best = _timed(device, round_trip)  # It waits for the partner, and connects.
    end = time.monotonic() + _TRIAL
    while message[0].item():  # The first element says whether another message follows.
        if leads and time.monotonic() > end:
            message[0] = 0
        best = min(best, _timed(device, round_trip))
    return 2 * size / best


def run(own: Rank, timeout: float) -> Iterator[ChildReport]:
    yield ChildReport("opening the device")
    torch.set_num_threads(1)
    job, device = current_job(), own_device()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    backend = "nccl" if device.type == "cuda" else "gloo"
    flops = _flops(device)
    own = replace(own, device=str(device), device_name=name, flops=flops)

    yield ChildReport("connecting to the other ranks", own, result := AllReduce(backend))
    size, store = 1, dist.HashStore()
    if job:
        size, store = job.world_size, job.rounds.for_torch(keys.PROCESS_GROUP)
        job.rounds.barrier(keys.DEVICES_OPENED, size)
        if job.rounds.propose(keys.BACKEND, backend) != backend:
            raise RuntimeError("some ranks have a GPU and others have none")
    # The parent's timeout must come first: it can say how far each rank has come.
    limit = timedelta(seconds=2 * timeout + 60)
    dist.init_process_group(backend, store=store, rank=own.rank, world_size=size, timeout=limit)

    yield ChildReport("in the all-reduce", own, result)
    latency, amount = _all_reduce(device, 4, tries=10), _MB
    while (seconds := _all_reduce(device, amount, tries=3)) < _LONG_ENOUGH:
        if amount >= _SIZES[device.type][0]:
            break
        amount *= 4
    if size > 1:
        # As nccl-tests count it: what each rank sends in a ring.
        bus_speed = 2 * (size - 1) / size * amount / seconds
        result = AllReduce(backend, None, latency, amount, seconds, bus_speed)

    yield (report := ChildReport("timing the links", own, result))
    links = {pair: 0.0 for pair in _ring(job.leaders() if job else []) if own.rank in pair}
    for _ in range(_PASSES):
        links = {pair: max(speed, _link(device, *pair)) for pair, speed in links.items()}
        _slowest(device, 0.0)
    link = next(((to, speed) for (first, to), speed in links.items() if first == own.rank), None)
    yield replace(report, rank=replace(own, flops=max(flops, _flops(device))), link=link)
