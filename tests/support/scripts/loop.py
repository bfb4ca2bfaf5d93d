"""A hand-written loop. With a step, its last rank signals itself there."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from common import RANK, record

import launch_safe

dist.init_process_group("gloo")
for step in range(100_000):
    dist.all_reduce(torch.zeros(1))
    time.sleep(0.005)
    if step == 2:
        print("looping")
    if sys.argv[1:] == [str(step)] and dist.get_world_size() - 1 == RANK:
        os.kill(os.getpid(), signal.SIGUSR1)
    if launch_safe.should_stop():
        break
time.sleep(float(os.environ.get("SAVE_TAKES", 0)))
print("saving")
time.sleep(0.2)
print("saved")
record(step=step)
dist.barrier()
dist.destroy_process_group()
