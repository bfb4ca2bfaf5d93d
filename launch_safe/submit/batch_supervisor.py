"""Keeps a wrapper alive in a batch job, outside any container, to pass on signals and to requeue.

srun and mpirun answer SIGTERM by killing their tasks, and die of a SIGUSR1 that comes before those
have started. So SIGTERM goes straight to the launchers on this host, which tell the others, and
SIGUSR1 waits until one of them handles it.

Launchers ask for a requeue with their exit code. After an out-of-memory kill anywhere in a step,
srun exits with 1 whatever its tasks exit with. So those on this host also send it to a socket.

In any other allocation the srun wrapper stays only if a new step may be due. srun then gets each
signal as if it had been started directly.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence

from launch_safe import cluster
from launch_safe.cluster import block_sigterm
from launch_safe.cluster.base import REQUEUE_CODES
from launch_safe.protocol.exit_codes import EXIT_STOPPED, REQUEUE_TERMINATED
from launch_safe.protocol.plan import Environment
from launch_safe.protocol.variables import PREFIX, SUPERVISED
from launch_safe.util import procfs
from launch_safe.util.log import debug
from launch_safe.util.unix_socket import peer_uid

STOP_ASKED = PREFIX + "STOP_ASKED"  # by a batch shell that got SIGUSR1 before we ran
_USER_SIGNALS = {signal.SIGUSR1, signal.SIGUSR2}
# After this long, a step with no launcher on this host is taken to have them elsewhere.
_START_TIME = 60.0
_SECOND_INTERRUPT = 2.0
_SET_PARENT_DEATH_SIGNAL = 1  # PR_SET_PDEATHSIG
CONTROLLER_TIMEOUT = 600.0

Program = enum.Enum("Program", "SRUN OPEN_MPI HYDRA")

_pending: set[int] = set()  # signals that are not yet passed on
_received: set[int] = set()
_interrupts: list[float] = []  # the times of SIGINT


def is_wanted() -> bool:
    return cluster.scheduler(os.environ).can_requeue() and not os.isatty(0)


def prepare() -> dict[str, str]:
    """Return the launchers' environment. Called early: until then SIGUSR1 is lost, or kills."""
    if not is_wanted():
        return dict(os.environ)
    if os.environ.pop(STOP_ASKED, None):
        _note(signal.SIGUSR1)
    catch_signals()
    scheduler = cluster.scheduler(os.environ)
    return scheduler.launcher_env() | {SUPERVISED: f"{scheduler.job_id()} {os.getpid()}"}


def _note(number: int, _: object = None) -> None:
    _pending.add(number)
    _received.add(number)
    if number == signal.SIGINT:
        _interrupts.append(time.monotonic())


def catch_signals(*more: int) -> None:
    for number in (*_USER_SIGNALS, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, *more):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _note)


def ending_signal() -> int:
    """Return a signal with which this wrapper has been told to end, or 0."""
    return max(_received - _USER_SIGNALS, default=0)


def supervise(argv: list[str], env: Environment, program: Program) -> int:
    return finish(run(argv, env, program), env)


def run(
    argv: list[str], env: Environment, program: Program, is_stuck: Callable[[], bool] = bool
) -> int:
    """Run one step, and return its exit code. It is killed once `is_stuck` says so."""
    if number := ending_signal():
        return 128 + number
    _pending.update(_received & {signal.SIGUSR1})  # A step may be lost before it has stopped.
    code = _run_in_batch(argv, env, program, is_stuck) if is_wanted() else _run(argv, env, is_stuck)
    return code if code >= 0 else 128 - code


def finish(code: int, env: Environment, avoid: Sequence[str] = ()) -> int:
    """Requeue the job if the launchers' code asks for it, and return the wrapper's."""
    if code not in REQUEUE_CODES or not is_wanted():
        return code
    cluster.scheduler(env).requeue(code == REQUEUE_TERMINATED, CONTROLLER_TIMEOUT, avoid)
    return 128 + signal.SIGTERM if code == REQUEUE_TERMINATED else EXIT_STOPPED


def _wait(child: subprocess.Popen[bytes], is_stuck: Callable[[], bool]) -> None:
    if is_stuck():
        child.kill()  # srun has a child that then cancels the step.
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(0.2)


def _run(argv: list[str], env: Environment, is_stuck: Callable[[], bool]) -> int:
    _pending.discard(signal.SIGUSR1)  # It would kill an srun that is starting.
    child = subprocess.Popen(argv, env=env, close_fds=False, preexec_fn=_end_with_parent)
    while child.poll() is None:
        # srun takes a single Ctrl-C for a question about its tasks, and goes on.
        if len(_interrupts) == 1 and time.monotonic() > _interrupts[0] + _SECOND_INTERRUPT:
            _interrupts.clear()
            _received.discard(signal.SIGINT)
        for number in sorted(_pending):
            _pending.discard(number)
            if number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_foreground():
                child.send_signal(number)
        _wait(child, is_stuck)
    return child.returncode


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))


def _is_in_foreground() -> bool:
    """Return whether a terminal's Ctrl-C reaches our children without us."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _run_in_batch(
    argv: list[str], env: Environment, program: Program, is_stuck: Callable[[], bool]
) -> int:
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
        _wait(child, is_stuck)
    code = _requested_code(listener) or child.returncode
    debug("%s has exited with %d, which counts as %d", argv[0], child.returncode, code)
    return code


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
                if peer_uid(client) == os.getuid():
                    data = client.recv(1, socket.MSG_DONTWAIT)
                    if data and data[0] in REQUEUE_CODES:
                        return data[0]
    return None
