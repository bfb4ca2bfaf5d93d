"""Reports from a rank to its own launcher, as small files in a folder that the launcher owns.

They need neither torch nor a store. The stub imports this module: keep it light.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import time

from launch_safe.protocol import variables
from launch_safe.util.atomic import AtomicWrite
from launch_safe.util.log import debug

TYPE_CHECKING = False
if TYPE_CHECKING:
    from launch_safe.protocol.events import Event

# A file is named `<rank>.<kind>`. The kinds:
STUB_RAN = "stub"  # holds the pid
GUARD_OFF = "guard-off."  # followed by the guard's name; holds the reason
EXCEPTION = "exception"  # holds an `attempt.ExceptionReport`
EVENT = "event."  # followed by the time in nanoseconds; holds an event, its name and its time

# Makes a rank append its stack to `stack_file`. The handler is native, so it needs no GIL.
STACK_SIGNAL = _signal.SIGRTMIN + 11 if hasattr(_signal, "SIGRTMIN") else None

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
    """Return whether the error is only the effect of another rank's failure."""
    lost_peer = isinstance(error, RuntimeError) and tells_of_lost_peer(str(error))
    return lost_peer or bool(getattr(error, "from_peer", False))


def is_timeout(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and tells_of_timeout(str(error))


def stack_file(folder: str, rank: object) -> str:
    return os.path.join(folder, f"stacks-{rank}")


def send(kind: str, text: str = "") -> bool:
    """Leave a report, and return whether that worked. Called in a rank."""
    folder = os.environ.get(variables.REPORTS)
    if not folder:
        return False
    debug("report to the launcher: %s", kind.rstrip(".0123456789"))
    path = os.path.join(folder, f"{os.environ.get('RANK', '0')}.{kind}")
    try:
        with AtomicWrite(path) as temporary, open(temporary, "wb") as file:
            file.write(text.encode(errors="backslashreplace"))
    except OSError:
        return False  # The launcher has ended, or this process has other mounts.
    return True


def event(happened: Event) -> None:
    """Add an event to the run's record. All ranks may call this, and only rank 0 reports."""
    from launch_safe.protocol import codec, config

    if config.is_rank_0():
        fields = {"event": happened.name, "time": time.time(), **happened.to_json()}
        send(f"{EVENT}{time.time_ns()}", codec.dumps(fields))


def collect(folder: str) -> list[tuple[str, str, str]]:
    """Take the waiting reports, each as rank, kind and text. Called in the launcher."""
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
