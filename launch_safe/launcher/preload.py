"""The launcher's side of `--preload`. `guards/preload.py` is the other."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from launch_safe.launcher import signals
from launch_safe.launcher.processes import Spec, mpi_socket
from launch_safe.launcher.reaper import ignore_requests, kill_tree
from launch_safe.protocol import codec, variables
from launch_safe.protocol.config import RankConfig
from launch_safe.util.messages import listed, say
from launch_safe.util.polling import poll

_PR_SET_CHILD_SUBREAPER = 36
# These differ between ranks or attempts, so the imports do not get to see them.
_OWN = (
    *("RANK", "LOCAL_RANK", "ROLE_RANK", "TORCHELASTIC_ERROR_FILE"),
    *("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", variables.ATTEMPT),
)


class Fork:
    """A child that we did not start, with as much of `Popen` as a launcher uses."""

    stdin: IO[bytes] | None = None

    def __init__(self, pid: int) -> None:
        self.pid, self.returncode = pid, 0
        self._has_ended = False

    def poll(self) -> int | None:
        if not self._has_ended and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._has_ended, self.returncode = True, os.waitstatus_to_exitcode(ended[1])
        return self.returncode if self._has_ended else None

    def send_signal(self, number: int) -> None:
        if not self._has_ended:
            os.kill(self.pid, number)


@contextlib.contextmanager
def _adopting() -> Iterator[None]:
    """Meanwhile, orphans among our descendants become our children."""
    prctl = ctypes.CDLL(None).prctl
    if prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError("this system lets no process adopt another")
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (0, 0, 0, 0)))


class Preloader:
    def __init__(self, script: str, is_module: bool, deaf: bool) -> None:
        self._setting, self._deaf = {"script": script, "is_module": is_module}, deaf
        self._server: subprocess.Popen[bytes] | None = None
        self._reads: dict[str, str | None] = {}
        self._advice: str | None = None
        self._is_off = False

    def prepare(self, specs: Sequence[Spec], tell: Callable[[str, str], None]) -> None:
        """Make `specs` start as forks, or `tell` why they cannot."""
        if self._is_off:
            return
        try:
            reason = self._obstacle(specs)
        except OSError as error:
            reason = str(error)
        if reason:
            if not signals.is_ending():
                tell(f"--preload is off, since {reason}. The ranks start as usual.", "preload")
            self.close()
            return
        if self._advice:
            tell(f"--preload could do more: {self._advice}.", "preload")
            self._advice = None
        for spec in specs:
            spec.start = self._fork

    def close(self) -> None:
        self._is_off = True
        if self._server:
            kill_tree(self._server.pid)
            self._server.wait()
            self._server = None

    def _obstacle(self, specs: Sequence[Spec]) -> str | None:
        first = specs[0]
        if sys.platform != "linux":
            return "it needs Linux"
        if not codec.loads(RankConfig, first.env[variables.CONFIG]).job:
            return "the job has one process"
        if not first.is_rank:
            return "--no_python and --via accelerate start the script in their own way"
        if variables.REPORTS not in first.env:
            return "it needs the stub, which --no-guard all leaves out"
        if "PYTHON_EXEC" in first.env:
            return "PYTHON_EXEC may do something for each rank"
        if any(spec.argv != first.argv for spec in specs):
            return "the ranks' arguments differ"
        if len({(bool(spec.stdout), bool(spec.stderr)) for spec in specs}) > 1:
            return "only some of the ranks write to log files"
        with _adopting():
            pass
        if self._server and self._server.poll() is not None:
            self._server = None  # A signal to the whole step has ended it.
        if not self._server:
            answer = self._start(first)
            if "reads" not in answer:
                return str(answer.get("unsafe", "its process ended during the imports"))
            self._reads, self._advice = answer["reads"], answer["advice"]
        differing = {
            name
            for spec in specs
            for name, seen in self._reads.items()
            if spec.env.get(name) != seen and not name.startswith(variables.PRIVATE_PREFIX)
        }
        return f"an import reads {listed(sorted(differing))}" if differing else None

    def _start(self, spec: Spec) -> dict[str, Any]:
        self._line, theirs = socket.socketpair()
        self._answers = self._line.makefile("rb")
        env = {name: value for name, value in spec.env.items() if name not in _OWN}
        env[variables.PRELOAD] = json.dumps({**self._setting, "fd": theirs.fileno()})
        env[variables.OWNER] = "0"  # Neither it nor its subprocesses are ranks.
        with theirs, spec.streams() as (stdout, stderr):
            self._server = subprocess.Popen(
                spec.argv,
                env=env,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs.fileno(), *mpi_socket(env)],
                start_new_session=True,
                preexec_fn=ignore_requests if self._deaf else None,
            )
        poll(
            lambda: signals.is_ending() or select.select([self._line], [], [], 0.1)[0],
            lambda waited: say(f"--preload: still importing after {waited:.0f} s"),
        )
        return {} if signals.is_ending() else self._answer()

    def _answer(self) -> dict[str, Any]:
        return json.loads(self._answers.readline() or "{}")

    def _fork(self, spec: Spec, stdout: int, stderr: int) -> Fork:
        env = json.dumps(spec.env).encode()
        with _adopting():
            socket.send_fds(self._line, [b"%8d" % len(env)], [stdout, stderr])
            self._line.sendall(env)
            if not (pid := self._answer().get("pid")):
                raise OSError("the process of --preload has ended")
        return Fork(pid)
