"""Imports Trainer, and prints the time of its first collective."""

import time

import torch
import torch.distributed as dist
from transformers import Trainer

assert Trainer
dist.init_process_group("gloo")
dist.all_reduce(torch.zeros(1))
if dist.get_rank() == 0:
    print("result", time.time())
dist.destroy_process_group()
