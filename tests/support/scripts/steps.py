"""A loop that prints a lot and calls should_stop(). It notes its step, and ends at the file `end`."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from common import RANK, record

import launch_safe

dist.init_process_group("gloo")
if os.environ["LAUNCH_SAFE_ATTEMPT"] == "0":
    dist.barrier()
    os._exit(RANK)  # The second attempt has a second store.
record()
step, ends = 0, torch.zeros(1)
while not ends and not launch_safe.should_stop():
    step += 1
    print(str(RANK) * 1000)
    os.truncate("steps", step) if RANK == 0 else None
    ends = torch.tensor([float(Path("end").exists())])
    dist.all_reduce(ends)
dist.destroy_process_group()
