"""Notes from a rank to its own launcher, as small files in a folder that the launcher owns.

They need neither torch nor a store, so the start-up stub can write them.
"""

from __future__ import annotations

import os
import time

from launch_safe import variables

STUB_RAN = "stub"  # holds the pid
GUARD_OFF = "guard-off."  # followed by the guard's name; holds the reason
EXCEPTION = "exception"  # JSON: what the rank is dying of
EVENT = "event."  # followed by the time; JSON for the event file

# How gloo, NCCL and the store say that the process at the other end is gone.
_PEER_GONE = (
    "Connection closed by peer",
    "Connection reset by peer",
    "Broken pipe",
    "ncclRemoteError",
    "remote process exited",
)
# How they say that a wait for other ranks has timed out: the fault is with one that did not come.
_TIMED_OUT = (
    "Timed out waiting",
    "collective operation timeout",
    "timed out in blocking wait",
    "wait timeout after",  # on the store, where a new NCCL group first meets
    "Socket Timeout",  # the same, in older releases
)


def tells_of_lost_peer(message: str) -> bool:
    return any(text in message for text in _PEER_GONE)


def tells_of_timeout(message: str) -> bool:
    return any(text in message for text in _TIMED_OUT)


def is_collateral(error: BaseException) -> bool:
    lost_peer = isinstance(error, RuntimeError) and tells_of_lost_peer(str(error))
    return lost_peer or getattr(error, "from_peer", False)


def is_timeout(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and tells_of_timeout(str(error))


def send(kind: str, text: str = "") -> bool:
    folder = os.environ.get(variables.REPORTS)
    if not folder:
        return False
    path = os.path.join(folder, f"{os.environ.get('RANK', '0')}.{kind}")
    draft = os.path.join(folder, f"_{os.getpid()}")
    try:
        with open(draft, "wb") as file:
            file.write(text.encode(errors="backslashreplace"))
        os.replace(draft, path)
    except OSError:
        return False  # The launcher has ended, or this process sees other disks.
    return True


def event(name: str, **fields: object) -> None:
    """Rank 0 speaks for the job."""
    if os.environ.get("RANK", "0") == "0" or variables.JOB not in os.environ:
        import json

        send(f"{EVENT}{time.time_ns()}", json.dumps({"event": name, "time": time.time(), **fields}))


def collect(folder: str) -> list[tuple[str, str, str]]:
    """Take the waiting reports: rank, kind and text."""
    found = []
    try:
        for name in sorted(os.listdir(folder)):
            rank, _, kind = name.partition(".")
            if rank.isdecimal():
                path = os.path.join(folder, name)
                with open(path, encoding="utf-8") as file:
                    found.append((rank, kind, file.read()))
                os.unlink(path)
    except OSError:
        pass  # Something cleared the temporary folder. The job does not depend on it.
    return found
