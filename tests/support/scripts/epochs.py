"""Hand-written loops that save in mid-epoch and at each epoch's end: epochs.py [resume]"""

import itertools
import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from common import record
from torch.utils.data import DataLoader, IterableDataset

EPOCHS, SAVED_BATCH = 3, 2


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(12.0).view(-1, 1))


def noisy(rows):
    return torch.stack(rows) + torch.rand(1) / 2


def train(name, start=None, **how):
    """Return each epoch's batches. `start`: the epoch and the batch to resume at."""
    accelerator = Accelerator(cpu=True)
    set_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout())
    data = Stream() if name == "stream" else torch.arange(12.0).view(-1, 1)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), DataLoader(data, collate_fn=noisy, **how)
    )
    first, skipped = start or (0, 0)
    if start:
        accelerator.load_state(f"{name}/{first}-{skipped}")
    seen = []
    for epoch in range(first, EPOCHS):
        seen.append([])
        active = accelerator.skip_first_batches(loader, skipped) if skipped else loader
        if name == "break" and epoch == 1 and not start:
            for batch in itertools.islice(accelerator.skip_first_batches(loader, 0), SAVED_BATCH):
                model(batch)
            accelerator.save_state(f"{name}/1-{SAVED_BATCH}")
            break
        for number, batch in enumerate(active, skipped + 1):
            accelerator.backward(model(batch).pow(2).mean())
            optimizer.step()
            optimizer.zero_grad()
            seen[-1].append(batch.item())
            if number == SAVED_BATCH and not start:
                accelerator.save_state(f"{name}/{epoch}-{number}")
        skipped = 0
        if not start:
            accelerator.save_state(f"{name}/{epoch + 1}-0")
    return seen


LOADERS = {"map": {"shuffle": True}, "workers": {"shuffle": True, "num_workers": 2}, "stream": {}}
LOADERS["break"] = LOADERS["map"]
starts = {"end": (1, 0), "middle": (1, SAVED_BATCH)} if sys.argv[1:] else {"unbroken": None}
record(
    **{key: {n: train(n, at, **how) for n, how in LOADERS.items()} for key, at in starts.items()}
)
