"""Notes from a rank to its own launcher, as small files in a folder that the launcher owns.

They need neither torch nor a store, so the start-up stub can write them.
"""

from __future__ import annotations

import os

from launch_safe import variables

STUB_RAN = "stub"
GUARD_OFF = "guard-off."  # followed by the guard's name; holds the reason
COLLATERAL = "collateral"  # the rank died of another rank's death


# How gloo, NCCL and the store say that the process at the other end is gone.
_PEER_GONE = (
    "Connection closed by peer",
    "Connection reset by peer",
    "Broken pipe",
    "ncclRemoteError",
    "remote process exited",
)


def is_collateral(error: BaseException) -> bool:
    lost_peer = isinstance(error, RuntimeError) and any(text in str(error) for text in _PEER_GONE)
    return lost_peer or getattr(error, "from_peer", False)


def send(kind: str, text: str = "") -> None:
    folder = os.environ.get(variables.REPORTS)
    if not folder:
        return
    path = os.path.join(folder, f"{os.environ.get('RANK', '0')}.{kind}")
    draft = os.path.join(folder, f"_{os.getpid()}")
    try:
        with open(draft, "wb") as file:
            file.write(text.encode(errors="backslashreplace"))
        os.replace(draft, path)
    except OSError:
        return  # The launcher has ended, or this process sees other disks.


def collect(folder: str) -> list[tuple[str, str, str]]:
    """Take the waiting reports: rank, kind and text."""
    found = []
    try:
        for name in os.listdir(folder):
            rank, _, kind = name.partition(".")
            if rank.isdecimal():
                path = os.path.join(folder, name)
                with open(path, encoding="utf-8") as file:
                    found.append((rank, kind, file.read()))
                os.unlink(path)
    except OSError:
        pass  # Something cleared the temporary folder. The job does not depend on it.
    return found
