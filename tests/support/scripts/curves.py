"""Opens two Weights & Biases runs on each rank. In the first attempt, rank 1 then fails."""

import os

import torch.distributed as dist
import wandb
from common import RANK, record

dist.init_process_group("gloo")
first = wandb.init()
first.finish()
record(ids=[first.id, wandb.init().id])
dist.barrier()
if (RANK, os.environ["LAUNCH_SAFE_ATTEMPT"]) == (1, "0"):
    raise ValueError("planted")
dist.barrier()
