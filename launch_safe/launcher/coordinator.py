"""What the lead alone does for a run: it keeps the record, and decides what follows an attempt.

Keeps the job's deadline in the orders. Slurm is asked again, since limits get extended.
"""

from __future__ import annotations

import math
import os
import secrets
import signal
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from launch_safe import __version__, cluster
from launch_safe.cluster.base import JobInfo
from launch_safe.launcher import restart_policy
from launch_safe.launcher.control import LocalControl
from launch_safe.launcher.monitor import failure_report
from launch_safe.launcher.monitor.failure_report import explain
from launch_safe.launcher.monitor.heartbeat import LocalRanks
from launch_safe.launcher.monitor.job_monitor import JobMonitor
from launch_safe.launcher.signals import STARTED, STOPPING, name
from launch_safe.launcher.worker_spec import WorkerSpecs
from launch_safe.protocol.attempt import AttemptResult, NodeReport, RestartDecision
from launch_safe.protocol.exit_codes import REQUEUE_STOPPED, REQUEUE_TERMINATED
from launch_safe.protocol.plan import Plan
from launch_safe.protocol.shm import NodeState
from launch_safe.runs import identity
from launch_safe.util.messages import counted, say, warn
from launch_safe.util.threads import start_thread

_DOCTOR = "launch_safe.doctor"


def _launch(specs: WorkerSpecs, life: JobInfo | None) -> identity.Launch:
    env, script = os.environ, specs.command.script
    if not life:
        return identity.Launch(script, env, aliases=cluster.job_aliases(env))
    place, began = f"{life.cluster} {cluster.task_number(env)}", cluster.scheduler(env).start_time
    return identity.Launch(script, env, life.id, place, life.requeues, life.aliases, began)


class Coordinator:
    def __init__(self, specs: WorkerSpecs, plan: Plan, ranks: LocalRanks, restarts: int) -> None:
        self._options, self._restarts, self._ranks = specs.command.options, restarts, ranks
        self._life = cluster.scheduler(os.environ).job()
        launch = _launch(specs, self._life)
        if launch.script[0] == _DOCTOR:  # It leaves nothing behind, and is never taken up again.
            self._journal = identity.RunRecord(secrets.token_hex(8), None)
        else:
            self._journal = identity.open_run(launch, self._options.state_dir)
        self._first = self._journal.attempt
        self._liaison = LocalControl()
        self._last_point: list[Any] | None = None
        self.identity = self._journal.run, self._first
        self.launch = asdict(identity.describe(launch, self._journal))
        self.record = self._journal.write
        self.record(
            "plan",
            time=STARTED,
            run=self._journal.run,
            job=launch.job,
            requeues=launch.requeues,
            program=launch.script[0],
            ranks=plan.world_size,
            hosts=list(dict.fromkeys(share.host for share in plan.shares)),
            guards=self._options.guards,
            launch_safe=__version__,
            **launch.marks,
        )
        stop_after = self._options.stop_after
        if "stop" in self._options.guards:
            _follow_deadline(ranks.desk, stop_after and STARTED + stop_after)
        if self._options.requeue and not (self._life and self._life.batch):
            warn("--requeue needs a Slurm batch job. After a stop, run this again with --resume.")
        store = specs.meeting.store if specs.meeting else None
        self._lookout = JobMonitor(store, specs.part.tasks, ranks, self._options, self._journal)

    def memory(self) -> dict[str, Any]:
        history = self._journal.history
        return {
            "longest_save": history.longest_save,
            "calls": history.call_histories(),
            "certain": self._journal.certain,
        }

    def begin_attempt(self, restart: int, liaison: LocalControl) -> None:
        self._liaison, self._journal.attempt = liaison, self._first + restart
        cause = "restart" if restart else "requeue" if self._first else "start"
        self.record("attempt", cause=cause)
        if cause == "requeue":
            say(f"run {self._journal.run} goes on, as attempt {self._first}")
        self._lookout.begin_attempt(liaison)

    def conclude(
        self, verdict: AttemptResult, accounts: Sequence[NodeReport], restart: int
    ) -> RestartDecision:
        self._lookout.end_attempt()
        received = {given: account.host for account in accounts for given in account.signals}
        own = {
            g for account in accounts if account.host == self._ranks.host for g in account.signals
        }
        for given in received.keys() - own:
            self.record("signal", signal=given, host=received[given])
        told_to_end = any(name(number) in received for number in STOPPING)
        outcome = RestartDecision(verdict.code)
        if verdict.stopped:
            failure_report.report(None, accounts)
            say(f"{verdict.text}; the training is not finished")
        elif verdict.failed:
            ending = self._after_failure(verdict, restart, told_to_end)
            outlook = ending or f"restart {restart + 1} of {self._restarts}"
            self.record("failure", **explain(verdict, accounts, outlook, bool(self._liaison.lost)))
            outcome = RestartDecision(verdict.code, again=not ending)
        board = self._ranks.boards[0]
        self.record("end", code=verdict.code, step=board.step if board.call else None)
        if outcome.again:
            return outcome
        self._lookout.close()
        self._journal.flush()
        terminated = verdict.signal == signal.SIGTERM
        if verdict.stopped or terminated:
            terminated, history = terminated or "SIGTERM" in received, self._journal.history
            return RestartDecision(
                restart_policy.follow(verdict.code, terminated, self._options, self._life, history)
            )
        # A wrapper takes these two codes as our request for a requeue.
        ours = verdict.code in (REQUEUE_STOPPED, REQUEUE_TERMINATED)
        return (
            RestartDecision(1)
            if ours and cluster.scheduler(os.environ).has_supervisor()
            else outcome
        )

    def _after_failure(self, verdict: AttemptResult, restart: int, told_to_end: bool) -> str | None:
        """Why the job ends, or None for a restart."""
        liaison, repeats = self._liaison, verdict.point and verdict.point == self._last_point
        self._last_point = verdict.point
        possible = verdict.restartable and liaison.all_stopped and not liaison.lost
        if not possible or told_to_end or restart >= self._restarts:
            return "the job has ended"
        if repeats:
            left = counted(self._restarts - restart, "restart")
            return f"it failed at the same step before, so the job ends with {left} unused"
        return None


_SHORTEST_PAUSE, _LONGEST_PAUSE = 5.0, 1800.0


def _follow_deadline(desk: NodeState, own: float | None) -> None:
    """`own`: the time that `--stop-after` gives."""
    desk.control.deadline = own or 0

    def run() -> None:
        # A thousand one-task jobs that never train should not each put a question to Slurm.
        while not any(board.call or board.longest_step for board in desk.ranks.values()):
            time.sleep(0.1)
        slurms = math.inf
        while True:
            slurms = cluster.scheduler(os.environ).end_time() or slurms
            deadline = min(slurms, own or math.inf)
            desk.control.deadline = deadline if deadline < math.inf else 0
            time.sleep(min(max((slurms - time.time()) / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE))

    if cluster.scheduler(os.environ).job_id():
        start_thread("coordinator.deadline", run)
