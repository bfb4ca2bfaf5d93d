"""What a launcher and `--preload` do to the GPU before a script runs."""

import importlib.util
import re
import subprocess

import pytest
from harness import need
from hosts import BACKEND, GPU, OURS, STOCK, needs_gpu

pytest_plugins = ["hosts"]

REDUCE = f"""\
import sys
import torch
import torch.distributed as dist
dist.init_process_group("{BACKEND}")
values = torch.ones(1, device="{"cuda" if GPU else "cpu"}")
dist.all_reduce(values)
print("sum", int(values.item()), "preloaded", "launch_safe.guards.preload" in sys.modules)
dist.destroy_process_group()
"""
PARENTS_DEVICE_FILES = """\
import os, pathlib
links = pathlib.Path(f"/proc/{os.getppid()}/fd").iterdir()
print("device files", sum("/dev/nvidia" in os.path.realpath(link) for link in links))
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
def test_a_launcher_holds_no_more_of_the_gpu_than_accelerates(hosts):
    """A CUDA context opens more device files. These flags make Accelerate ask the GPU about bf16."""
    hosts.write("job.py", PARENTS_DEVICE_FILES)
    hosts.write(
        "one.yaml", "compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nnum_processes: 1\n"
    )
    ours, stock = (
        hosts.run(f"{launcher} --config_file one.yaml --mixed_precision bf16 job.py").text
        for launcher in (OURS, STOCK)
    )
    counts = [int(re.search(r"device files (\d+)", text)[1]) for text in (ours, stock)]
    assert counts[0] <= counts[1]
