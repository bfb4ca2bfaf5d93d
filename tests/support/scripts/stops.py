"""Stops at awkward moments, in one rank. Each attempt is a fork, which saves the imports."""

import json
import multiprocessing
import os
import signal
import sys
import traceback
from pathlib import Path

import torch
from common import record
from trainer import Watch, digest, model_and_data
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

torch.set_num_threads(1)
STRATEGY = "eval_strategy" if hasattr(TrainingArguments, "eval_strategy") else "evaluation_strategy"


class Signal(TrainerCallback):
    def __init__(self, hook=None, step=None, name=None):
        def send(args, state, control, **kwargs):
            for _ in range(2 * (state.global_step == step)):
                os.kill(os.getpid(), getattr(signal, name))

        if hook:
            setattr(self, hook, send)


def attempt(name, number, plant=(), evaluate=None, resume=None, patience=None, **more):
    os.environ.update(LAUNCH_SAFE_ATTEMPT=str(number), LAUNCH_SAFE_RUN_ID=more.pop("run", name))
    os.environ["_LAUNCH_SAFE_REPORTS"] = "none"  # The launcher would end the job at the first stop.
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    model, data = model_and_data()
    settings = {"max_steps": 10, "per_device_train_batch_size": 8, "learning_rate": 1e-2}
    if evaluate:
        settings |= {STRATEGY: evaluate, "eval_steps": 2}
    callbacks = [watch := Watch(None), Signal(*plant)]
    if patience:
        callbacks.append(EarlyStoppingCallback(patience, 100))
        settings |= {"save_steps": 2, "load_best_model_at_end": True}
    args = TrainingArguments(name, use_cpu=True, report_to=[], disable_tqdm=True, **settings | more)
    trainer = Trainer(
        model=model, args=args, train_dataset=data[:32], eval_dataset=data[:64], callbacks=callbacks
    )
    outcome = {}
    try:
        trainer.train(resume)
        outcome["weights"] = digest(model)
    except BaseException as error:  # A careless script, which would publish whatever it has.
        outcome["code"] = error.code if isinstance(error, SystemExit) else traceback.format_exc()
    outcome |= {"from": watch.first, "to": trainer.state.global_step}
    Path("outcome").write_text(json.dumps(outcome))
    trainer.save_model(f"{name}-final-{number}")


def forked(*args, **kwargs):
    Path("outcome").write_text("null")
    process = multiprocessing.get_context("fork").Process(target=attempt, args=args, kwargs=kwargs)
    process.start()
    process.join()
    return json.loads(Path("outcome").read_text())


cases = json.loads(sys.argv[1])
record(**{name: [forked(name, n, **how) for n, how in enumerate(cases[name])] for name in cases})
