"""In a batch job a wrapper stays, outside any container, to pass on signals and to requeue.

srun and mpirun answer SIGTERM by killing their tasks, and die of a SIGUSR1 that comes before those
have started. So SIGTERM goes straight to the launchers on this host, which tell the others, and
SIGUSR1 waits until one of them handles it.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence

from launch_safe import variables
from launch_safe.messages import EXIT_STOPPED
from launch_safe.submit import procfs, requeue_request, shield, slurm_job

STOP_ASKED = variables.PREFIX + "STOP_ASKED"  # by a batch shell that got SIGUSR1 before we ran
_REQUESTS = {signal.SIGUSR1, signal.SIGUSR2}
_WATCHED = (*_REQUESTS, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# After this long, a step with no launcher on this host is taken to have them elsewhere.
_START_TIME = 60.0
_REQUEUE_PATIENCE = 600.0
_pending: set[int] = set()


def is_wanted(env: Mapping[str, str]) -> bool:
    life = slurm_job.life(env)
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
        for pid in procfs.having(slurm_job.ATTENDED, env[slurm_job.ATTENDED])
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
        child.send_signal(shield.FORWARDED_SIGTERM)
    elif not launchers:
        child.send_signal(signal.SIGHUP)  # mpirun takes it for the SIGTERM that it cannot see.
    else:
        for pid in launchers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


def attend(argv: Sequence[str], env: Mapping[str, str], kind: str) -> int:
    """`kind`: srun, open_mpi or hydra."""
    if endings := _pending - _REQUESTS:
        return 128 + max(endings)
    requests = requeue_request.listen(env)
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
    code = requeue_request.received(requests) or child.returncode
    if code in requeue_request.CODES:
        terminated = code == slurm_job.ASK_TERMINATED
        slurm_job.requeue(env, terminated, _REQUEUE_PATIENCE)
        return 128 + signal.SIGTERM if terminated else EXIT_STOPPED
    return code if code >= 0 else 128 - code
