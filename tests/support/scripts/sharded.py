"""Trainer runs with a model that is split over the ranks: sharded.py NAME=JSON...

Each runs `run` with those keywords. A run that is stopped ends the script, so it comes last.
"""

import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from transformers import GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

# isort: split
# --preload makes only the imports that come before the script's own modules.
import cpu_fsdp  # noqa: F401
from common import RANK, record
from trainer import Planted, Watch, digest, evaluating, model_and_data

from launch_safe.guards import sharding


class Stop(TrainerCallback):
    """Sends SIGUSR1 at a step. The steps after it are slow, so that the job is still there."""

    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.step and RANK == 0:
            os.kill(os.getppid(), signal.SIGUSR1)
        if state.global_step >= self.step:
            time.sleep(0.5)


class SavesOnRank0(TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_save(self, args, state, control, **kwargs):
        if RANK == 0:
            began = time.monotonic()
            self.trainer.save_model(f"{args.output_dir}/final")
            assert time.monotonic() - began < 8

    on_step_end = on_save


class SavesOneFile(Trainer):
    def _save_checkpoint(self, model, trial):
        folder = f"{self.args.output_dir}/checkpoint-{self.state.global_step}"
        self.model.config.save_pretrained(folder)


class SavesItself(Trainer):
    def _save_checkpoint(self, model, trial):
        folder = f"{self.args.output_dir}/checkpoint-{self.state.global_step}"
        self.save_model(folder)
        if self.args.should_save:
            self.state.save_to_json(f"{folder}/trainer_state.json")


def split_by_transformers(model, folder):
    from transformers.distributed import DistributedConfig

    model.save_pretrained(folder)
    dist.barrier()
    split = DistributedConfig(fsdp_size=dist.get_world_size())
    return GPT2LMHeadModel.from_pretrained(folder, distributed_config=split)


def run(
    out,
    fsdp=None,
    state="SHARDED",
    hybrid=False,
    trains=True,
    zero=False,
    at_load=False,
    one_file=False,
    itself=False,
    lora=False,
    unfrozen=False,
    resume=None,
    stop=None,
    best=None,
    final=None,
    **more,
):
    """`fsdp`: the version, unless the launcher's config has it. `final`: who saves the model."""
    out = os.path.expandvars(out)
    settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, **more}
    if fsdp:
        config = {"version": fsdp, "state_dict_type": f"{state}_STATE_DICT"}
        if hybrid:  # Each two ranks share one copy of the model.
            torch.cpu.device_count = lambda: 2
            os.environ["FSDP_SHARDING_STRATEGY"] = "HYBRID_SHARD"
        settings |= {"fsdp": True, "fsdp_config": {**config, "sync_module_states": False}}
    if zero:
        import deepspeed

        deepspeed.ops.__compatible_ops__.clear()  # It would build one, for minutes.
        stage = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
        batch = {"train_micro_batch_size_per_gpu": "auto"}
        settings["deepspeed"] = {"zero_optimization": stage, **batch}
    settings |= evaluating() if best else {}
    args = TrainingArguments(out, use_cpu=True, report_to=[], disable_tqdm=True, **settings)
    model, data = model_and_data()
    if at_load:
        model = split_by_transformers(model, f"{out}-base")
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    if unfrozen:
        model.transformer.ln_f.requires_grad_()
    watch = Watch(None)
    callbacks = [watch, Stop(stop)] if stop else [watch]
    trainer = (SavesOneFile if one_file else SavesItself if itself else Planted)(
        model=model, args=args, train_dataset=data, eval_dataset=data, callbacks=callbacks
    )
    trainer.best = best
    if final == "callback":
        trainer.add_callback(SavesOnRank0(trainer))
    if trains:
        trainer.train(resume_from_checkpoint=resume and os.path.expandvars(resume))
    result = {
        "weights": digest(trainer.model),
        "from": watch.first,
        "fsdp": trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version,
        "strategy": str(getattr(trainer.model, "sharding_strategy", None)),
        "parameters": sharding.parameter_count(trainer.model),
    }
    if final == "all" or (final == "rank 0" and RANK == 0):
        trainer.save_model(f"{out}/final")
    dist.all_reduce(torch.ones(1))
    return result


if __name__ == "__main__":
    results = {}
    try:
        for name, _, text in (word.partition("=") for word in sys.argv[1:]):
            results[name] = run(**json.loads(text))
    finally:
        record(**results)
