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
from launch_safe.messages import say
from launch_safe.submit import procfs, slurm_job

STOP_ASKED = variables.PREFIX + "STOP_ASKED"  # by a batch shell that got SIGUSR1 before we ran
EXIT_STOPPED = 75
_WATCHED = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# After this long, a step with no launcher on this host is taken to have them elsewhere.
_START_TIME = 60.0
_pending: set[int] = set()


def is_wanted(env: Mapping[str, str]) -> bool:
    life = slurm_job.life(env)
    return bool(life and life.batch)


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
    number: int, child: subprocess.Popen[bytes], env: Mapping[str, str], age: float
) -> bool:
    """False if it is too early."""
    if number in (signal.SIGUSR1, signal.SIGUSR2):
        if age < _START_TIME and not _launchers(env):
            return False
        child.send_signal(number)
        return True
    launchers = _launchers(env)
    for pid in launchers:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    if not launchers:
        # mpirun has SIGTERM blocked, and takes SIGHUP as it would have taken that.
        child.send_signal(signal.SIGHUP)
    return True


def attend(argv: Sequence[str], env: Mapping[str, str], shield: bool) -> int:
    """`shield`: the program never sees a SIGTERM, not even Slurm's."""
    if _pending - {signal.SIGUSR1, signal.SIGUSR2}:
        return 128 + max(_pending - {signal.SIGUSR1, signal.SIGUSR2})
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] if shield else [])
    # A group of its own keeps it from `scancel --full --signal`, which is for us to pass on.
    child = subprocess.Popen(argv, env=env, close_fds=False, preexec_fn=os.setpgrp)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    started = time.monotonic()
    while child.poll() is None:
        for number in sorted(_pending):
            if _pass_on(number, child, env, time.monotonic() - started):
                _pending.discard(number)
                if number == signal.SIGUSR1:
                    say("passing SIGUSR1 on to the launchers")
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(0.2)
    code = child.returncode
    if code in (slurm_job.ASK_STOPPED, slurm_job.ASK_TERMINATED):
        terminated = code == slurm_job.ASK_TERMINATED
        slurm_job.requeue(env, terminated)
        return 128 + signal.SIGTERM if terminated else EXIT_STOPPED
    return code if code >= 0 else 128 - code
