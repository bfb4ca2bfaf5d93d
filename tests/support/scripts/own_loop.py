"""A hand-written loop with the habits of diffusers' examples: it deletes, then saves.

Each start appends its first step to OUT.starts. A planted fault strikes once.
"""

import argparse
import json
import os
import signal
import time
from pathlib import Path
from shutil import rmtree

import torch
from accelerate import Accelerator
from safetensors.torch import load_file

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", type=Path)
parser.add_argument("--max_train_steps", type=int, default=12)
parser.add_argument("--every", type=int, default=4)
parser.add_argument("--sleep", type=float, default=0)
parser.add_argument("--keep", type=int, default=1)
parser.add_argument("--at", action="append", default=[], help="STEP:WHAT, see `strike`")
parser.add_argument("--habit", action="append", default=[])
parser.add_argument("--resume_from_checkpoint", dest="source")
args = parser.parse_args()
out, habits = args.output_dir, args.habit

accelerator = Accelerator(gradient_accumulation_steps=2)
if accelerator.distributed_type == "DEEPSPEED":
    accelerator.state.deepspeed_plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 2
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
out.mkdir(parents=True, exist_ok=True)


def strike(*kinds):
    for what in kinds:
        mark = Path(f"struck-{out.name}-{step}-{what}")
        is_mine = (
            accelerator.is_last_process
            if what in ("crash", "USR1")
            else accelerator.is_main_process
        )
        if f"{step}:{what}" in args.at and is_mine and not mark.exists():
            mark.touch()
            if what == "crash":
                raise RuntimeError("a flaky node")
            if what == "hang":
                time.sleep(1000)
            if what in ("USR1", "TERM"):
                os.kill(os.getppid(), signal.Signals[f"SIG{what}"])
                time.sleep(2.5)  # Until the lead has heard of it.
            else:
                os.kill(os.getpid(), signal.SIGKILL)


def checkpoints():
    return sorted(out.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))


accelerator.register_save_state_pre_hook(lambda *_: strike("kill-in-save"))
if "loses-weights" in habits:
    accelerator.register_load_state_pre_hook(lambda models, _: models.clear())
step = 0
if "reads-files" in habits and checkpoints():
    accelerator.unwrap_model(model).load_state_dict(
        load_file(checkpoints()[-1] / "model.safetensors")
    )
    step = int(checkpoints()[-1].name.split("-")[1])
elif args.source and "ignores-option" not in habits:
    accelerator.load_state(args.source)
    step = (
        json.loads(Path(args.source, "step.json").read_text())
        if "extra-file" in habits
        else int(args.source.split("-")[-1])
    )
if accelerator.is_main_process:
    with open(f"{out.name}.starts", "a") as file:
        print(step, file=file)

batches = 0
while step < args.max_train_steps:
    seed = 1000 * step + 10 * (batches % 2) + accelerator.process_index
    batches += 1
    with accelerator.accumulate(model):
        batch = torch.randn(2, 4, generator=torch.Generator().manual_seed(seed))
        accelerator.backward(model(batch).square().mean())
        if "unseen" not in habits:
            optimizer.step()
        elif accelerator.sync_gradients:
            optimizer.optimizer.step()
        optimizer.zero_grad()
    if not accelerator.sync_gradients:
        continue
    step += 1
    time.sleep(args.sleep)
    strike("crash", "hang", "USR1", "TERM")
    # A copy asks here.
    if step % args.every == 0:
        if "all-delete" in habits:
            for old in checkpoints():
                accelerator.wait_for_everyone()
                time.sleep(0.3 * accelerator.process_index)
                rmtree(old, ignore_errors=True)
        elif accelerator.is_main_process:
            for old in checkpoints()[: max(len(checkpoints()) - args.keep + 1, 0)]:
                rmtree(old)
                assert not old.exists()
            strike("kill-before-save")
        if accelerator.is_main_process or "alone" not in habits:
            accelerator.save_state(out / f"checkpoint-{step}")
        if accelerator.is_main_process and "extra-file" in habits:
            (out / f"checkpoint-{step}" / "step.json").write_text(json.dumps(step))

if accelerator.is_main_process:
    if "tidies" in habits:
        rmtree(checkpoints()[-1])
        out.rmdir()
    weights = [weight.tolist() for weight in model.parameters()]
    Path(f"{out.name}.weights").write_text(json.dumps(weights))
accelerator.end_training()
