"""Ranks that start launchers in their own process: nesting.py SCENARIO..."""

import os
import sys

import torch.distributed as dist
from common import RANK, record

REPORT = os.path.join(os.path.dirname(__file__), "report.py")


def torchrun(processes, *words):
    from torch.distributed.run import main

    rendezvous = ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"]
    main([*rendezvous, f"--nproc_per_node={processes}", *words])


def accelerate():
    """As `trl` calls it."""
    from accelerate.commands.launch import launch_command, launch_command_parser

    flags = ["--multi_gpu", "--num_processes=2", f"--main_process_port={29621 + RANK}"]
    launch_command(launch_command_parser().parse_args([*flags, REPORT, "accelerate"]))


SCENARIOS = {
    "torchrun": lambda: torchrun(2, REPORT, "a b"),
    "accelerate": accelerate,
    "front_end": lambda: torchrun(1, "/site-packages/trl/scripts/sft.py", "--config", "x.yaml"),
    "helper": lambda: torchrun(1, REPORT, "helper"),
    "lone": lambda: RANK or torchrun(2, REPORT, "lone"),
}

dist.init_process_group("gloo")
codes = {}
for name in sys.argv[1:]:
    dist.barrier()
    try:
        SCENARIOS[name]()
    except SystemExit as error:
        codes[name] = error.code
dist.barrier()
record(codes=codes)
