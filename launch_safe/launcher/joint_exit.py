"""Makes the launchers of a Slurm step exit at the same moment.

With --kill-on-bad-exit, the first task to exit with a code other than 0 has srun send SIGTERM to
the step. A shell that is still waiting for its launcher dies of that, and srun then reports 143 in
place of the job's code. So all must be gone within the time of that round trip.

A process that has imported torch takes too long to exit, so each launcher replaces itself with a
shell. Those of the followers wait on a connection to the lead, which closes when the lead goes.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import struct
import sys

from launch_safe.launcher.control import await_lead
from launch_safe.launcher.rendezvous.params import SHUTDOWN_GRACE, RendezvousResult
from launch_safe.util import network


class JointExit:
    def __init__(self, meeting: RendezvousResult, one_node: bool) -> None:
        """Called by every launcher, before its ranks start."""
        self._address = meeting.part.address
        # Nothing is accepted: the connections wait in the backlog, and take none of our files.
        self._listener = listener = network.listen([0], one_node) if meeting.index == 0 else None
        port = listener and listener.getsockname()[1]
        self._port = await_lead(meeting, "exit-port", lambda: port)

    def leave(self, code: int) -> None:
        """Exit with `code`. The lead calls this once the followers' lifelines have closed.

        Returns if the lead is gone already, or there is no shell.
        """
        line = f"exit {code}"
        if not self._listener:
            if not (connection := network.connect(self._address, self._port)):
                return
            connection.setblocking(True)
            limit = struct.pack("ll", int(2 * SHUTDOWN_GRACE), 0)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
            os.dup2(connection.fileno(), 0)
            line = f"read _ 2>/dev/null; {line}"
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, AttributeError):
                stream.flush()
        with contextlib.suppress(OSError):
            os.execve("/bin/sh", ["sh", "-c", line], {})
