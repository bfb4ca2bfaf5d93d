"""Keeps SIGTERM from Open MPI, and passes it on to the launchers.

mpirun and its daemons would answer it by killing the launchers within a second, in mid-save. They
run with it blocked, in one of two ways:

- `THIS DAEMON...` stays as the daemon's parent, and is the task that the scheduler signals.
- `THIS --exec MPIRUN...` becomes mpirun, so that the terminal, all other signals and the exit
  code are mpirun's own. A child process watches for SIGTERM to become pending.

This file runs as a script, with the standard library alone.
"""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

# Open MPI forwards this signal to the tasks on all hosts, and a launcher takes it for SIGTERM.
FORWARDED_SIGTERM = signal.SIGALRM
FOR_DAEMON = (sys.executable, "-IS", __file__)
FOR_MPIRUN = (*FOR_DAEMON, "--exec")
_TASK_VARIABLE = b"\0OMPI_COMM_WORLD_RANK="
_TICK, _FIRST_REPEAT = 0.1, 5.0


def _status(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines():
            if line.startswith(f"{name}:"):
                return line.split()[1]
    return ""


def _tasks(parent: int) -> list[int]:
    """Return the MPI tasks that `parent` has started. Its other children are ssh and srun."""
    found = []
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        if _status(pid, "PPid") == str(parent) and pid != os.getpid():
            with contextlib.suppress(OSError):
                if _TASK_VARIABLE in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
                    found.append(pid)
    return found


def send(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def ignore_forwarded_sigterm() -> None:
    """Call it before mpirun starts. As it starts and as it exits, it has no handler of its own."""
    signal.signal(FORWARDED_SIGTERM, signal.SIG_IGN)


def _run_daemon(argv: list[str]) -> int:
    if os.path.basename(argv[0]) == "prted":  # Otherwise it forks, and its tasks are not its own.
        argv.insert(1, "--leave-session-attached")
    # Open MPI 5's daemon dies of SIGUSR1 and SIGUSR2.
    passed_on = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
    awaited = {*passed_on, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    daemon = os.posix_spawnp(argv[0], argv, os.environ, setsigmask={*mask, *passed_on})
    while True:
        number = signal.sigwait(awaited)
        if number != signal.SIGCHLD:
            send(_tasks(daemon) if number in passed_on else [daemon], number)
        elif (ended := os.waitpid(daemon, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
            return code if code >= 0 else 128 - code


def _watch(mpirun: int) -> None:
    """Pass on mpirun's pending SIGTERM. It is repeated, since tasks may have yet to start."""
    due, pause = 0.0, _FIRST_REPEAT
    while os.getppid() == mpirun:
        pending = int(_status(mpirun, "ShdPnd") or "0", 16) >> (signal.SIGTERM - 1) & 1
        if pending and time.monotonic() >= due:
            due, pause = time.monotonic() + pause, 2 * pause
            tasks = _tasks(mpirun)
            send(tasks or [mpirun], signal.SIGTERM if tasks else FORWARDED_SIGTERM)
        time.sleep(_TICK)


def _become_mpirun(argv: list[str]) -> None:
    mpirun = os.getpid()
    if _status(mpirun, "ShdPnd"):  # Without Linux's /proc, nobody would see the signal.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if os.fork() == 0:
            os.closerange(0, 3)
            _watch(mpirun)
            os._exit(0)
        signal.pthread_sigmask(signal.SIG_SETMASK, {*mask, signal.SIGTERM})
    ignore_forwarded_sigterm()
    os.execvp(argv[0], argv)


if __name__ == "__main__":
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # By Python, and that is inherited.
        signal.signal(ignored, signal.SIG_DFL)
    if sys.argv[1] == "--exec":
        _become_mpirun(sys.argv[2:])
    sys.exit(_run_daemon(sys.argv[1:]))
