"""The launchers' side of a job that the srun wrapper can give a new step.

The lead keeps a connection to the wrapper, which takes its closing for the lead's end. Without such
a wrapper, these functions do nothing.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from launch_safe import cluster
from launch_safe.distributed.connections import greet
from launch_safe.launcher.command import Options
from launch_safe.protocol import codec, variables
from launch_safe.protocol.exit_codes import EXIT_LOST, LaunchError
from launch_safe.protocol.plan import DistributedFlags, Request
from launch_safe.protocol.steps import Outcome, StepStart, StepState
from launch_safe.util import network
from launch_safe.util.log import debug
from launch_safe.util.messages import warn

_FLAGS = "--spare-nodes and --min-nodes"

_lock = threading.Lock()
_connection: socket.socket | None = None
_state = StepState()


def told() -> StepStart | None:
    """Return what the wrapper has told this step, if one has started it."""
    with contextlib.suppress(KeyError, ValueError):
        found = codec.loads(StepStart, os.environ[variables.STEP_START])
        if found.job == cluster.scheduler(os.environ).job_id():
            return found
    return None


def scope() -> str:
    """Return what a lost launcher ends, for messages."""
    return "step" if told() else "job"


def attach(options: Options, max_restarts: int) -> None:
    """Report the step's start. Called on each launcher of a step that is one job."""
    if not (start := told()):
        detach(options)
        return
    if (options.spare_nodes, options.min_nodes) != (start.spare_nodes, start.min_nodes):
        raise LaunchError(
            f"the wrapper and the launcher read {_FLAGS} differently. Give them before the `--`, "
            "and give the script as a path that ends in .py."
        )
    fresh = replace(start.last, outcome=Outcome.RUNNING, code=0, nodes=(), lost=None)
    if _is_first_task() and not _open(start, replace(fresh, max_restarts=max_restarts)):
        warn(
            f"the lead launcher cannot reach its wrapper at {start.host} port {start.port}, so a "
            "lost launcher or node may end the job. Open that host's ports to the job's nodes."
        )


def detach(options: Options) -> None:
    """Tell the wrapper that its step is not one training job, so that no step must follow it."""
    is_asked = options.spare_nodes or options.min_nodes
    if is_asked and _is_first_task() and not options.dry_run:
        warn(
            f"{_FLAGS} have no effect here. They need `launch-safe sbatch`, or `launch-safe srun` "
            "in an allocation, with all tasks in one job."
        )
    if (start := told()) and _is_first_task():
        _open(start, StepState(Outcome.DECIDED))
    os.environ.pop(variables.STEP_START, None)


def update(**changes: Any) -> None:
    """Change fields of the `StepState`, and send it if it is new. Any thread may call this."""
    global _state
    with _lock:
        if (state := replace(_state, **changes)).for_good:
            state = replace(state, no_requeue="`launch-safe stop` has ended the job")
        if state != _state:
            _state = state
            _send()


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Tell the wrapper of a lead that ends by its own error, which is no loss."""
    try:
        yield
    except BaseException as error:
        code = error.code if isinstance(error, LaunchError) else None
        # Slurm also sends SIGTERM when another task dies. In a later step, that is more likely.
        is_later = bool((start := told()) and start.number)
        if code != EXIT_LOST and not (is_later and code == 128 + signal.SIGTERM):
            update(outcome=Outcome.DECIDED, code=code or 1)
        raise


def shrunk(request: Request) -> Request:
    """Scale the counts for the whole job to a step that has fewer nodes than the first."""
    if not (start := told()) or start.nodes >= start.full_size:
        return request
    now, before = start.nodes, start.full_size

    def scale(count: int | None) -> int | None:
        return count // before * now if count and count % before == 0 else count

    def scaled(given: DistributedFlags) -> DistributedFlags:
        processes = given.num_processes if request.counts_per_node else scale(given.num_processes)
        return replace(given, num_processes=processes, num_machines=scale(given.num_machines))

    config = request.config  # One for a single machine counts the ranks of each node.
    is_for_job = scale(config.num_machines) != config.num_machines
    return replace(
        request, flags=scaled(request.flags), config=scaled(config) if is_for_job else config
    )


def _is_first_task() -> bool:
    return cluster.task_number(os.environ) in ("", "0")


def _open(start: StepStart, state: StepState) -> bool:
    global _connection, _state
    starter = cluster.scheduler(os.environ).starter_address()
    hosts = [start.host] if start.host == network.LOOPBACK else [starter, start.host]
    found = (network.connect(host, start.port) for host in hosts if host)
    _connection, _state = next(filter(None, found), None), state
    if _connection:
        with contextlib.suppress(OSError):
            greet(_connection, start.token)
        _send()
    return _connection is not None


def _send() -> None:
    try:
        if _connection:
            _connection.sendall(codec.dumps(_state).encode() + b"\n")
    except OSError as error:  # Then the wrapper is lost, and this step with it.
        debug("cannot write to the wrapper: %s", error)
