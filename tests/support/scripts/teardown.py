"""Ends while a gloo thread is freeing a tensor. Each case is a fork that exits as a script does."""

import atexit
import ctypes
import json
import os
import signal
import sys
import threading
import time

handlers = []
atexit.register(lambda: [handler() for handler in handlers])  # Ahead of torch, so it runs last.

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


class SlowToFree:
    """Stretches the moment in which the thread needs the GIL."""

    def __init__(self, freeing):
        self.freeing = freeing

    def __del__(self):
        self.freeing.set()
        start = time.thread_time()
        while time.thread_time() < start + 0.2:
            pass


def last_collective(store):
    """The peer joins once only gloo refers to the tensor."""
    tensor, freeing = torch.ones(1), threading.Event()
    tensor.rider = SlowToFree(freeing)
    dist.all_reduce(tensor, async_op=True)
    del tensor
    store.set("join", "")
    assert freeing.wait(60)


def finished(store):
    last_collective(store)


def failed(store):
    last_collective(store)
    sys.exit(3)


def destroyed(store):
    last_collective(store)
    signal.alarm(10)  # A deadlock then shows in the exit code.
    dist.destroy_process_group()


def in_exit_handler(store):
    handlers.append(lambda: last_collective(store))


def peer_never_comes(store):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(dist.group.WORLD))  # Its destructor would wait.
    dist.all_reduce(torch.ones(1), async_op=True)


def start(case, rank):
    if pid := os.fork():
        return pid
    store = dist.FileStore(f"{case.__name__}-{os.getppid()}", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    if rank == 0:
        case(store)
        sys.exit()
    store.wait(["join"])
    dist.all_reduce(torch.ones(1))
    time.sleep(90)
    os._exit(1)


codes = {}
for case in (finished, failed, destroyed, in_exit_handler, peer_never_comes):
    subject, peer = start(case, 0), start(case, 1)
    codes[case.__name__] = os.waitstatus_to_exitcode(os.waitpid(subject, 0)[1])
    os.kill(peer, signal.SIGKILL)
    os.waitpid(peer, 0)
print(json.dumps(codes))
