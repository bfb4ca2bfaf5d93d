"""Requeues a `--no-kill` job whose batch host is lost, since Slurm then leaves it idle.

The wrapper runs this module on two other nodes, each in a small step, and writes a line to their
input every few seconds. A watcher asks the controller only while those lines stay away, and acts
only once Slurm has taken the batch host out of the job.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from launch_safe.cluster.slurm import Slurm, nodes, requeue
from launch_safe.cluster.slurm.job import ERRORS, Job
from launch_safe.protocol import codec, events
from launch_safe.protocol.exit_codes import EXIT_LOST
from launch_safe.protocol.plan import Environment
from launch_safe.protocol.steps import MOST_FAULTS, WAS_LOST, StepState, Watch, bad_nodes
from launch_safe.runs import state_folder
from launch_safe.submit.batch_supervisor import CONTROLLER_TIMEOUT, ending_signal
from launch_safe.util.messages import say, warn

_INTERVAL, _SILENCE, _LONGEST_PAUSE = 2.0, 6.0, 30.0
_END = b"end"
_STOP_TIMEOUT = 5.0
_MOST_STARTS = 3  # on one node
# Until Python has started, `scancel --signal=USR1` must not end it.
_START = 'trap "" USR1 USR2; exec "$0" -m launch_safe.submit.watchers'


class Watchers:
    """The wrapper's side."""

    def __init__(self, env: Environment, needs_no_kill: bool) -> None:
        self._env, self._needs_no_kill = env, needs_no_kill
        self._is_wanted: bool | None = None  # asked once the first step is under way
        allocation, self._host = Slurm(env).allocation(), Slurm(env).node_name()
        self._others = [n for n in (allocation.hosts if allocation else ()) if n != self._host]
        self._starts = Counter[str]()
        self._steps: dict[str, subprocess.Popen[bytes]] = {}
        self._sent: tuple[float, Watch | None] = (0.0, None)

    def keep(self, lost: Collection[str], state: StepState) -> None:
        """Start them, or others for those that have ended, and write to them if that is due."""
        sound = [node for node in self._others if node not in lost]
        for node in {*sound[:1], *sound[-1:]} - self._steps.keys():
            if self._starts[node] < _MOST_STARTS and not ending_signal() and self._wanted():
                self._starts[node] += 1
                self._steps[node] = self._start(node)
        for node, step in list(self._steps.items()):
            if step.poll() is not None:
                del self._steps[node]
                if self._starts[node] == _MOST_STARTS and not (self._steps or ending_signal()):
                    warn(
                        f"the watcher on {node} has ended with code {step.returncode}. If "
                        f"{self._host}, the batch host, is lost, the job will stay idle: cancel "
                        "it then."
                    )
        watch, now = Watch(tuple(sorted(self._steps)), state), time.monotonic()
        if watch != self._sent[1] or now > self._sent[0] + _INTERVAL:
            self._sent = now, watch
            self._write(codec.dumps(watch).encode())

    def _wanted(self) -> bool:
        if self._is_wanted is None:
            has_flag = nodes.outlives_nodes(self._env)
            self._is_wanted = has_flag or self._needs_no_kill
            if self._is_wanted and not has_flag:
                warn(
                    "the batch script has no `#SBATCH --no-kill`. Unless sbatch was given that "
                    "flag, Slurm ends or requeues the whole job for a lost node, whatever "
                    "--spare-nodes and --min-nodes say."
                )
        return self._is_wanted

    def _start(self, node: str) -> subprocess.Popen[bytes]:
        srun, env = nodes.side_step(self._env, [node])
        step = subprocess.Popen(
            [*srun, "/bin/sh", "-c", _START, sys.executable],
            env=env,
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # That keeps it from `scancel --full --signal`.
        )
        assert step.stdin
        os.set_blocking(step.stdin.fileno(), False)
        return step

    def _write(self, line: bytes) -> None:
        for step in self._steps.values():
            assert step.stdin
            with contextlib.suppress(OSError):
                step.stdin.write(b"\n" + line + b"\n")  # The last one may have been cut.

    def stop(self) -> None:
        self._write(_END)
        give_up = time.monotonic() + _STOP_TIMEOUT
        for step in self._steps.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                step.wait(max(give_up - time.monotonic(), 0))
            step.kill()


def record(state: StepState, news: Iterable[events.Event]) -> None:
    """Add events to the run's record, if this host sees it. No lead may be writing to it."""
    if state.record and os.path.isdir(state.record):
        writer = state_folder.Writer(Path(state.record, state_folder.FILE))
        for event in news:
            writer.write(state_folder.Entry(round(time.time(), 3), max(state.attempt, 0), event))
        writer.flush()


def _watch(env: Environment) -> None:
    """Read the wrapper's lines until it says that it ends, or its host is lost."""
    watch, unread, heard, inputs = None, b"", time.monotonic(), [0]
    while True:
        pause = min(max((time.monotonic() - heard) / 10, _INTERVAL), _LONGEST_PAUSE)
        if select.select(inputs, [], [], pause)[0]:
            data = os.read(0, 1 << 16)
            inputs, heard = inputs if data else [], time.monotonic()
            *lines, unread = (unread + data).split(b"\n")
            if _END in lines:
                return
            for line in lines:
                with contextlib.suppress(ValueError):
                    watch = codec.loads(Watch, line)
        elif watch and time.monotonic() > heard + _SILENCE:
            with contextlib.suppress(*ERRORS):  # The controller is asked again.
                job = Job(env)
                left = nodes.listed_in(job, "NodeList")
                if job.is_superseded():
                    return
                first = next((node for node in watch.watchers if node in left), None)
                is_first = first == Slurm(env).node_name()
                if job.goes_on() and job["BatchHost"] not in left and is_first:
                    _give_up_job(job, watch.state)
                    return


def _give_up_job(job: Job, state: StepState) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The requeue sends it, and work is left then.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with contextlib.suppress(OSError):  # Our srun, which carried the output, is lost too.
        os.dup2(os.open(requeue.log_path(job, "StdErr"), os.O_WRONLY | os.O_APPEND), 2)
    host = job["BatchHost"]
    say(reason := f"{host}, the batch host, is lost")
    record(state, [events.Fault(host, WAS_LOST, MOST_FAULTS), events.Failure(reason, EXIT_LOST)])
    if state.no_requeue:
        say(f"not requeued: {state.no_requeue}")
    else:
        Slurm(job.env).requeue(False, CONTROLLER_TIMEOUT, [*bad_nodes(state.faults), host])
    if job.refresh().goes_on():  # A job that follows this one waits for its end.
        say(f"cancelling job {job.name}, which has no batch script any more")
        job.run(["scancel", job.name], job.env)


if __name__ == "__main__":
    _watch(os.environ)
