"""Ends the ranks if their launcher is killed outright.

It runs as a process of its own and reads lines from the launcher, each the list of ranks that
are now running. When the pipe closes, for whatever reason, it kills those of the last line.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable

import psutil

_START = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"


def kill_tree(pid: int) -> None:
    """Kill the process, its descendants, and what is left of the process group that it led."""
    family = []
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        family = [root, *root.children(recursive=True)]
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()


def ignore_requests() -> None:
    """Ignore SIGUSR1 and SIGUSR2, before exec. Slurm may send them to one that is starting."""
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)


class Reaper:
    def __init__(self, scratch: str) -> None:
        """`scratch` is the launcher's temporary folder, to be removed at the end."""
        self._process = subprocess.Popen(
            # Run as text: as a script, the modules beside it would hide the standard ones.
            [sys.executable, "-c", _START, __file__, scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
            cwd="/",
            preexec_fn=ignore_requests,
        )

    def watch(self, pids: Iterable[int]) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(" ".join(map(str, pids)).encode() + b"\n")

    def close(self) -> None:
        self._process.communicate()


if __name__ == "__main__":
    # A scheduler signals every process of the step. This one must outlast the launcher.
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    running = ""
    for running in sys.stdin:  # noqa: B007
        pass
    for rank_pid in running.split():
        kill_tree(int(rank_pid))
    shutil.rmtree(sys.argv[1], ignore_errors=True)
