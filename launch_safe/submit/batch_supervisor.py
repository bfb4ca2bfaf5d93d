"""In a batch job a wrapper stays, outside any container, to pass on signals and to requeue.

srun and mpirun answer SIGTERM by killing their tasks, and die of a SIGUSR1 that comes before those
have started. So SIGTERM goes straight to the launchers on this host, which tell the others, and
SIGUSR1 waits until one of them handles it.

A second way for launchers to ask their wrapper for a requeue, beside their exit code.

After an out-of-memory kill anywhere in a step, srun exits with 1 whatever its tasks exit with. So
the wrapper also listens on an abstract Unix socket, which the launchers on its host can reach from
inside a container.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import struct
import subprocess
import time
from collections.abc import Mapping, Sequence

from launch_safe.cluster.slurm import job
from launch_safe.protocol import variables
from launch_safe.protocol.exit_codes import EXIT_STOPPED, REQUEUE_STOPPED, REQUEUE_TERMINATED
from launch_safe.submit import block_sigterm
from launch_safe.util import procfs

STOP_ASKED = variables.PREFIX + "STOP_ASKED"  # by a batch shell that got SIGUSR1 before we ran
_REQUESTS = {signal.SIGUSR1, signal.SIGUSR2}
_WATCHED = (*_REQUESTS, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# After this long, a step with no launcher on this host is taken to have them elsewhere.
_START_TIME = 60.0
_REQUEUE_PATIENCE = 600.0
_pending: set[int] = set()


def is_wanted(env: Mapping[str, str]) -> bool:
    life = job.job_info(env)
    return bool(life and life.batch) and not os.isatty(0)


def listen() -> None:
    """As early as can be: until now SIGUSR1 is lost, or kills."""
    if os.environ.pop(STOP_ASKED, None):
        _pending.add(signal.SIGUSR1)
    for number in _WATCHED:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: _pending.add(received))


def _launchers(env: Mapping[str, str]) -> list[int]:
    """Ours on this host that are ready for signals, without their ranks."""
    ready = [
        pid
        for pid in procfs.having(variables.SUPERVISED, env[variables.SUPERVISED])
        if "python" in os.path.basename(procfs.read(pid, "cmdline").partition("\0")[0])
        and procfs.catches(pid, signal.SIGUSR1)
    ]
    return [pid for pid in ready if int(procfs.field(pid, "status", "PPid") or 0) not in ready]


def _pass_on(
    number: int, child: subprocess.Popen[bytes], launchers: list[int], kind: str, started: bool
) -> None:
    # Hydra exits 0 after it has forwarded a signal, whatever its tasks exit with.
    if number in _REQUESTS and not (kind == "hydra" and launchers):
        child.send_signal(number)
    elif not launchers and started and (kind, number) == ("open_mpi", signal.SIGTERM):
        child.send_signal(block_sigterm.FORWARDED_SIGTERM)
    elif not launchers:
        child.send_signal(signal.SIGHUP)  # mpirun takes it for the SIGTERM that it cannot see.
    else:
        for pid in launchers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


def supervise(argv: Sequence[str], env: Mapping[str, str], kind: str) -> int:
    """`kind`: srun, open_mpi or hydra."""
    if endings := _pending - _REQUESTS:
        return 128 + max(endings)
    requests = _listen_for_requeue(env)
    # mpirun must not see even Slurm's SIGTERM. srun may: Slurm ignores it in a job that is ending.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [] if kind == "srun" else [signal.SIGTERM])
    # A group of its own keeps it from `scancel --full --signal`, which is for us to pass on.
    child = subprocess.Popen(argv, env=env, close_fds=False, preexec_fn=os.setpgrp)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    patience = time.monotonic() + _START_TIME
    while child.poll() is None:
        for number in sorted(_pending):
            launchers, started = _launchers(env), time.monotonic() > patience
            if launchers or number not in _REQUESTS or started:
                _pending.discard(number)
                _pass_on(number, child, launchers, kind, started)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(0.2)
    code = _received_requeue(requests) or child.returncode
    if code in CODES:
        terminated = code == REQUEUE_TERMINATED
        job.requeue(env, terminated, _REQUEUE_PATIENCE)
        return 128 + signal.SIGTERM if terminated else EXIT_STOPPED
    return code if code >= 0 else 128 - code


CODES = (REQUEUE_STOPPED, REQUEUE_TERMINATED)
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


def _address(env: Mapping[str, str]) -> str:
    return f"\0launch-safe {env[variables.SUPERVISED]}"


def send_requeue_request(env: Mapping[str, str], code: int) -> None:
    """Called by a launcher that is about to exit with `code`. On other hosts nobody listens."""
    if code in CODES and job.is_supervised(env):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(_address(env))
            connection.send(bytes([code]))


def _listen_for_requeue(env: Mapping[str, str]) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.setblocking(False)
    with contextlib.suppress(OSError):  # The exit code still serves.
        listener.bind(_address(env))
        listener.listen()
    return listener


def _received_requeue(listener: socket.socket) -> int | None:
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
