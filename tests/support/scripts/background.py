"""Trainer runs for the tests of background saves: background.py NAME=JSON...

Each runs `run` with those keywords. Nothing here holds a save in the foreground unless it is asked.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from os import stat
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import Trainer, TrainerCallback, TrainingArguments

# isort: split
from common import RANK, record
from trainer import digest, evaluating, model_and_data


def note_deferred_files():
    """Leave the names of the files that each save leaves to the writer process."""
    from launch_safe.background.client import BackgroundSave

    def noting(save, *args):
        with open("deferred.txt", "a") as file:
            for path in save._files:
                print(save.save.target / os.path.relpath(path, save._folder), file=file)
        original(save, *args)

    original, BackgroundSave.hand_over = BackgroundSave.hand_over, noting


def writer():
    """The process that writes this launcher's saves."""
    import psutil

    children = psutil.Process(os.getppid()).children()
    return next(each for each in children if "background.writer" in " ".join(each.cmdline()))


def buffers():
    links = (os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd"))
    return sum("memfd:launch-safe" in link for link in links)


def first_tensor(folder):
    return len(load_file(f"{folder}/model.safetensors"))


# Ways to use a checkpoint. Each is true if it has found it whole.
USES = {
    "open": lambda f: json.loads(Path(f, "trainer_state.json").read_text()),
    "isdir": os.path.isdir,
    "exists": lambda f: Path(f, "launch-safe.json").exists(),
    "listdir": lambda f: os.path.basename(f) in os.listdir(os.path.dirname(f)),
    "glob": lambda f: Path(f) in Path(f).parent.glob("checkpoint-*"),
    "torch": lambda f: torch.load(f"{f}/optimizer.pt")["state"],
    "safetensors": first_tensor,
    "safe_open": lambda f: safe_open(f"{f}/model.safetensors", "pt").keys(),
    "save_file": lambda f: not save_file({"a": torch.ones(1)}, f"{f}/more.safetensors"),
    "stat": lambda f: stat(f),
    "disk_usage": shutil.disk_usage,
    "fwalk": lambda f: os.path.basename(f) in next(os.fwalk(os.path.dirname(f)))[1],
    "rotated": lambda f: not os.path.isdir(f"{f.rpartition('-')[0]}-1"),
    "program": lambda f: not subprocess.call(["test", "-s", f"{f}/optimizer.pt"]),
}


class Plan(TrainerCallback):
    """Does things as steps begin, in a training that is not resumed.

    At the first handover after step `hold`, the writer process is killed, or suspended for two
    seconds. `then` says which. With `stop` the job is told to stop, and `kill now` does not wait.
    """

    def __init__(self, uses, hold, then, kill_step, limits):
        self.uses, self.hold, self.then, self.kill_step = uses, hold, then, kill_step
        self.limits, self.first, self.found, self.step = limits, None, {}, 0

    def on_train_begin(self, args, state, control, **kwargs):
        self.first = state.global_step

    def on_step_begin(self, args, state, control, **kwargs):
        self.step = step = state.global_step
        if self.uses and 0 < step <= len(self.uses):
            name = self.uses[step - 1]
            self.found[name] = bool(USES[name](f"{args.output_dir}/checkpoint-{step}"))
        if self.first or RANK:
            return
        if step == self.hold:
            os.listdir(args.output_dir)  # It waits for the last save.
            self.strike() if self.then == "kill now" else self.before_handover(self.strike)
        if step == self.kill_step:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_step_end(self, args, state, control, **kwargs):
        """Set the cgroup's limit so that the buffers have that many megabytes."""
        if self.limits and state.global_step == 1:
            from launch_safe.util import cgroup

            group, room = self.limits
            if RANK == 0:
                Path(group, "memory.limit_in_bytes").write_text("8G")
                limit, free = min(cgroup.memory())
                wanted = (limit - free + ((300 + room) << 20)) / 0.8
                Path(group, "memory.limit_in_bytes").write_text(f"{wanted:.0f}")
            dist.barrier()
            Path("/proc/self/clear_refs").write_text("5")  # It forgets its peak.

    def on_train_end(self, args, state, control, **kwargs):
        if self.limits:
            Path(self.limits[0], "memory.limit_in_bytes").write_text("-1")

    def before_handover(self, action):
        from launch_safe.background.client import BackgroundSave

        def once(*args):
            BackgroundSave.hand_over = original
            action()
            original(*args)

        original, BackgroundSave.hand_over = BackgroundSave.hand_over, once

    def strike(self):
        held = writer()
        if "kill" in self.then:
            held.kill()
            return
        held.suspend()
        subprocess.Popen(["sh", "-c", f"sleep 2; kill -CONT {held.pid}"], start_new_session=True)
        if self.then == "stop":
            os.kill(os.getppid(), signal.SIGUSR1)


class Reads(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if state.is_world_process_zero:
            (folder / "size.txt").write_text(str((folder / "optimizer.pt").stat().st_size))


class Rereads(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        assert first_tensor(output_dir)


class Scored(Trainer):
    def evaluate(self, *args, **kwargs):
        return {"eval_loss": float(abs(self.state.global_step - 4))}


def run(
    out,
    large=False,
    lora=False,
    zero=None,
    fsdp=None,
    state="SHARDED",
    reader=None,
    best=False,
    pushes=False,
    uses=(),
    hold=None,
    then=None,
    kill_step=None,
    limits=None,
    raises=False,
    resume=None,
    **more,
):
    out = os.path.expandvars(out)
    settings = {"max_steps": 6, "save_steps": 2, "learning_rate": 1e-2}
    settings |= evaluating() if best else {}
    if fsdp:
        import cpu_fsdp  # noqa: F401

        config = {"version": fsdp, "state_dict_type": f"{state}_STATE_DICT"}
        settings |= {"fsdp": True, "fsdp_config": {**config, "sync_module_states": False}}
    if zero:
        import deepspeed

        deepspeed.ops.__compatible_ops__.clear()  # It would build one, for minutes.
        stage = {"stage": zero, "stage3_gather_16bit_weights_on_model_save": True}
        batch = {"train_micro_batch_size_per_gpu": "auto"}
        settings["deepspeed"] = {"zero_optimization": stage, **batch}
    args = TrainingArguments(out, use_cpu=True, report_to=[], disable_tqdm=True, **settings | more)
    model, data = model_and_data()
    if large:  # With Adam's state, just over 100 MB.
        model.transformer.wpe = torch.nn.Embedding(540_000, 16)
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    kind = Rereads if reader == "subclass" else Scored if best else Trainer
    trainer = kind(model=model, args=args, train_dataset=data, eval_dataset=data)
    trainer.add_callback(plan := Plan(uses, hold, then, kill_step, limits))
    if reader == "callback":
        trainer.add_callback(Reads())
    pushed = []
    if pushes:
        args.push_to_hub = True
        trainer.init_hf_repo = trainer.push_to_hub = lambda *_, **__: None
        trainer._push_from_checkpoint = lambda folder: pushed.append(
            [trainer.state.global_step, folder, os.path.exists(f"{folder}/launch-safe.json")]
        )
    try:
        trainer.train(resume_from_checkpoint=resume)
    except OSError as error:
        if raises:
            raise
        return {"error": str(error), "step": plan.step}
    seen = {"from": plan.first, "found": plan.found, "pushed": pushed, "buffers": buffers()}
    return {"weights": digest(trainer.model), **seen}


if __name__ == "__main__":
    note_deferred_files()
    words = (word.partition("=") for word in sys.argv[1:])
    record(**{name: run(**json.loads(text)) for name, _, text in words})
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
