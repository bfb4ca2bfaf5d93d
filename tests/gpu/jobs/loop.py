"""A hand-written loop of collectives. In the first attempt, one rank meets the fault that is named."""

import argparse
import os
import signal
import time
from datetime import timedelta

import torch
import torch.distributed as dist

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def exception():
    raise ValueError("planted")


def load_batch():
    time.sleep(3600)


def leave():
    os._exit(0)


def stuck_gpu():
    """Queues a kernel that spins for about 100 s, and returns at once."""
    torch.cuda._sleep(2 * 10**11)


def device_assert():
    """The index is checked on the GPU, so a later call meets the error."""
    return torch.zeros(8, device="cuda")[torch.tensor([99], device="cuda")]


def allocate(share):
    """That share of the GPU's whole memory."""
    _, total = torch.cuda.mem_get_info()
    return torch.empty(int(share * total), dtype=torch.uint8, device="cuda")


def out_of_memory():
    allocate(2)


parser = argparse.ArgumentParser()
parser.add_argument("fault")
parser.add_argument("--rank", type=int, default=1)
parser.add_argument("--step", type=int, default=10)
parser.add_argument("--timeout", type=int)
parser.add_argument("--ddp-timeout", type=int)
parser.add_argument("--fill-memory", action="store_true")
options = parser.parse_args()
fault = globals()[options.fault]

if options.ddp_timeout:
    from transformers import TrainingArguments
backend = "nccl" if DEVICE == "cuda" else "gloo"
# A group with a timeout of its own would keep it, whatever `ddp_timeout` says.
dist.init_process_group(backend, timeout=options.timeout and timedelta(seconds=options.timeout))
rank = dist.get_rank()
if options.ddp_timeout:
    dist.all_reduce(torch.zeros(1, device=DEVICE))
    TrainingArguments("out", ddp_timeout=options.ddp_timeout, use_cpu=DEVICE == "cpu", report_to=[])
if options.fill_memory and rank == 0 and DEVICE == "cuda":
    held = allocate(0.55)  # A restart finds room only if the earlier rank's memory is free again.

for step in range(20):
    if (rank, step, os.environ["LAUNCH_SAFE_ATTEMPT"]) == (options.rank, options.step, "0"):
        with open("fault-time", "w") as file:
            file.write(str(time.time()))
        fault()
    values = torch.ones(4096, device=DEVICE)
    dist.all_reduce(values)
    total = values[0].item()  # Under NCCL a rank waits here, and not in the collective.
print(f"rank {rank} finished with {total:.0f} over {dist.get_backend()}")
dist.destroy_process_group()
