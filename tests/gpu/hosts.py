"""Two launchers that pass for two hosts, with one rank each on the same GPU.

NCCL refuses two ranks of one host on one GPU, and tells hosts apart by `NCCL_HOSTID`. With one for
each launcher, the ranks talk through NCCL's socket transport on loopback. Without a GPU they use gloo.

PYTEST_DONT_REWRITE: the checks import this module before pytest loads it as a plugin.
"""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from harness import ROOT, SCRIPTS, Result, Site, need

GPU = torch.cuda.is_available()
BACKEND = "nccl" if GPU else "gloo"
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")

PYTHON = shlex.quote(sys.executable)
OURS = f"{PYTHON} -m launch_safe"
STOCK = f"{PYTHON} -m accelerate.commands.launch"
_UNSHARE = "unshare --mount" + (" --map-root-user" if os.geteuid() else "")


class Hosts(Site):
    def __init__(self, folder):
        super().__init__(folder)
        inherited = ("CUDA_", "NCCL_DEBUG", "NVIDIA_")
        self.env |= {name: v for name, v in os.environ.items() if name.startswith(inherited)}
        path = [ROOT, SCRIPTS, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        self.env |= {
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "JOBS": str(Path(__file__).with_name("jobs")),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # for deterministic matrix products
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "TRITON_CACHE_DIR": str(self.folder),
        }
        if GPU:
            self.env |= {
                "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
                "DS_ACCELERATOR": "cuda",
                "TORCH_EXTENSIONS_DIR": str(self.folder / "extensions"),
            }
        self._has_private_disks = False

    def __exit__(self, *error):
        """torchrun's ranks outlive a launcher that is killed, and would keep the GPU."""
        for launcher in (process for process in self._started if process.poll() is None):
            for child in psutil.Process(launcher.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        super().__exit__(*error)

    def add_private_disks(self):
        """From now on host N sees the folder `diskN` as `private`."""
        for name in ("private", "disk0", "disk1"):
            (self.folder / name).mkdir()
        trial = f"{_UNSHARE} mount --bind disk0 private"
        allowed = subprocess.run(trial, shell=True, cwd=self.folder).returncode == 0
        need(allowed, "private disks need mount namespaces")
        self._has_private_disks = True

    def launch(self, words, code=0, launcher=OURS, timeout=180):
        """Runs `launcher words` on both hosts. Each must exit with `code`, as `Running.wait` takes it."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"--main_process_ip 127.0.0.1 --main_process_port {free.getsockname()[1]}"
        launchers = []
        for host in range(2):
            wiring = f"--num_machines 2 --num_processes 2 --machine_rank {host} {address}"
            line = f"exec env NCCL_HOSTID=host{host} {launcher} {wiring} {words}"
            if self._has_private_disks:
                inside = shlex.quote(f"mount --bind disk{host} private && {line}")
                line = f"exec {_UNSHARE} bash -c {inside}"
            launchers.append(self.start(line))
        try:
            results = [running.wait(code, timeout) for running in launchers]
        except BaseException:
            print("== host 1:", launchers[1].text, sep="\n")
            raise
        return Result(results[0].code, "".join(result.text for result in results))


@pytest.fixture
def hosts(tmp_path):
    with Hosts(tmp_path) as made:
        yield made
