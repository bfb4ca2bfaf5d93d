"""Touches the seams of every guard for transformers and Accelerate: dense.py [plant]

With `plant`, the first attempt crashes after a save, and the second gets SIGUSR1 on one node.
"""

import os
import signal
import sys
import time

import torch.distributed.launcher.api
import torch.utils.cpp_extension
import transformers.dynamic_module_utils
from accelerate import Accelerator
from common import RANK, record
from trainer import Watch, digest, model_and_data
from transformers import Trainer, TrainerCallback, TrainingArguments

ATTEMPT = int(os.environ["LAUNCH_SAFE_ATTEMPT"])


class Plant(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if RANK == 1 and (ATTEMPT, state.global_step) == (0, 5):
            raise ValueError("planted")
        if RANK == 1 and (ATTEMPT, state.global_step) == (1, 6):
            os.kill(os.getppid(), signal.SIGUSR1)
        if ATTEMPT == 1 and state.global_step >= 6:
            time.sleep(0.3)


def train(folder, callbacks, **more):
    model, data = model_and_data()
    common = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "learning_rate": 1e-2}
    args = TrainingArguments(folder, max_steps=40, per_device_train_batch_size=4, **common, **more)
    with args.main_process_first():
        built = not os.path.exists(cache := f"cache-{os.path.basename(folder)}")
        time.sleep(0.2)
        open(cache, "w").close()
    watch = Watch(None)
    trainer = Trainer(model=model, args=args, train_dataset=data, callbacks=[watch, *callbacks])
    trainer.train()
    trainer.save_model()
    return {"weights": digest(model), "from": watch.first, "built": built}


def state_comes_back():
    accelerator = Accelerator()
    model = accelerator.prepare(torch.nn.Linear(2, 2))
    before, folder = digest(model), os.environ["PRIVATE"] + "/state"
    accelerator.save_state(folder)
    torch.nn.init.zeros_(next(model.parameters()))
    accelerator.load_state(folder)
    return digest(model) == before


plants = [Plant()] if sys.argv[1:] else []
record(
    version=f"{transformers.__version__} torch-{torch.__version__}",
    broken=train(os.environ["PRIVATE"] + "/out", plants, save_steps=4, save_total_limit=2),
    unbroken=train("unbroken", [], save_steps=20, save_on_each_node=True, ddp_timeout=900),
    state=state_comes_back(),
)
