"""Prints the processor time that the busiest rank spends in `should_stop`, per step of 10 ms."""

import time

import torch
import torch.distributed as dist

import launch_safe

STEPS = 500
dist.init_process_group("gloo")
spent = 0.0
for step in range(STEPS + 1):
    time.sleep(0.01)
    dist.all_reduce(torch.zeros(1))
    began = time.thread_time()
    launch_safe.should_stop()
    spent += (time.thread_time() - began) * (step > 0)
worst = torch.tensor(spent / STEPS)
dist.all_reduce(worst, dist.ReduceOp.MAX)
if dist.get_rank() == 0:
    print("result", worst.item())
dist.destroy_process_group()
