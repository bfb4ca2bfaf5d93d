"""Records `save_on_each_node` as a script would find it: flag.py FOLDER..."""

import os
import sys

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from common import RANK, record
from transformers import TrainingArguments

found = {}
for folder in sys.argv[1:]:
    for asked in (False, True):
        args = TrainingArguments(folder, use_cpu=True, save_on_each_node=asked, report_to=[])
        config = ProjectConfiguration(project_dir=folder, save_on_each_node=asked)
        Accelerator(project_config=config)
        after_set_save = args.set_save(on_each_node=asked).save_on_each_node
        found[f"{folder} {asked}"] = [
            args.save_on_each_node,
            after_set_save,
            config.save_on_each_node,
        ]

if RANK == 0:  # Legal upstream, so it must not wait for the others.
    TrainingArguments("rank-0-alone", use_cpu=True, report_to=[])
accelerator = Accelerator(project_config=ProjectConfiguration(save_on_each_node=True))
os.makedirs(f"own-{os.uname().nodename}", exist_ok=True)
accelerator.save(torch.ones(1), f"own-{os.uname().nodename}/saved.pt")
accelerator.save(torch.ones(1), f"node-{RANK}.pt")
made_by_rank_0 = os.environ["PRIVATE"] + "-saves"
if RANK == 0 or os.environ["LAUNCH_SAFE_SAVE_ON_EACH_NODE"] == "true":
    os.makedirs(made_by_rank_0, exist_ok=True)
Accelerator().save(torch.ones(1), f"{made_by_rank_0}/saved.pt")
dist.barrier()
record(found=found)
dist.destroy_process_group()
