"""How often each kind of waiter asks the store, in a job of a given size.

Two cores would slow thousands of waiters down and flatter them. So one waits alone, in the real
code, on a clock that moves only when it sleeps. It patches the process for good.
"""

from __future__ import annotations

import contextlib
import math
import queue
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import scale_meter
from scale_protocols import QuietHost

from launch_safe.checkpoint import storage_groups
from launch_safe.distributed.group import StoreGroup
from launch_safe.distributed.job import Job, attempt_store
from launch_safe.distributed.leader_first import LeaderFirst
from launch_safe.distributed.step_consensus import POLLERS, StepConsensus
from launch_safe.distributed.store import Store
from launch_safe.launcher import control
from launch_safe.launcher.rendezvous import RendezvousParams
from launch_safe.launcher.rendezvous.join import Follower
from launch_safe.protocol.attempt import RESULT, AttemptResult, NodeReport
from launch_safe.protocol.config import JobConfig
from launch_safe.protocol.plan import Placement, Starter, Task
from launch_safe.protocol.rendezvous import RUN
from launch_safe.runtime import optional_barrier
from launch_safe.util import network, polling

_EARLY, _LATE, _END = 1.0, 60.0, 300.0


class _Over(Exception):
    """The wait has been watched for long enough."""


class _Clock:
    def __init__(self) -> None:
        self.now, self.early, self.late = 1.0, 0, 0
        self._start, self._tally = self.now, scale_meter.own()
        self._tally.take()
        vars(time).update(monotonic=lambda: self.now, sleep=self.sleep)

    def sleep(self, seconds: float) -> None:
        counts, waited = self._tally.take(), self.now - self._start
        requests = counts["operations"] + counts["polls"]
        self.early += requests * (0 < waited <= _EARLY)
        self.late += requests * (waited > _LATE)
        self.now += seconds
        if waited + seconds > _END:
            raise _Over


class _IdleControl(control.ControlClient):
    """Its thread ends at once, and its loop then runs on the caller's."""

    def _run(self) -> None: ...

    def wait(self, reported: bool) -> None:
        def get(timeout: float) -> None:
            time.sleep(timeout)
            raise queue.Empty

        if reported:
            attempt_store(self._rendezvous.store, 1).set(RESULT, AttemptResult(1))
            self.send_report(NodeReport(""))
        self._requests = cast(Any, SimpleNamespace(get=get))
        super()._run()


def _waits(port: int, nodes: int, per_node: int) -> Iterator[tuple[str, int, Callable[[], object]]]:
    """Each wait, with the number of processes that are in it together."""
    size = nodes * per_node
    job = Job(JobConfig(network.LOOPBACK, port, 0, size, 1, nodes, per_node, nodes), per_node + 1)
    block = LeaderFirst(job, QuietHost(), True, False).block()
    yield "rank: storage probe", size, partial(storage_groups.measure, job, "/out")
    yield "rank: leader-first", size, block.__enter__
    yield "rank: commit or resume", size, partial(StoreGroup(job, "save").barrier, "write")
    yield "rank: `save_state`", size, partial(optional_barrier.require_all, job, "save", "", "")
    yield "rank: stop lease", min(size, POLLERS), lambda: _lease(job).step(0, max)

    placement = Placement("scale", Starter.STEP, 1, nodes)
    params = RendezvousParams(placement, Task("", ""), "", 0)
    peer: Any = SimpleNamespace(
        store=job.root, is_lead=False, closed=[], own_address="", local=SimpleNamespace(tasks=nodes)
    )
    yield "launcher: plan", nodes, partial(Follower(params, peer, [])._await_plan, 1, peer)
    yield "launcher: run name", nodes, partial(control._poll_lead, peer, RUN)
    yield "launcher: result", nodes, partial(_IdleControl(peer, 0, lambda: None).wait, False)
    yield "launcher: decision", nodes, partial(_IdleControl(peer, 1, lambda: None).wait, True)


def _lease(job: Job) -> StepConsensus:
    return StepConsensus(job.rounds, job.rank, "a step")


def rates(nodes: int, per_node: int) -> dict[str, dict[str, float]]:
    """Requests a second from one waiter: in the first second, and after the first minute."""
    vars(polling)["_FIRST_REMINDER"] = math.inf
    vars(optional_barrier)["collectives"] = SimpleNamespace(in_world_groups=dict, note_caught=dict)
    listener = network.listen([0], loopback=True)
    assert listener
    port = listener.getsockname()[1]
    host, found = Store.host(listener), {}
    with scale_meter.counting(scale_meter.Tally()):
        for name, crowd, wait in _waits(port, nodes, per_node):
            clock = _Clock()
            with contextlib.suppress(_Over):
                wait()
            assert clock.now >= _END, f"{name} did not wait"
            late = clock.late / (_END - _LATE)
            found[name] = {"early": clock.early / _EARLY, "late": late, "crowd": crowd}
    del host
    return found
