"""An ordinary Trainer script, which only calls `train()`, with something planted in each attempt.

marathon.py OUTPUT_DIR PLANT...  Attempt N gets the Nth plant, as `STEP:SHELL LINE` or `STEP:raise`.
The last rank carries it out. The steps after it are slow, so that the job is still there.
"""

import os
import subprocess
import sys
import time

from common import RANK, record
from trainer import Watch, digest, model_and_data
from transformers import Trainer, TrainerCallback, TrainingArguments

ATTEMPT = int(os.environ["LAUNCH_SAFE_ATTEMPT"])
OUTPUT, *PLANTS = sys.argv[1:]


class Plant(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if len(PLANTS) <= ATTEMPT:
            return
        step, _, deed = PLANTS[ATTEMPT].partition(":")
        if state.global_step == self.first + int(step) and args.world_size - 1 == RANK:
            if deed == "raise":
                raise ValueError("planted")
            subprocess.run(deed, shell=True, check=True)
        if state.global_step >= self.first + int(step):
            time.sleep(0.5)

    def on_train_begin(self, args, state, control, **kwargs):
        self.first = state.global_step

    def on_save(self, args, state, control, **kwargs):
        if RANK == 0:
            print(f"on_save {state.global_step}")


def train(folder, callbacks, **more):
    model, data = model_and_data()
    common = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "learning_rate": 1e-2}
    args = TrainingArguments(folder, max_steps=150, per_device_train_batch_size=4, **common, **more)
    watch = Watch(None)
    Trainer(model=model, args=args, train_dataset=data, callbacks=[watch, *callbacks]).train()
    return {"weights": digest(model), "from": watch.first}


print(f"attempt {ATTEMPT} of {os.environ.get('WANDB_RUN_ID')}")
broken = train(time.strftime(OUTPUT), [Plant()], save_steps=50, dataloader_num_workers=1)
record(broken=broken, unbroken=train("unbroken", [], save_strategy="no"))
