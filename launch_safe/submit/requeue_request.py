"""A second way for launchers to ask their wrapper for a requeue, beside their exit code.

After an out-of-memory kill anywhere in a step, srun exits with 1 whatever its tasks exit with. So
the wrapper also listens on an abstract Unix socket, which the launchers on its host can reach from
inside a container.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from collections.abc import Mapping

from launch_safe.submit import slurm_job

CODES = (slurm_job.ASK_STOPPED, slurm_job.ASK_TERMINATED)
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


def _address(env: Mapping[str, str]) -> str:
    return f"\0launch-safe {env[slurm_job.ATTENDED]}"


def send(env: Mapping[str, str], code: int) -> None:
    """Called by a launcher that is about to exit with `code`. On other hosts nobody listens."""
    if code in CODES and slurm_job.is_attended(env):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(_address(env))
            connection.send(bytes([code]))


def listen(env: Mapping[str, str]) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.setblocking(False)
    with contextlib.suppress(OSError):  # The exit code still serves.
        listener.bind(_address(env))
        listener.listen()
    return listener


def received(listener: socket.socket) -> int | None:
    """The code that a process of this user has sent. Called once the launchers have ended."""
    with contextlib.suppress(OSError), listener:
        while True:
            with listener.accept()[0] as connection:
                peer = connection.getsockopt(
                    socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
                )
                if _CREDENTIALS.unpack(peer)[1] == os.getuid():
                    data = connection.recv(1, socket.MSG_DONTWAIT)
                    if data and data[0] in CODES:
                        return data[0]
    return None
