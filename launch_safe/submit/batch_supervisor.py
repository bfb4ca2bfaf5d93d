"""Keeps a wrapper alive in a batch job, outside any container, to pass on signals and to requeue.

srun and mpirun answer SIGTERM by killing their tasks, and die of a SIGUSR1 that comes before those
have started. So SIGTERM goes straight to the launchers on this host, which tell the others, and
SIGUSR1 waits until one of them handles it.

Launchers ask for a requeue with their exit code. After an out-of-memory kill anywhere in a step,
srun exits with 1 whatever its tasks exit with. So those on this host also send it to a socket.
"""

from __future__ import annotations

import contextlib
import enum
import os
import signal
import socket
import struct
import subprocess
import time

from launch_safe import cluster
from launch_safe.cluster import block_sigterm
from launch_safe.cluster.base import REQUEUE_CODES
from launch_safe.protocol.exit_codes import EXIT_STOPPED, REQUEUE_TERMINATED
from launch_safe.protocol.plan import Environment
from launch_safe.protocol.variables import PREFIX, SUPERVISED
from launch_safe.util import procfs
from launch_safe.util.log import debug

STOP_ASKED = PREFIX + "STOP_ASKED"  # by a batch shell that got SIGUSR1 before we ran
_USER_SIGNALS = {signal.SIGUSR1, signal.SIGUSR2}
# After this long, a step with no launcher on this host is taken to have them elsewhere.
_START_TIME = 60.0
_REQUEUE_TIMEOUT = 600.0
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid

Program = enum.Enum("Program", "SRUN OPEN_MPI HYDRA")

_pending: set[int] = set()  # signals that are not yet passed on


def is_wanted() -> bool:
    return cluster.scheduler(os.environ).can_requeue() and not os.isatty(0)


def prepare() -> dict[str, str]:
    """Return the launchers' environment. Called early: until then SIGUSR1 is lost, or kills."""
    if not is_wanted():
        return dict(os.environ)
    if os.environ.pop(STOP_ASKED, None):
        _pending.add(signal.SIGUSR1)
    for number in (*_USER_SIGNALS, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: _pending.add(received))
    scheduler = cluster.scheduler(os.environ)
    return scheduler.launcher_env() | {SUPERVISED: f"{scheduler.job_id()} {os.getpid()}"}


def supervise(argv: list[str], env: Environment, program: Program) -> int:
    if endings := _pending - _USER_SIGNALS:
        return 128 + max(endings)
    scheduler, listener = cluster.scheduler(env), socket.socket(socket.AF_UNIX)
    listener.setblocking(False)
    with contextlib.suppress(OSError):  # The exit code still serves.
        listener.bind(scheduler.supervisor_address())
        listener.listen()
    # mpirun must not see even the scheduler's SIGTERM. srun ignores it in a job that is ending.
    blocked = [] if program == Program.SRUN else [signal.SIGTERM]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    if program == Program.OPEN_MPI:
        block_sigterm.ignore_forwarded_sigterm()
    # A group of its own keeps it from `scancel --full --signal`, which is for us to pass on.
    child = subprocess.Popen(argv, env=env, close_fds=False, preexec_fn=os.setpgrp)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    started_by = time.monotonic() + _START_TIME
    while child.poll() is None:
        for number in sorted(_pending):
            _pass_on(number, child, program, _launchers(env), time.monotonic() > started_by)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(0.2)
    code = _requested_code(listener) or child.returncode
    debug("%s has exited with %d, which counts as %d", argv[0], child.returncode, code)
    if code in REQUEUE_CODES:
        scheduler.requeue(code == REQUEUE_TERMINATED, _REQUEUE_TIMEOUT)
        return 128 + signal.SIGTERM if code == REQUEUE_TERMINATED else EXIT_STOPPED
    return code if code >= 0 else 128 - code


def _launchers(env: Environment) -> list[int]:
    """Return our launchers on this host that are ready for signals, without their ranks."""
    ready = [
        pid
        for pid in procfs.having(SUPERVISED, env[SUPERVISED])
        if "python" in os.path.basename(procfs.read(pid, "cmdline").partition("\0")[0])
        and procfs.catches(pid, signal.SIGUSR1)
    ]
    return [pid for pid in ready if int(procfs.field(pid, "status", "PPid") or 0) not in ready]


def _pass_on(
    number: int, child: subprocess.Popen[bytes], program: Program, launchers: list[int], late: bool
) -> None:
    """Deliver a pending signal, unless it must wait. `late`: launchers have had time to start."""
    if number in _USER_SIGNALS and not (launchers or late):
        return
    _pending.discard(number)
    debug("passing on signal %d; the launchers on this host are %s", number, launchers)
    # Hydra exits 0 after it has forwarded a signal, whatever its tasks exit with.
    if number in _USER_SIGNALS and not (program == Program.HYDRA and launchers):
        child.send_signal(number)
    elif launchers:
        block_sigterm.send(launchers, number)
    elif late and (program, number) == (Program.OPEN_MPI, signal.SIGTERM):
        child.send_signal(block_sigterm.FORWARDED_SIGTERM)
    else:
        child.send_signal(signal.SIGHUP)  # mpirun takes it for the SIGTERM that it cannot see.


def _requested_code(listener: socket.socket) -> int | None:
    """Return the code that a process of this user has sent. Called after the launchers' end."""
    with contextlib.suppress(OSError), listener:
        while True:
            with listener.accept()[0] as client:
                peer = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(peer)[1] == os.getuid():
                    data = client.recv(1, socket.MSG_DONTWAIT)
                    if data and data[0] in REQUEUE_CODES:
                        return data[0]
    return None
