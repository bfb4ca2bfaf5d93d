"""A Trainer script for every engine, which leaves what it saw in `seen-RANK.json`.

With --kill, rank 1 is killed in the first attempt's second save. With --stop, it sends that signal
to its launcher in the second attempt: in a step, or with --evaluate in an evaluation.
"""

import argparse
import hashlib
import importlib
import json
import os
import signal
import sys
import time

import torch
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

parser = argparse.ArgumentParser()
parser.add_argument("output_dir")
parser.add_argument("--deepspeed")
parser.add_argument("--evaluate", action="store_true")
parser.add_argument("--kill", action="store_true")
parser.add_argument("--stop", choices=["SIGUSR1", "SIGTERM"])
options = parser.parse_args()

GPU = torch.cuda.is_available()
RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ.get("LAUNCH_SAFE_ATTEMPT", 0))
STOPS = options.stop and ATTEMPT == 1
seen = {"preloaded": "launch_safe.runtime.preload" in sys.modules}


def digest():
    """Of this rank's own part of the weights."""
    total = hashlib.sha256()
    for parameter in model.parameters():
        part = getattr(parameter, "ds_tensor", parameter).detach()
        part = part.to_local() if hasattr(part, "to_local") else part
        total.update(part.float().cpu().numpy().tobytes())
    return total.hexdigest()


class KilledInSave(Trainer):
    def _save_rng_state(self, output_dir):
        if options.kill and (RANK, ATTEMPT, self.state.global_step) == (1, 0, 8):
            os.kill(os.getpid(), signal.SIGKILL)
        super()._save_rng_state(output_dir)


class Watch(TrainerCallback):
    signalled = False

    def on_train_begin(self, args, state, control, **kwargs):
        seen.update(first_step=state.global_step, first_weights=digest())

    def on_step_begin(self, args, state, control, **kwargs):
        if STOPS and not options.evaluate and state.global_step >= 5:
            self.ask_to_stop()

    def on_prediction_step(self, args, state, control, **kwargs):
        if STOPS:
            self.ask_to_stop()

    def ask_to_stop(self):
        if RANK == 1 and not self.signalled:
            self.signalled = True
            os.kill(os.getppid(), getattr(signal, options.stop))
        time.sleep(1)  # The training must outlast the signal's way to all ranks.


if not GPU:
    importlib.import_module("cpu_fsdp")
    if options.deepspeed:  # It would compile an op for shared memory, which takes minutes.
        importlib.import_module("deepspeed.ops").__compatible_ops__.clear()
torch.use_deterministic_algorithms(True, warn_only=True)
args = TrainingArguments(
    options.output_dir,
    max_steps=16,
    save_steps=4,
    eval_strategy="steps" if options.evaluate else "no",
    eval_steps=6,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    learning_rate=1e-2,
    optim="adamw_torch",
    use_cpu=not GPU,
    deepspeed=options.deepspeed,
    bf16=bool(options.deepspeed),
    report_to=[],
    disable_tqdm=True,
)
set_seed(0)
config = LlamaConfig(
    vocab_size=96,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    attention_dropout=0.1,  # so that a resume needs the device's RNG state
    attn_implementation="eager",
    use_cache=False,
)
model = LlamaForCausalLM(config)
seen["shapes"] = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
rows = [{"input_ids": row, "labels": row} for row in torch.randint(96, (128, 12))]
trainer = KilledInSave(
    model=model, args=args, train_dataset=rows, eval_dataset=rows[:48], callbacks=[Watch()]
)
trainer.train()
plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
seen.update(
    weights=digest(),
    engine=trainer.accelerator.distributed_type.value
    + (str(plugin.fsdp_version) if plugin else ""),
    backend=torch.distributed.get_backend(),
    device=args.device.type,
)
trainer.save_model()
with open(f"seen-{RANK}.json", "w") as file:
    json.dump(seen, file)
