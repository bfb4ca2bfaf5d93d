"""Small trainings with many kinds of data, which note all that a resume must reproduce.

trainings.py FILE runs the trainings of a JSON file: {name: the keywords of `train`}. It passes over
those that have a result, so it can be run again after a crash or a stop.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

RANK, RANKS = (int(os.environ.get(name, n)) for n, name in enumerate(("RANK", "WORLD_SIZE")))
LENGTH, MASK = 4, 127
FIGURES = ("step", "loss", "eval_loss", "train_loss", "total_flos", "num_input_tokens_seen")


def row(number):
    """Its first token is its number."""
    with open(f"reads-{RANK}", "a") as file:
        file.write(f"{number}\n")
    return {"input_ids": [number % MASK, *((number * n + 7) % MASK for n in range(2, LENGTH + 1))]}


class Rows(Dataset):
    """Each row ends in a random token, from a generator of the dataset's own."""

    def __init__(self, count):
        self.count, self.generator = count, np.random.default_rng(RANK)

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return {"input_ids": [*row(number)["input_ids"][:-1], int(self.generator.integers(MASK))]}


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return map(
            row, range(self.count)[slice(worker and worker.id, None, worker and worker.num_workers)]
        )


class StatefulStream(Stream):
    """With `lag`, its state is wrong."""

    done = start = 0

    def __init__(self, count, lag=0):
        self.count, self.lag = count, lag

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        numbers = range(self.count)[
            slice(worker and worker.id, None, worker and worker.num_workers)
        ]
        self.done, self.start = self.start, 0
        for number in numbers[self.done :]:
            self.done += 1
            yield row(number)

    def state_dict(self):
        return {"done": max(self.done - self.lag, 0)}

    def load_state_dict(self, state):
        self.start = state["done"]


def make_data(kind, count):
    if kind in ("list", "plain"):
        return [row(number) for number in range(count)]
    if kind in ("rows", "stream", "stateful"):
        return {"rows": Rows, "stream": Stream, "stateful": StatefulStream}[kind](count)
    if kind == "uneven":
        return Stream(count * (RANK + 1))
    if kind == "lagging":
        return StatefulStream(count, lag=1)
    import datasets

    table = datasets.Dataset.from_dict({"number": list(range(count))})
    if kind == "table":
        return table.map(lambda each: row(each["number"]), remove_columns="number")
    stream = table.to_iterable_dataset(num_shards=4)
    stream = stream.shuffle(seed=3, buffer_size=6) if kind == "shuffled" else stream
    return stream.map(lambda each: row(each["number"]), remove_columns="number")


class Collator:
    """Masks tokens at random. Like transformers', it makes its own generator at its first call."""

    def __init__(self, source):
        self.source, self.generator = source, None

    def __call__(self, rows):
        ids = torch.tensor([each["input_ids"] for each in rows])
        if self.source == "own" and self.generator is None:
            self.generator = torch.Generator().manual_seed(5)
        if self.source == "clock":
            ids[:, 1] = torch.tensor(list(os.urandom(len(ids)))) % MASK
        elif self.source:
            ids[:, 1] = torch.randint(MASK, (len(ids),), generator=self.generator)
        if self.source == "all":
            ids[:, 2] = (random.randrange(MASK) + np.random.randint(MASK)) % MASK
        return {"input_ids": ids, "labels": ids}


class Noting(Trainer):
    name, has_plain_loader = "", False

    def training_step(self, model, inputs, *args, **kwargs):
        with open(f"{self.name}.batches-{RANK}", "a") as file:
            entry = [os.getpid(), self.state.global_step, inputs["input_ids"].tolist()]
            file.write(json.dumps(entry) + "\n")
        return super().training_step(model, inputs, *args, **kwargs)

    def get_train_dataloader(self):
        if not self.has_plain_loader:
            return super().get_train_dataloader()
        sampler = DistributedSampler(self.train_dataset, RANKS, RANK)
        return DataLoader(
            self.train_dataset,
            self.args.per_device_train_batch_size,
            sampler=sampler,
            collate_fn=self.data_collator,
            num_workers=self.args.dataloader_num_workers,
        )


class Counts(TrainerCallback, getattr(transformers.trainer_callback, "ExportableState", object)):
    """Its state differs between the ranks."""

    total = 0

    def on_step_end(self, args, state, control, **kwargs):
        self.total += RANK + 1

    def state(self):
        return {"args": {}, "attributes": {"total": self.total}}


class Faults(TrainerCallback):
    """Each of `faults` happens once, as its step begins."""

    def __init__(self, name, faults, until):
        self.name, self.faults, self.until, self.is_stopping = name, faults, until, False

    def on_step_begin(self, args, state, control, **kwargs):
        for kind, step in self.faults:
            mark = Path(f"{self.name}.{kind}-{step}-{RANK}")
            if step == state.global_step and not mark.exists():
                mark.touch()
                if RANKS > 1:
                    dist.barrier()
                if kind == "crash":
                    raise type(f"Planted_{self.name}_{step}", (Exception,), {})
                self.is_stopping = True
                if RANK == 0:
                    os.kill(os.getppid(), signal.SIGUSR1)
        if self.is_stopping:
            time.sleep(0.6)

    def on_save(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == self.until


class EndsAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == self.step


def engine_settings(engine):
    if engine.startswith("fsdp"):
        import cpu_fsdp  # noqa: F401

        config = {"version": int(engine[-1]), "state_dict_type": "SHARDED_STATE_DICT"}
        return {"fsdp": True, "fsdp_config": {**config, "sync_module_states": False}}
    if engine.startswith("zero"):
        import deepspeed

        deepspeed.ops.__compatible_ops__.clear()  # It would build one, for minutes.
        batch = dict.fromkeys(
            ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"
        )
        return {"deepspeed": {"zero_optimization": {"stage": int(engine[-1])}, **batch}}
    return {}


def whole_weights(trainer):
    if trainer.is_deepspeed_enabled:
        from deepspeed.utils import safe_get_full_fp32_param as whole
    elif trainer.is_fsdp_enabled and hasattr(trainer.model, "summon_full_params"):
        with trainer.model.summon_full_params(trainer.model):
            return torch.cat([w.flatten() for w in trainer.model.parameters()]).tolist()
    else:

        def whole(weight):
            return weight.full_tensor() if hasattr(weight, "full_tensor") else weight

    trained = (weight for weight in trainer.model.parameters() if weight.requires_grad)
    return torch.cat([whole(weight).flatten() for weight in trained]).tolist()


def make_collator(source):
    if source != "mlm":
        return Collator(source)
    from tokenizers import Tokenizer, models

    words = models.WordLevel({str(number): number for number in range(MASK + 1)}, "0")
    special = {"pad_token": "0", "mask_token": str(MASK)}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), **special)
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.8, seed=3)


def make_trainer(
    name,
    out=None,
    data="list",
    rows=22,
    collator=None,
    engine="ddp",
    lora=False,
    dropout=0.1,
    faults=(),
    until=None,
    ends_at=None,
    evaluates=False,
    kind=Noting,
    **more,
):
    settings = {
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
        "adam_epsilon": 1e-4,  # Gradients that are only rounding errors move no weight.
        "logging_steps": 3,
        "save_steps": 1,
        "include_num_input_tokens_seen": True,
        **engine_settings(engine),
        **more,
    }
    if evaluates:
        is_new = hasattr(TrainingArguments, "eval_strategy")
        settings["eval_strategy" if is_new else "evaluation_strategy"] = "epoch"
    folder = os.path.expandvars(out or name)
    args = TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **settings)
    transformers.set_seed(0)
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    size = {"n_positions": LENGTH, "n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": MASK + 1}
    model = GPT2LMHeadModel(GPT2Config(**size, **drops, bos_token_id=0, eos_token_id=0))
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    trainer = kind(
        model=model,
        args=args,
        train_dataset=make_data(data, rows),
        eval_dataset=make_data("list", 4),
        data_collator=make_collator(collator),
        callbacks=[Counts(), Faults(name, faults, until), *([EndsAt(ends_at)] if ends_at else [])],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.name, trainer.has_plain_loader = name, data == "plain"
    return trainer


def finish(trainer, resume=None):
    """Train, and leave the result. `resume`: a path, or True."""
    Path(f"reads-{RANK}").write_text("")
    output = trainer.train(resume_from_checkpoint=resume)
    logs = [{k: v for k, v in each.items() if k in FIGURES} for each in trainer.state.log_history]
    if trainer.is_deepspeed_enabled and trainer.model_wrapped.zero_optimization_stage() == 3:
        logs[-1].pop("total_flos")  # It counts the weights that happen to be gathered.
    counts = next(each for each in trainer.callback_handler.callbacks if type(each) is Counts)
    result = {
        "weights": whole_weights(trainer),
        "step": output.global_step,
        "train_loss": output.training_loss,
        "logs": logs,
        "callback": counts.total if Counts.__bases__[1] is not object else 0,
        "reads": len(Path(f"reads-{RANK}").read_text().split()),
    }
    Path(f"{trainer.name}.result-{RANK}").write_text(json.dumps(result))
    if RANKS > 1:
        dist.barrier()


def train(name, resume=None, again=False, **settings):
    """`again`: then resume from each of its checkpoints, as trainings named NAME@STEP."""
    finish(
        make_trainer(name, **settings), resume is True or (resume and os.path.expandvars(resume))
    )
    steps = sorted(int(path.name.partition("-")[2]) for path in Path(name).glob("checkpoint-*"))
    for step in steps[:-1] if again else ():
        if RANK == 0:
            print(f"\n== {name}@{step}", file=sys.stderr, flush=True)
        train(f"{name}@{step}", f"{name}/checkpoint-{step}", out=f"{name}-again", **settings)


def run_file(run):
    for name, settings in json.loads(Path(sys.argv[1]).read_text()).items():
        if not Path(f"{name}.result-{RANK}").exists():
            if RANK == 0:
                print(f"\n== {name}", file=sys.stderr, flush=True)
            run(name, **settings)


if __name__ == "__main__":
    run_file(train)
