"""Connects the ranks' output to the launcher's streams, through the pump, or to log files."""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import os
import pty
import select
import signal
import socket
import string
import subprocess
import sys
import termios
import threading
import tty
from collections.abc import Mapping, Sequence

import launch_safe
from launch_safe.launcher import signals
from launch_safe.launcher.output_pump import REQUEST_BYTES, TAIL_BYTES, Action, Request
from launch_safe.launcher.processes import Spec
from launch_safe.protocol import codec
from launch_safe.protocol.attempt import ExceptionReport
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.util import messages

# How long an unfinished line waits for its end: where someone may be looking at a prompt, where
# only this launcher writes, and where other nodes' lines could run into it.
_AT_ONCE, _ON_ONE_NODE, _AMONG_NODES = 0.05, 5.0, 30.0
_TIMEOUT = 2.0  # for an answer that the launcher can do without
_START = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from launch_safe.launcher.output_pump import main; main(int(sys.argv[2]))"
)


class Relay:
    """The launcher's end of the pump, which it starts for the first rank that needs it."""

    def __init__(self, ranks: int, launchers: int, raw: bool) -> None:
        """`ranks` and `launchers`: of the whole job. `raw`: ranks write to our streams directly."""
        self._ranks, self._launchers = ranks, launchers
        self._targets = {fd: fd for fd in (1, 2) if _is_open(fd) and not raw}
        if len(self._targets) == 2 and os.path.sameopenfile(1, 2):
            self._targets[1] = 2
        self._pump: socket.socket | None = None
        self._lock, self._unanswered, self._received = threading.Lock(), 0, b""

    def connect(self, spec: Spec) -> None:
        """Give a rank its pipes. Streams that lead to one file share one, which keeps the order."""
        ends: dict[int, int] = {}
        for fd, target in self._targets.items():
            # One rank mixes with nobody. Only its progress bars may need thinning out.
            needless = self._ranks == 1 and (os.isatty(target) or target == 1)
            if not needless and not (spec.stdout, spec.stderr)[fd - 1]:
                spec.pipes[fd] = ends[target] = ends.get(target) or self._open(target, spec.rank)

    def _open(self, target: int, rank: int) -> int:
        if not self._pump:
            self._start_pump()
        reader, writer = _terminal_like(target) or os.pipe()
        among_nodes = self._launchers > 1 and not os.isatty(target)
        line_timeout = _AMONG_NODES if among_nodes else _ON_ONE_NODE
        if os.isatty(target) or self._ranks == 1:
            line_timeout = _AT_ONCE
        self._ask(Request(Action.ADD, rank, target, line_timeout, among_nodes), 0, [reader])
        os.close(reader)
        return writer

    def drain(self) -> None:
        """Pass on all that has been written so far."""
        self._ask(Request(Action.DRAIN))

    def stderr_tail(self, spec: Spec) -> str:
        if not spec.stderr:
            return self._ask(Request(Action.TAIL, spec.rank), _TIMEOUT)
        with contextlib.suppress(OSError), open(spec.stderr, "rb") as file:
            file.seek(max(os.path.getsize(spec.stderr) - TAIL_BYTES, 0))
            return file.read().decode(errors="replace")
        return ""

    def _start_pump(self) -> None:
        self._pump, theirs = socket.socketpair()
        root = os.path.dirname(os.path.dirname(os.path.abspath(launch_safe.__file__)))
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-S", "-c", _START, root, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                cwd="/",
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, signals.HANDLED),
            )
        signals.forwards.append(process.send_signal)
        messages.before_saying(self._end_line)

    def _end_line(self) -> None:
        self._ask(Request(Action.END_LINE), _TIMEOUT)

    def _ask(self, request: Request, timeout: float | None = None, fds: Sequence[int] = ()) -> str:
        """Return the answer, or nothing if there is no pump or a slow reader holds it up."""
        if not (pump := self._pump):
            return ""
        with self._lock, contextlib.suppress(OSError):
            data = codec.dumps(request).encode().ljust(REQUEST_BYTES)
            socket.send_fds(pump, [data], fds) if fds else pump.sendall(data)
            self._unanswered += 1
            poller = select.poll()
            poller.register(pump, select.POLLIN)
            while self._received.count(b"\n") < self._unanswered:
                ready = poller.poll(None if timeout is None else timeout * 1000)
                if not ready or not (more := pump.recv(1 << 16)):
                    return ""
                self._received += more
            answer, self._received, self._unanswered = self._received.splitlines()[-1], b"", 0
            return codec.loads(str, answer)
        return ""


def _is_open(fd: int) -> bool:
    try:
        return os.get_inheritable(fd)
    except OSError:
        return False


def _terminal_like(fd: int) -> tuple[int, int] | None:
    """Open a terminal of the same size, so that a rank still draws its bars and colours."""
    try:
        size = fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8))
        reader, writer = pty.openpty()
    except OSError:
        return None
    fcntl.ioctl(writer, termios.TIOCSWINSZ, size)
    tty.setraw(writer)
    return reader, writer


def wants_logs(args: argparse.Namespace) -> bool:
    is_filtered = getattr(args, "local_ranks_filter", "")
    return bool(args.log_dir or args.tee != "0" or args.redirects != "0" or is_filtered)


def needs_stock(args: argparse.Namespace) -> bool:
    """Return whether log files are wanted that this torch lets only torchrun itself write."""
    if not wants_logs(args):
        return False
    from torch.distributed.elastic import multiprocessing

    return not hasattr(multiprocessing, "DefaultLogsSpecs")


class Logs:
    """Implements `--tee` and `--log_dir` with torchrun's code, for the same files and prefixes."""

    def __init__(self, args: argparse.Namespace) -> None:
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std

        self._role = args.role
        try:
            redirects, tee = Std.from_str(args.redirects), Std.from_str(args.tee)
            shown = getattr(args, "local_ranks_filter", "")  # Only torchrun has it.
            ranks = set(map(int, shown.split(","))) if shown else None
            self._specs = DefaultLogsSpecs(args.log_dir, redirects, tee, ranks)
        except (ValueError, OSError) as error:
            flags = f"--tee {args.tee}, --redirects, --log_dir or --local_ranks_filter"
            raise LaunchError(f"cannot use {flags}: {error}") from error

    def open(self, specs: Sequence[Spec]) -> None:
        """Give each rank of one attempt its files."""
        from torch.distributed.elastic.multiprocessing.tail_log import TailLog

        try:
            files = self._specs.reify({index: spec.env for index, spec in enumerate(specs)})
        except OSError as error:
            raise LaunchError(f"cannot write the ranks' logs: {error}") from error
        template = string.Template(
            os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "[$role_name$local_rank]:")
        )
        prefixes = {}
        for index, spec in enumerate(specs):
            spec.stdout, spec.stderr = files.stdouts[index], files.stderrs[index]
            prefixes[index] = template.safe_substitute(
                role_name=self._role, rank=spec.rank, local_rank=spec.env["LOCAL_RANK"]
            )
        self._tails = [
            TailLog(self._role, paths, stream, prefixes).start()
            for paths, stream in ((files.tee_stdouts, sys.stdout), (files.tee_stderrs, sys.stderr))
        ]

    def close(self, specs: Sequence[Spec], exceptions: Mapping[int, ExceptionReport]) -> None:
        """End the files. Each gets the traceback that its rank left to the job's report."""
        for tail in reversed(self._tails):
            tail.stop()
        for spec in specs:
            if spec.stderr and spec.rank in exceptions:
                with contextlib.suppress(OSError), open(spec.stderr, "a", errors="replace") as file:
                    file.write(exceptions[spec.rank].traceback)
