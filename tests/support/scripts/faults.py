"""Plants one fault on the last rank in each attempt, in the order of the arguments."""

import atexit
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import torch
import torch.distributed as dist
from common import RANK, record


def exception():
    raise ValueError("planted with a secret")


def stuck_exit():
    threading.Thread(target=time.sleep, args=(600,)).start()
    raise KeyError("stuck")


def segfault():
    ctypes.string_at(0)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def leave():
    atexit.register(dist.destroy_process_group)
    sys.exit(0)


def hold_gil():
    ctypes.PyDLL(None).system(b"sleep 600")


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def cut():
    time.sleep(1.5)  # Until the lead has heard of this node's ranks.
    subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)


def oom():
    with open(os.environ["CGROUP"] + "/memory.limit_in_bytes", "w") as file:
        file.write(str(2**30))
    held = b"x" * 2**28
    time.sleep(2.5)  # Until its launcher has seen that.
    return held * 8


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.load_batch()

    def load_batch(self):
        time.sleep(600)


def loader():
    list(torch.utils.data.DataLoader(Data(), num_workers=1))


def slow():
    time.sleep(0.3)


def healthy():
    pass


fault = sys.argv[1 + int(os.environ["LAUNCH_SAFE_ATTEMPT"])]
dist.init_process_group("gloo")
is_last = dist.get_world_size() - 1 == RANK
dist.barrier()
if "SLOW_EXIT" in os.environ:
    atexit.register(time.sleep, 600)
if fault == "alone":
    time.sleep(4)  # Every rank is at some long work of its own.
for _ in range(1000 if fault == "slow" else 1):
    if is_last and fault not in ("skip", "alone"):
        globals()[fault]()
    if not (is_last and fault == "skip"):
        dist.all_reduce(torch.zeros(1))
if fault == "skip":
    dist.recv(torch.zeros(1), 0)
record()
dist.destroy_process_group()
