"""Ranks that fill the caches of `datasets`: dataset_caches.py SCENARIO..."""

import os
import sys
import time

import datasets
import torch.distributed as dist
from accelerate import PartialState
from common import RANK, record

datasets.disable_progress_bars()
state = PartialState(cpu=True)
LAGGING = os.environ["LAGGING"]


def note(name):
    with open(f"work-{name}", "a") as log:
        log.write(os.environ["RANK"])


def rows(name):
    first = not os.path.exists(f"work-{name}")
    note(name)
    time.sleep(1)  # The other ranks arrive meanwhile.
    if name == "failing" and first:
        raise ValueError("planted")
    yield from ({"x": x} for x in range(100))


def generate(name, cache=LAGGING):
    try:
        return len(
            datasets.Dataset.from_generator(rows, gen_kwargs={"name": name}, cache_dir=cache)
        )
    except Exception as error:
        return type(error).__name__


def together():
    return generate("together")


def failing():
    return generate("failing")


def alone():
    return generate("alone") if RANK == 1 else None


def private():
    return generate("private", os.environ["PRIVATE"])


def from_file():
    return len(datasets.load_dataset("json", data_files="rows.jsonl", cache_dir=LAGGING)["train"])


class Double:
    def __init__(self, name, handle=None):
        self.name, self.handle = name, handle

    def __call__(self, batch):
        note(self.name)
        return {"y": [2 * x for x in batch["x"]]}


def mapped(function, shard=False, **options):
    with state.main_process_first():
        data = datasets.load_dataset("json", data_files="rows.jsonl", cache_dir="cache")["train"]
        if RANK == 0:
            data.filter(lambda row: row["x"] > 5)  # Work that the others do not repeat.
        data = data.shard(state.num_processes, RANK) if shard else data
        return sum(data.map(function, batched=True, batch_size=None, **options)["y"])


def hashable():
    return mapped(Double("hashable"))


def sharded():
    return mapped(Double("sharded"), shard=True)


def named():
    return mapped(Double("named", handle=(n for n in ())), new_fingerprint="doubled")


def unhashable():
    return mapped(Double("unhashable", handle=(n for n in ())))


def overtaken():
    """Each node's leader fills a cache of its own, and each is first at one of the two calls."""
    with state.local_main_process_first():
        cache = os.environ["PRIVATE"]
        data = datasets.load_dataset("json", data_files="rows.jsonl", cache_dir=cache)["train"]
        data = data.select(range(10))
        time.sleep(RANK)
        data.filter(lambda row: row["x"] > 5)
        time.sleep(3 * (1 - RANK))
        return len(data.filter(lambda row: row["x"] > 6))


found = {}
for scenario in sys.argv[1:]:
    dist.barrier()
    found[scenario] = globals()[scenario]()
record(**found)
dist.barrier()
