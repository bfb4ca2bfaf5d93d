"""A loop that makes its one checkpoint folder anew for each save, and has a compiled model."""

import os
import shutil
import sys

import torch
from accelerate import Accelerator


class Student(torch.nn.Linear):
    def forward(self, batch):
        self.eval()
        return super().forward(batch)


def fail(*_):
    if step == 4 and sys.argv[1] == "kill":
        os.kill(os.getpid(), 9)
    if step == 4 and sys.argv[1] == "exit":
        sys.exit(1)


accelerator, model = Accelerator(), Student(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
forward = torch.compile(model, backend="eager", fullgraph=True)
accelerator.register_save_state_pre_hook(fail)
if sys.argv[2:]:
    accelerator.load_state(sys.argv[2])
    sys.exit()
for step in range(1, 5):
    accelerator.backward(forward(torch.ones(4)).sum())
    optimizer.step()
    if step % 2 == 0:
        shutil.rmtree("out/last", ignore_errors=True)
        os.makedirs("out/last")
        accelerator.save_state("out/last")
