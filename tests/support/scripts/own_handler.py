"""A Trainer script that answers SIGTERM itself, with a slow save. With `dies`, rank 1 does not."""

import os
import signal
import sys
import time

from common import RANK, record
from trainer import model_and_data
from transformers import Trainer, TrainerCallback, TrainingArguments

received = []
signal.signal(signal.SIGTERM, lambda *_: received.append(True))


class SavesOnSigterm(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        record(parent=os.getppid())
        while not received:
            time.sleep(0.05)
        control.should_save = control.should_training_stop = True


class Slow(Trainer):
    def _save_optimizer_and_scheduler(self, folder):
        time.sleep(3 * (RANK == 1))
        if RANK == 1 and "dies" in sys.argv:
            signal.raise_signal(signal.SIGKILL)
        super()._save_optimizer_and_scheduler(folder)


args = TrainingArguments("out", use_cpu=True, report_to=[], disable_tqdm=True, max_steps=4)
model, data = model_and_data()
Slow(model, args, train_dataset=data, callbacks=[SavesOnSigterm()]).train()
