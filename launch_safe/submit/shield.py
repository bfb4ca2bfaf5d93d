"""`shield.py PROGRAM...` runs Open MPI's mpirun or daemon, and passes its SIGTERM to the launchers.

Either program would answer SIGTERM by killing the launchers within a second, in mid-save. So it
runs with that signal blocked, and a child process watches for the signal to become pending. The
program keeps this process's id, so all other signals, the terminal and the exit code are its own.

This file runs as a script, with the standard library alone.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

# Open MPI forwards this signal to the tasks on all hosts, and a launcher takes it for SIGTERM.
FORWARDED_SIGTERM = signal.SIGALRM
COMMAND = (sys.executable, "-IS", __file__)
_TASK_VARIABLE = b"\0OMPI_COMM_WORLD_RANK="
_TICK, _FIRST_REPEAT = 0.1, 5.0


def _status(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines():
            if line.startswith(f"{name}:"):
                return line.split()[1]
    return ""


def _tasks(parent: int) -> list[int]:
    """The MPI tasks that `parent` has started. Its other children are ssh and srun."""
    found = []
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        if _status(pid, "PPid") == str(parent) and pid != os.getpid():
            with contextlib.suppress(OSError):
                if _TASK_VARIABLE in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
                    found.append(pid)
    return found


def _watch(program: int) -> None:
    """Until the program ends. The signal is sent again, since tasks may have yet to start."""
    due, pause = 0.0, _FIRST_REPEAT
    while os.getppid() == program:
        pending = int(_status(program, "ShdPnd") or "0", 16) >> (signal.SIGTERM - 1) & 1
        if pending and time.monotonic() >= due:
            due, pause = time.monotonic() + pause, 2 * pause
            tasks = _tasks(program)
            for pid in tasks or [program]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM if tasks else FORWARDED_SIGTERM)
        time.sleep(_TICK)


def main(argv: list[str]) -> None:
    program = os.getpid()
    if _status(program, "ShdPnd"):  # Without Linux's /proc, nobody would see the signal.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if os.fork() == 0:
            os.closerange(0, 3)
            _watch(program)
            os._exit(0)
        signal.pthread_sigmask(signal.SIG_SETMASK, {*mask, signal.SIGTERM})
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited.
        signal.signal(number, signal.SIG_DFL)
    os.execvp(argv[0], argv)


if __name__ == "__main__":
    main(sys.argv[1:])
