"""Every rank saves one file, as Accelerate's do, and rank 1 is late by more each time."""

import time

import torch
from accelerate import Accelerator
from common import RANK, record

accelerator, found = Accelerator(), []
accelerator.prepare(torch.nn.Linear(2, 2))


def save_on_all(models, weights, folder):
    time.sleep(RANK * 0.02 * len(found))
    torch.save(torch.ones(20_000_000), f"{folder}/same.pt")


accelerator.register_save_state_pre_hook(save_on_all)
for number in range(12):
    accelerator.save_state(f"out/{number}")
    found.append(bool(torch.load(f"out/{number}/same.pt").eq(1).all()))
record(found=found)
