"""The `teardown` guard: lets gloo's threads finish before their group or the interpreter ends.

A gloo worker thread lets go of a collective's tensors after it has woken the caller, and takes
the GIL to free them. If Python has begun to finalize by then, it ends the thread in the middle of
a C++ destructor, and the process aborts with `terminate called without an active exception`.
torch 2.1 to 2.13 have this. Python 3.13.16 parks the thread instead, and the exit hangs.
In an older torch, such as 2.1, a group's destructor also holds the GIL while it joins that thread.

The guard only waits. Destroying the group would not stop the threads while DDP still refers to
it, and could wait for a peer that never comes.
"""

import atexit
import contextlib
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

from launch_safe.guards.patching import Call, wraps

_WORKER = "pt_gloo_runloop"
_TIMEOUT = 5.0


def _status(thread: int) -> dict[str, str]:
    """Read a thread's status; empty once it has ended."""
    try:
        text = Path(f"/proc/self/task/{thread}/status").read_text(errors="replace")
    except OSError:
        return {}
    return dict(line.partition(":\t")[::2] for line in text.splitlines())


def _workers(c10d: Any) -> list[int]:
    names = {int(task): _status(int(task)).get("Name") for task in os.listdir("/proc/self/task")}
    named = [thread for thread, name in names.items() if name == _WORKER]
    if named or not any("gloo" in config for config in c10d._world.pg_backend_config.values()):
        return named
    # An older torch does not name them, so any unnamed native thread may be one.
    pythons = {thread.native_id for thread in threading.enumerate()}
    return [t for t, name in names.items() if name == names[os.getpid()] and t not in pythons]


def _await_sleep(threads: list[int]) -> None:
    """Wait until none has run for a while. One that wants the GIL wakes every switch interval."""
    deadline, before = time.monotonic() + _TIMEOUT, None
    while threads and time.monotonic() < deadline:
        statuses = [status for thread in threads if (status := _status(thread))]
        asleep = all(status["State"].startswith("S") for status in statuses)
        # Among unnamed threads is gloo's network loop, which wakes a hundred times a second.
        wakes = [
            each.get("voluntary_ctxt_switches") for each in statuses if each["Name"] == _WORKER
        ]
        if asleep and wakes == before:
            return
        before = wakes if asleep else None
        time.sleep(min(3 * sys.getswitchinterval(), 0.1))


def _await_workers(c10d: Any) -> None:
    with contextlib.suppress(OSError):  # There is no /proc.
        _await_sleep(_workers(c10d))


class _AfterExitHandlers:
    """atexit drops its handlers' arguments once all have run, and just before Python finalizes.

    A handler of ours would run before those that the script registered ahead of `import torch`.
    """

    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d

    def __del__(self) -> None:
        _await_workers(self._c10d)


def await_gloo_threads(module: Any) -> None:
    atexit.register(lambda _: None, _AfterExitHandlers(module))

    @wraps(module, "destroy_process_group")
    def _destroy(call: Call) -> Any:
        _await_workers(module)
        return call()
