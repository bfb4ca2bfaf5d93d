"""A Trainer script whose first attempt trains slowly, until it is stopped. The next one finishes."""

import os
import time

from trainer import model_and_data
from transformers import Trainer, TrainerCallback, TrainingArguments

ATTEMPT = int(os.environ["LAUNCH_SAFE_ATTEMPT"])


class Slow(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        time.sleep(0 if ATTEMPT else 0.5)


print(f"this is attempt {ATTEMPT}", flush=True)
model, data = model_and_data()
quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
args = TrainingArguments("out", max_steps=300, logging_steps=2, learning_rate=1e-2, **quiet)
Trainer(model=model, args=args, train_dataset=data, callbacks=[Slow()]).train()
