"""A hand-written Accelerate loop: states.py NAME=JSON..., as trainer.py takes them."""

import json
import os
import shutil
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, set_seed
from common import RANK, record


class Counter:
    step, kill_at = 0, None

    def state_dict(self):
        if self.step == self.kill_at and RANK == 0:
            os.kill(os.getpid(), 9)
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def run(out, steps=6, load=False, named=False, alone=False, kill_at=None, wipe=None, limit=1):
    out = os.path.expandvars(out)
    config = ProjectConfiguration(out, automatic_checkpoint_naming=not named, total_limit=limit)
    accelerator = Accelerator(project_config=config)
    if wipe == socket.gethostname():
        shutil.rmtree(out)
    set_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    if accelerator.state.distributed_type == "DEEPSPEED":
        accelerator.state.deepspeed_plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 1
    model, optimizer = accelerator.prepare(model, optimizer)
    torch.manual_seed(RANK)
    counter = Counter()
    accelerator.register_for_checkpointing(counter)
    if load == "newest folder":
        folders = [path for path in Path(out).parent.glob("*") if path.is_dir()]
        if folders:
            accelerator.load_state(max(folders, key=os.path.getctime))
    elif load:
        accelerator.load_state(out if named else None if load is True else load)
    first, counter.kill_at, saved = counter.step, kill_at, None
    while counter.step < steps:
        accelerator.backward(model(torch.randn(2, 4)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        counter.step += 1
        if counter.step % 2 == 0:
            if accelerator.is_main_process or not alone:
                saved = accelerator.save_state(out if named else None)
            accelerator.wait_for_everyone()
    weights = [p.tolist() for p in model.parameters()]
    return {"weights": weights, "from": first, "saved": saved and str(saved)}


def sharded(out, wipe):
    """FSDP's file layout: Accelerate writes it through `torch.distributed.checkpoint`."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    out, accelerator = os.path.expandvars(out), Accelerator()
    mesh = init_device_mesh("cpu", (accelerator.num_processes,))
    whole = torch.arange(16.0).reshape(4, 4)

    def state(tensor):
        return {
            "split": distribute_tensor(tensor, mesh, [Shard(0)]),
            "same": distribute_tensor(tensor, mesh, [Replicate()]),
        }

    loaded = state(torch.zeros(4, 4))
    accelerator.register_save_state_pre_hook(
        lambda _, __, to: dcp.save(state(whole), checkpoint_id=f"{to}/pytorch_model_fsdp_0")
    )
    accelerator.register_load_state_pre_hook(
        lambda _, source: dcp.load(loaded, checkpoint_id=f"{source}/pytorch_model_fsdp_0")
    )
    accelerator.save_state(out)
    files = sorted(os.listdir(Path(out, "pytorch_model_fsdp_0")))
    if wipe == socket.gethostname():
        shutil.rmtree(out)
    dist.barrier()
    accelerator.load_state(out)
    return {"files": files, "equal": all(t.full_tensor().equal(whole) for t in loaded.values())}


def direct(out):
    """DeepSpeed's engine, with no Trainer or Accelerator around it."""
    import deepspeed

    out, model = os.path.expandvars(out), torch.nn.Linear(4, 4)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config
    )
    engine.backward(engine(torch.ones(1, 4)).sum())
    engine.step()
    engine.save_checkpoint(out, client_state={"mark": 7})
    return {
        "mark": engine.load_checkpoint(out)[1]["mark"],
        "node_local": engine.use_node_local_storage(),
    }


results = {}
for name, _, text in (word.partition("=") for word in sys.argv[1:]):
    results[name] = {"sharded": sharded, "direct": direct}.get(name, run)(**json.loads(text))
record(**results)
dist.barrier()
dist.destroy_process_group()
