"""`fetch.py GB`: node 1 fetches a file from node 0, as a resume on private disks does.

It prints the seconds, the extra memory in MB, and the seconds that the disk and the link need
for the same bytes on their own.
"""

import os
import resource
import socket
import sys
import threading
import time
from pathlib import Path

import torch.distributed  # noqa: F401  Its memory is not the transfer's.

from launch_safe.checkpoint import transfer
from launch_safe.distributed.group import StoreGroup
from launch_safe.distributed.job import current_job
from launch_safe.protocol.checkpoint import Transfer
from launch_safe.protocol.codec import Exchange
from launch_safe.util import fs

BLOCK = os.urandom(1 << 20)
BLOCKS = int(float(sys.argv[1]) * 1000)


def write(path: Path) -> float:
    began = time.perf_counter()
    with path.open("wb") as file:
        file.writelines([BLOCK] * BLOCKS)
        file.flush()
        os.fsync(file.fileno())
    return time.perf_counter() - began


def send_over_loopback() -> float:
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender = socket.create_connection(server.getsockname())
        receiver, buffer, left = server.accept()[0], bytearray(len(BLOCK)), BLOCKS * len(BLOCK)
    began = time.perf_counter()
    threading.Thread(target=lambda: list(map(sender.sendall, [BLOCK] * BLOCKS))).start()
    while left:
        left -= receiver.recv_into(buffer)
    return time.perf_counter() - began


def peak_memory() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


ours = current_job()
assert ours and ours.config.nodes == 2, "run it on two nodes, with one rank on each"
group, home = StoreGroup(ours, "fetch"), Path(f"disk-{ours.rank}")
home.mkdir()
if group.rank == 0:
    write(home / "file")
group.barrier("write")
transfers = [Transfer(0, 0, 1, {"file": BLOCKS * len(BLOCK)})]
memory, start = peak_memory(), time.perf_counter()
transfer.carry_out(group, transfers, home, home)
fs.fsync_all(home, ["file"])
seconds = time.perf_counter() - start
extra = group.agree(
    Exchange[float, float]("fetch"), peak_memory() - memory, lambda given: max(given.values())
)
if group.rank == 1:
    print("result", seconds, extra, write(home / "again"), send_over_loopback())
