"""`datasets.map` with workers under `main_process_first`, on each kind of disk."""

import os
import time

import torch.distributed as dist
from accelerate import PartialState
from common import record
from datasets import Dataset


def double(batch, name):
    time.sleep(0.3)
    with open(f"mapped-{name}", "a") as log:
        log.write(os.environ["RANK"])
    return {"y": [2 * x for x in batch["x"]]}


state, sums = PartialState(cpu=True), {}
for name, folder in (
    ("shared", "."),
    *((n.lower(), os.environ[n]) for n in ("PRIVATE", "LAGGING")),
):
    os.makedirs(folder, exist_ok=True)
    with state.local_main_process_first():
        mapped = Dataset.from_dict({"x": range(100)}).map(
            double,
            batched=True,
            num_proc=2,
            fn_kwargs={"name": name},
            cache_file_name=f"{folder}/doubled.arrow",
        )
    sums[name] = sum(mapped["y"])
record(sums=sums)
dist.barrier()
