"""What a launcher and `--preload` do to the GPU before a script runs."""

import importlib.util
import subprocess

import pytest
from harness import need
from hosts import BACKEND, GPU, PYTHON, needs_gpu

pytest_plugins = ["hosts"]

REDUCE = f"""\
import sys
import torch
import torch.distributed as dist
dist.init_process_group("{BACKEND}")
values = torch.ones(1, device="{"cuda" if GPU else "cpu"}")
dist.all_reduce(values)
print("sum", int(values.item()), "preloaded", "launch_safe.runtime.preload" in sys.modules)
dist.destroy_process_group()
"""
# A launcher that looks for a CUDA context in itself after its job, and again once it has one.
LAUNCHER = """\
import os, sys
from launch_safe.cli import launch
code = launch.run(sys.argv[1:])
import torch
held = torch._C._cuda_hasPrimaryContext(0)
torch.zeros(1, device="cuda")
print("context", held, "and then", torch._C._cuda_hasPrimaryContext(0), flush=True)
os._exit(code)
"""


@pytest.mark.parametrize("library", ["peft", "deepspeed", "bitsandbytes"])
def test_preload_works_or_stands_back(hosts, library):
    """A fork cannot use CUDA if an import has initialised it."""
    need(importlib.util.find_spec(library), f"{library} is not installed")
    hosts.write("job.py", f"import {library}\n{REDUCE}")
    result = hosts.launch("--multi_gpu --preload job.py")
    assert len(result.lines(f"sum 2 preloaded {not result.lines('--preload is off')}")) == 2


@needs_gpu
def test_a_gpu_named_by_its_uuid(hosts):
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    chosen = ["-i", hosts.env["CUDA_VISIBLE_DEVICES"]]
    hosts.env["CUDA_VISIBLE_DEVICES"] = subprocess.check_output(query + chosen, text=True).strip()
    hosts.write("job.py", REDUCE)
    assert len(hosts.launch("--multi_gpu job.py").lines("sum 2")) == 2


@needs_gpu
def test_a_launcher_makes_no_cuda_context(hosts):
    """A config file and `--mixed_precision` together make Accelerate ask the GPU about bf16."""
    hosts.write("launcher.py", LAUNCHER)
    hosts.write("job.py", REDUCE)
    hosts.write("ddp.yaml", "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\n")
    words = "--config_file ddp.yaml --mixed_precision bf16 job.py"
    result = hosts.launch(words, launcher=f"{PYTHON} launcher.py")
    assert len(result.lines("sum 2")) == len(result.lines("context False and then True")) == 2
