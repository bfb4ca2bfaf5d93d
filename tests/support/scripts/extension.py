"""Builds a small extension with torch. With an argument once, else in each state of its lock."""

import ctypes
import os
import signal
import sys
import time
import types
from pathlib import Path

from forks import Fork, pause_once, report
from torch.utils import cpp_extension, file_baton

BUILD = "_run_ninja_build"
ROOT = Path(os.environ["TORCH_EXTENSIONS_DIR"])


def load(name):
    """What the library answers, and where in the cache it lies."""
    path = cpp_extension.load(name, ["answer.cpp"], is_python_module=False)
    return [ctypes.CDLL(path).answer(), os.path.relpath(path, ROOT)]


def build_slowly(name):
    pause_once(cpp_extension, BUILD)
    return load(name)


def load_or_stall(name):
    def sleep(_):
        raise TimeoutError("torch waits for the lock")

    file_baton.time = types.SimpleNamespace(time=time.time, sleep=sleep)
    return [load(name), load(name)]


def wait_and_load(name):
    pause_once(time, "sleep")
    return load(name)


def killed():
    builder = Fork(build_slowly, "killed")
    assert builder.next() == "paused"
    os.kill(builder.process.pid, signal.SIGKILL)
    builder.process.join()
    return [Fork(load_or_stall, "killed").next() for _ in range(2)]


def old_and_unclaimed():
    (ROOT / "old").mkdir()
    (ROOT / "old/lock").touch()
    os.utime(ROOT / "old/lock", (1000, 1000))
    return Fork(load_or_stall, "old").next()


def live():
    builder = Fork(build_slowly, "live")
    assert builder.next() == "paused"
    os.utime(ROOT / "live/lock", (1000, 1000))
    waiter = Fork(wait_and_load, "live")
    assert waiter.next() == "paused"
    return [builder.resume(), waiter.resume()]


def new_and_unclaimed():
    """As a build that runs without launch-safe holds it."""
    (ROOT / "live/lock").touch()
    waiter = Fork(wait_and_load, "live")
    first = waiter.next()
    (ROOT / "live/lock").unlink()
    return [first, waiter.resume()]


if sys.argv[1:] == ["hold"]:
    setattr(cpp_extension, BUILD, lambda *_, **__: (print("building", os.getpid()), time.sleep(90)))
    load("shared")
elif sys.argv[1:] == ["load"]:
    while not Path("go").exists():
        time.sleep(0.05)
    print("loaded", *load("shared"))
else:
    report(killed, old_and_unclaimed, live, new_and_unclaimed)
