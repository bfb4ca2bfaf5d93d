"""Two ranks make groups. Then rank 0 alone starts a collective in each, and sees which expire."""

import json
import multiprocessing
import os
import re
import socket
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from forks import Fork, pause
from transformers import TrainingArguments

TIMEOUT, OWN = 3, timedelta(seconds=900)

if "zero" in sys.argv:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes a minute to build.


def arguments(**more):
    return TrainingArguments("out", use_cpu=True, report_to=[], **more)


def cpu_path():
    arguments(ddp_timeout=TIMEOUT)
    arguments()
    return {"world": dist.group.WORLD, "later": dist.new_group(), "own": dist.new_group(None, OWN)}


def made_before():
    dist.init_process_group("gloo")
    groups = {"world": dist.group.WORLD, "earlier": dist.new_group()}
    groups |= {"own": dist.new_group(timeout=OWN), "changed": dist.new_group()}
    dist.distributed_c10d._set_pg_timeout(OWN, groups["changed"])
    if dist.get_rank() == 0:
        arguments(ddp_timeout=TIMEOUT)
    return groups


def own_world():
    dist.init_process_group("gloo", timeout=OWN)
    arguments(ddp_timeout=TIMEOUT)
    return {"own": dist.group.WORLD}


def not_set():
    arguments()
    return {"world": dist.group.WORLD, "later": dist.new_group()}


def never():
    arguments(ddp_timeout=10**10)
    return {"world": dist.group.WORLD}


def zero():
    deepspeed.init_distributed("gloo")
    arguments(ddp_timeout=TIMEOUT)
    model = torch.nn.Linear(2, 2)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters()),
        config={"train_batch_size": 2, "zero_optimization": {"stage": 1}},
    )
    assert engine.data_parallel_group is not dist.group.WORLD
    return {"world": dist.group.WORLD, "zero": engine.data_parallel_group}


def outcome(group, work):
    """The error of a collective whose timeout is short enough to sit out, or else the timeout."""
    seconds = group._get_backend(torch.device("cpu")).options._timeout.total_seconds()
    if seconds > TIMEOUT and not work.is_completed():
        return seconds
    try:
        return work.wait()
    except RuntimeError as error:
        return re.search(r"Timed out waiting \d+ms|$", str(error))[0] or str(error)


def in_step(function, barrier):
    """On a busy machine, the short timeout would expire while the ranks connect."""
    return lambda *args, **kwargs: (barrier.wait(60), function(*args, **kwargs))[1]


def run(case, rank, port, barrier):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OMP_NUM_THREADS="1")
    c10d = dist.distributed_c10d
    c10d.rendezvous = in_step(c10d.rendezvous, barrier)
    c10d._new_process_group_helper = in_step(c10d._new_process_group_helper, barrier)
    groups = case()
    pause()
    works = {name: group.allreduce(torch.ones(1)) for name, group in groups.items()}
    pause()
    return {name: outcome(groups[name], work) for name, work in works.items()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


subjects = {}
for name in sys.argv[1:]:
    port, barrier = free_port(), multiprocessing.get_context("fork").Barrier(2)
    first, second = (Fork(run, globals()[name], rank, port, barrier) for rank in range(2))
    for said in (first.next(), second.next(), first.resume()):
        assert said == "paused", said
    subjects[name] = first, second
print(json.dumps({name: first.resume() for name, (first, _) in subjects.items()}))
