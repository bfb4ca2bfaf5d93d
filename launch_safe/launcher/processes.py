"""Starts, signals and ends the processes of one launcher."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO

from launch_safe.launcher import signals
from launch_safe.launcher.reaper import Reaper, ignore_requests, kill_tree
from launch_safe.util.log import debug

# The lead raises its own limit on open files. Ranks get the one that the job started with.
_FILE_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)


class Fork:
    """A rank that `--preload` has forked, with as much of `Popen` as a launcher uses."""

    stdin: IO[bytes] | None = None

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._code: int | None = None

    def poll(self) -> int | None:
        if self._code is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._code = os.waitstatus_to_exitcode(ended[1])
        return self._code

    def send_signal(self, number: int) -> None:
        if self._code is None:
            os.kill(self.pid, number)


@dataclass(eq=False)
class Spec:
    name: str  # for messages: "rank 3 (n2)"
    argv: list[str]
    env: dict[str, str]
    rank: int = 0
    stdout: str = ""  # a file; empty for the launcher's own stream
    stderr: str = ""
    feed: bytes | None = None  # for stdin, which then stays open as long as the launcher lives
    is_rank: bool = False  # the process is the script itself, so the script's end is its own
    pipes: dict[int, int] = field(default_factory=dict)  # for streams 1 and 2; closed at the start
    start: Callable[[Spec, int, int], Fork] | None = None  # with the two streams, to fork it
    shown: str = ""  # for a dry run, in place of `argv`

    @contextlib.contextmanager
    def streams(self) -> Iterator[list[int]]:
        """Yield the descriptors that are to be its stdout and stderr."""
        with contextlib.ExitStack() as files:
            yield [
                files.enter_context(open(path, "ab")).fileno() if path else self.pipes.get(fd, fd)
                for fd, path in ((1, self.stdout), (2, self.stderr))
            ]


def mpi_socket(env: dict[str, str]) -> list[int]:
    """Return MPICH's connection to its launcher, which a rank needs for `MPI_Init`."""
    with contextlib.suppress(OSError, ValueError):
        if os.get_inheritable(int(env.get("PMI_FD", ""))):
            return [int(env["PMI_FD"])]
    return []


class Processes:
    def __init__(self, reaper: Reaper, on_terminal: bool, ignores_requests: bool) -> None:
        """`on_terminal`: stay in the launcher's process group, so the terminal is the rank's too.

        Otherwise each gets a session of its own, so that a signal reaches it once, from us.
        `ignores_requests`: SIGUSR1 and SIGUSR2 are ignored, by children too, until handled.
        """
        self._reaper, self.on_terminal = reaper, on_terminal
        self._before_exec = ignore_requests if ignores_requests else None
        self.running: dict[Spec, subprocess.Popen[bytes] | Fork] = {}

    def start(self, specs: Sequence[Spec]) -> None:
        for spec in specs:
            with contextlib.ExitStack() as stack:
                for pipe in set(spec.pipes.values()):
                    stack.callback(os.close, pipe)
                stdout, stderr = stack.enter_context(spec.streams())
                process = (spec.start or self._spawn)(spec, stdout, stderr)
            if hasattr(resource, "prlimit"):
                with contextlib.suppress(OSError):
                    resource.prlimit(process.pid, resource.RLIMIT_NOFILE, _FILE_LIMIT)
            debug("started %s as pid %d", spec.name, process.pid)
            self.running[spec] = process
            self._update_reaper()
            if spec.feed and process.stdin:
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(spec.feed)
                    process.stdin.flush()

    def _spawn(self, spec: Spec, stdout: int, stderr: int) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            spec.argv,
            env=spec.env,
            stdin=None if spec.feed is None else subprocess.PIPE,
            stdout=None if stdout == 1 else stdout,
            stderr=None if stderr == 2 else stderr,
            pass_fds=mpi_socket(spec.env),
            start_new_session=not self.on_terminal,
            preexec_fn=self._before_exec,
        )

    def ended(self, keep_children: bool) -> list[tuple[Spec, int]]:
        """Return those that have ended since the last call, with a negative code for a signal.

        With `keep_children`, what a successful rank left running stays, as under Accelerate.
        """
        done = []
        for spec, process in list(self.running.items()):
            if (code := process.poll()) is not None:
                done.append((spec, code))
                del self.running[spec]
                if code or not keep_children:
                    with contextlib.suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
        if done:
            self._update_reaper()
        return done

    def send(self, number: int, to_children: bool = True) -> None:
        for spec, process in self.running.items():
            debug("send %s to %s", signals.name(number), spec.name)
            with contextlib.suppress(OSError):
                if to_children and not self.on_terminal:
                    os.killpg(process.pid, number)
                else:
                    process.send_signal(number)

    def kill(self) -> None:
        for process in self.running.values():
            kill_tree(process.pid)

    def _update_reaper(self) -> None:
        self._reaper.watch(process.pid for process in self.running.values())
