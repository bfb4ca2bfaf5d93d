"""A small Trainer job with 12 samples a step, on any number of ranks. It leaves weights.json.

While `hold-<attempt>` exists, that attempt waits after the step that the file names.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
from common import record
from transformers import Trainer, TrainerCallback, TrainingArguments

HOLD = Path(f"hold-{os.environ.get('LAUNCH_SAFE_ATTEMPT')}")


class Net(torch.nn.Linear):
    def forward(self, x, labels=None):
        return {"loss": (super().forward(x) - x.sum(1, keepdim=True)).pow(2).mean()}


class Hold(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.first = state.global_step

    def on_step_begin(self, args, state, control, **kwargs):
        if HOLD.exists() and HOLD.read_text() == str(state.global_step):
            record(first=self.first)
            while HOLD.exists():
                time.sleep(0.05)


zero = None
if "ZERO" in os.environ:
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # It would build one, for minutes.
    zero = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    zero["zero_optimization"] = {"stage": 2}
torch.manual_seed(0)
model, data = Net(4, 1), [{"x": row, "labels": 0} for row in torch.randn(240, 4)]
args = TrainingArguments(
    os.path.expandvars(sys.argv[1]),
    use_cpu=True,
    deepspeed=zero,
    report_to=[],
    disable_tqdm=True,
    max_steps=12,
    save_steps=2,
    save_total_limit=1,
    learning_rate=0.1,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=6 // int(sys.argv[2]),
)
trainer = Trainer(model, args, train_dataset=data, callbacks=[hold := Hold()])
trainer.train()
trainer.save_model()
if args.process_index == 0:
    result = {"first": hold.first, "ranks": args.world_size, "weights": model.weight[0].tolist()}
    Path("weights.json").write_text(json.dumps(result))
