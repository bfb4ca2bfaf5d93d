"""The launcher's side of `--preload`. `runtime/preload.py` is the process that forks the ranks."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import select
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence

from launch_safe.launcher import signals
from launch_safe.launcher.processes import Fork, Spec, mpi_socket
from launch_safe.launcher.reaper import ignore_requests, kill_tree
from launch_safe.protocol import codec, variables
from launch_safe.protocol.config import PreloadConfig, PreloadReply, RankConfig
from launch_safe.util.messages import listed, say
from launch_safe.util.polling import poll

_PR_SET_CHILD_SUBREAPER = 36
# These differ between ranks or attempts, so the imports do not get to see them.
_OWN = (
    *("RANK", "LOCAL_RANK", "ROLE_RANK", "TORCHELASTIC_ERROR_FILE"),
    *("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", variables.ATTEMPT),
)


@contextlib.contextmanager
def _adopting() -> Iterator[None]:
    """Make orphans among our descendants become our children, for the time of the block."""
    prctl = ctypes.CDLL(None).prctl
    if prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError("this system lets no process adopt another")
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (0, 0, 0, 0)))


class Preloader:
    def __init__(self, args: argparse.Namespace, is_on: bool, ignores_requests: bool) -> None:
        self._args, self._is_on, self._ignores_requests = args, is_on, ignores_requests
        self._server: subprocess.Popen[bytes] | None = None
        self._imports = PreloadReply()

    def prepare(self, specs: Sequence[Spec], tell: Callable[[str, str], None]) -> None:
        """Make `specs` start as forks, or `tell` why they cannot."""
        if not self._is_on:
            return
        try:
            reason = self._why_not(specs)
        except OSError as error:
            reason = str(error)
        if reason:
            if not signals.ending():
                tell(f"--preload is off, since {reason}. The ranks start as usual.", "preload")
            self.close()
            return
        if advice := self._imports.advice:
            tell(f"--preload could import more: {advice}.", "preload")
            self._imports = PreloadReply(reads=self._imports.reads)
        for spec in specs:
            spec.start = self._fork

    def close(self) -> None:
        self._is_on = False
        if self._server:
            kill_tree(self._server.pid)
            self._server.wait()
            self._server = None

    def _why_not(self, specs: Sequence[Spec]) -> str | None:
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
        if self._server and self._server.args != first.argv:  # The script is now told to resume.
            kill_tree(self._server.pid)
            self._server.wait()
        if self._server and self._server.poll() is not None:
            self._server = None  # A signal to the whole step has ended it.
        if not self._server:
            ended = PreloadReply(unsafe="its process ended during the imports")
            self._imports = self._start(first) or ended
        if self._imports.unsafe:
            return self._imports.unsafe
        differing = {
            name
            for spec in specs
            for name, seen in self._imports.reads.items()
            if spec.env.get(name) != seen and not name.startswith(variables.PRIVATE_PREFIX)
        }
        return f"an import reads {listed(sorted(differing))}" if differing else None

    def _start(self, spec: Spec) -> PreloadReply | None:
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        env = {name: value for name, value in spec.env.items() if name not in _OWN}
        is_module = bool(self._args.module)  # Accelerate's default is None.
        config = PreloadConfig(self._args.training_script, is_module, theirs.fileno())
        env[variables.PRELOAD] = codec.dumps(config)
        env[variables.OWNER] = "0"  # Neither it nor its subprocesses are ranks.
        with theirs, spec.streams() as (stdout, stderr):
            self._server = subprocess.Popen(
                spec.argv,
                env=env,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs.fileno(), *mpi_socket(env)],
                start_new_session=True,
                preexec_fn=ignore_requests if self._ignores_requests else None,
            )
        poll(
            lambda: signals.ending() or select.select([self._socket], [], [], 0.1)[0],
            lambda waited: say(f"--preload: still importing after {waited:.0f} s"),
        )
        return None if signals.ending() else self._reply()

    def _reply(self) -> PreloadReply | None:
        line = self._replies.readline()
        return codec.loads(PreloadReply, line) if line else None

    def _fork(self, spec: Spec, stdout: int, stderr: int) -> Fork:
        env = codec.dumps(spec.env).encode()
        with _adopting():
            socket.send_fds(self._socket, [b"%8d" % len(env)], [stdout, stderr])
            self._socket.sendall(env)
            if not (reply := self._reply()) or not reply.pid:
                raise OSError("the process of --preload has ended")
        return Fork(reply.pid)
