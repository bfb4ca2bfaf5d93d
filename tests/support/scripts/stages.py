"""Two trainings in one folder. It wipes that folder if its arguments allow it, as scripts do."""

import shutil
import sys

from common import record
from trainer import Watch, digest, model_and_data
from transformers import Trainer, TrainerCallback, TrainingArguments


class Crash(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if sys.argv[2:] == [str(state.global_step)]:
            raise ValueError("planted")


model, data = model_and_data()
starts = []
for steps, every in ((3, 3), (8, 2)):
    common = {"use_cpu": True, "report_to": [], "overwrite_output_dir": not starts}
    args = TrainingArguments(sys.argv[1], max_steps=steps, save_steps=every, **common)
    if args.overwrite_output_dir:
        shutil.rmtree(args.output_dir, ignore_errors=True)
    watch = Watch(None)
    Trainer(model=model, args=args, train_dataset=data, callbacks=[watch, Crash()]).train()
    starts.append(watch.first)
record(starts=starts, weights=digest(model))
