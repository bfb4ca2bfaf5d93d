"""Trainer runs, several to a process since its imports take most of the time.

trainer.py NAME=JSON...  Each runs `run` with those keywords, and is recorded under NAME.
"""

import hashlib
import json
import os
import shutil
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from common import RANK, record
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint


def model_and_data():
    set_seed(0)
    config = GPT2Config(
        vocab_size=64,
        n_positions=16,
        n_embd=16,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    rows = torch.randint(64, (256, 8))
    return GPT2LMHeadModel(config), [{"input_ids": row, "labels": row} for row in rows]


def evaluating():
    old = not hasattr(TrainingArguments, "eval_strategy")
    strategy = "evaluation_strategy" if old else "eval_strategy"
    return {strategy: "steps", "eval_steps": 2, "load_best_model_at_end": True}


def digest(model):
    """Of all weights. With a sharded model, all ranks call it."""
    parameters = list(model.parameters())
    if hasattr(model, "summon_full_params"):
        with model.summon_full_params(model):
            parameters = [p.detach().clone() for p in model.parameters()]
    parameters = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in parameters]
    if hasattr(parameters[0], "ds_id"):
        from deepspeed.runtime.zero import GatheredParameters

        with GatheredParameters(parameters):
            parameters = [p.detach().clone() for p in parameters]
    return hashlib.sha256(
        b"".join(p.detach().float().numpy().tobytes() for p in parameters)
    ).hexdigest()


class Planted(Trainer):
    """Faults and scores are planted in the methods that upstream calls."""

    fault = best = None

    def _save_rng_state(self, output_dir):
        if self.fault and self.fault[:2] == [RANK, self.state.global_step]:
            if self.fault[2] == "kill":
                os.truncate(Path(output_dir, "optimizer.pt"), 100)
                os.kill(os.getpid(), 9)
            raise OSError(5, "Input/output error")
        super()._save_rng_state(output_dir)

    def evaluate(self, *args, **kwargs):
        return {"eval_loss": float(abs(self.state.global_step - self.best))}


class Watch(TrainerCallback):
    def __init__(self, jit):
        self.first, self.seen, self.jit, self.trainer = None, [], jit, None

    def on_train_begin(self, args, state, control, **kwargs):
        self.first = state.global_step

    def on_step_begin(self, args, state, control, **kwargs):
        if self.jit == [RANK, state.global_step]:  # As if SIGTERM had reached this rank alone.
            (callback,) = (
                c for c in self.trainer.callback_handler.callbacks if hasattr(c, "jit_manager")
            )
            callback.jit_manager.is_checkpoint_requested = True

    def on_save(self, args, state, control, **kwargs):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        self.seen.append(sorted(path.name for path in Path(args.output_dir).glob("checkpoint-*")))
        if state.is_world_process_zero and folder.is_dir():
            (folder / "from-callback.txt").write_text("x")


def run(
    out,
    resume=None,
    fault=None,
    best=None,
    jit=None,
    lora=False,
    zero=None,
    final=False,
    before=None,
    **more,
):
    os.environ["LAUNCH_SAFE_SAVE_ON_EACH_NODE"] = more.pop("flag", "auto")
    out = os.path.expandvars(out).format(rank=RANK)
    if before:
        dist.barrier()
        if before[0] == socket.gethostname() and os.environ["LOCAL_RANK"] == "0":
            path = os.path.join(out, before[2])
            shutil.rmtree(path) if before[1] == "remove" else os.truncate(path, 100)
        dist.barrier()
    settings = {
        "max_steps": 6,
        "save_steps": 2,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-2,
    }
    if best:
        settings |= evaluating()
    if zero:
        stage = {"stage": zero, "stage3_gather_16bit_weights_on_model_save": True}
        settings["deepspeed"] = {
            "zero_optimization": stage,
            "train_micro_batch_size_per_gpu": "auto",
        }
    args = TrainingArguments(out, use_cpu=True, report_to=[], disable_tqdm=True, **settings | more)
    model, data = model_and_data()
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    watch = Watch(jit)
    trainer = Planted(
        model=model, args=args, train_dataset=data, eval_dataset=data, callbacks=[watch]
    )
    trainer.fault, trainer.best, watch.trainer = fault, best, trainer
    if resume == "last" or (resume == "last-on-0" and RANK == 0):
        resume = get_last_checkpoint(out) if os.path.isdir(out) else None
    try:
        trainer.train(resume_from_checkpoint=None if resume == "last-on-0" else resume)
    except (OSError, ValueError) as error:
        if not os.environ.get("CATCH"):
            raise
        return {"error": str(error)}
    if final:
        trainer.save_model(f"{out}/../final")
    assert bool(zero) == trainer.is_deepspeed_enabled
    best_path = trainer.state.best_model_checkpoint
    return {
        "weights": digest(model),
        "from": watch.first,
        "seen": watch.seen,
        "best": best_path,
        "output_dir": args.output_dir,
    }


if __name__ == "__main__":
    if "FEW" in os.environ:  # So that three nodes behave as a large job.
        from launch_safe.checkpoint import placement

        assert placement.FEW
        placement.FEW = int(os.environ["FEW"])
    record(
        **{
            name: run(**json.loads(text))
            for name, _, text in (a.partition("=") for a in sys.argv[1:])
        }
    )
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
