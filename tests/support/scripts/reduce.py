"""A rank that proves that its process group works."""

import os
import sys

import torch
import torch.distributed as dist
from common import RANK, record

dist.init_process_group("gloo")
total = torch.tensor([RANK + 1])
dist.all_reduce(total)
if "--fail-once" in sys.argv and RANK == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    raise RuntimeError("planted")
if "--slow-death" in sys.argv and RANK == 1:
    # Its peers lose it, and exit with 1, before it exits itself.
    dist.destroy_process_group()
    os.execvp("sh", ["sh", "-c", "sleep 2.5; exit 7"])
dist.barrier()
record(total=int(total))
dist.destroy_process_group()
