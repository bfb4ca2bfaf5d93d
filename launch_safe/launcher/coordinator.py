"""The lead's duties for a run: it keeps the record and the deadline, and acts on the policy."""

from __future__ import annotations

import math
import os
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace

from launch_safe import cluster
from launch_safe.distributed.store import Store
from launch_safe.launcher import restart_policy, signals
from launch_safe.launcher.command import Command
from launch_safe.launcher.control import LocalControl
from launch_safe.launcher.monitor import failure_report
from launch_safe.launcher.monitor.heartbeat import HeartbeatReceiver, LocalRanks
from launch_safe.launcher.monitor.job_monitor import JobMonitor
from launch_safe.launcher.restart_policy import Action, AttemptEnd
from launch_safe.protocol import events
from launch_safe.protocol.attempt import AttemptResult, FailurePoint, NodeReport, RestartDecision
from launch_safe.protocol.config import RankConfig
from launch_safe.protocol.plan import Plan
from launch_safe.protocol.rendezvous import RunIdentity
from launch_safe.runs import identity
from launch_safe.util.log import debug
from launch_safe.util.messages import say, warn

_SHORTEST_PAUSE, _LONGEST_PAUSE = 5.0, 1800.0  # between two questions for the job's end time
_LOG_DELAY = 0.5  # A requeue ends the batch script's `tee` too.


class Coordinator:
    def __init__(
        self, command: Command, plan: Plan, ranks: LocalRanks, store: Store | None, recorded: bool
    ) -> None:
        """Open the run. One that is not `recorded` leaves nothing behind, and is never resumed."""
        self._options = options = command.options
        self._ranks, self._scheduler = ranks, cluster.scheduler(os.environ)
        self._job = self._scheduler.job()
        self._last_point: FailurePoint | None = None
        launch = self._invocation(command.script)
        if recorded:
            self.record = record = identity.open_run(launch, options.state_dir)
        else:
            self.record = record = identity.RunRecord(secrets.token_hex(8), None)
        self.identity = RunIdentity(record.run, record.attempt, identity.describe(launch, record))
        hosts = list(dict.fromkeys(assignment.host for assignment in plan.shares))
        event = launch.plan(record.run, plan.world_size, hosts, options.guards)
        record.write(event, signals.STARTED)
        if options.stop_after and ranks.shared.stops:
            ranks.shared.control.deadline = signals.STARTED + options.stop_after
        if options.requeue and not (self._job and self._job.batch):
            warn("--requeue cannot requeue this job. After a stop, run this again with --resume.")
        receiver = HeartbeatReceiver(store, len(plan.shares), ranks)
        self.monitor = JobMonitor(receiver, options, record)

    def _invocation(self, script: list[str]) -> identity.Invocation:
        env, job = os.environ, self._job
        if not job:
            return identity.Invocation(script, env, aliases=cluster.job_aliases(env))
        place, began = f"{job.cluster} {cluster.task_number(env)}", self._scheduler.start_time
        return identity.Invocation(script, env, job.id, place, job.requeues, job.aliases, began)

    def follow_deadline(self) -> None:
        """Keep the ranks' deadline up to date, since limits get extended. Runs on a thread."""
        control = self._ranks.shared.control
        if not self._ranks.shared.stops or not self._scheduler.job_id():
            return
        # A thousand one-task jobs that never train should not each ask the scheduler.
        while not any(state.call or state.longest_step for state in self._ranks.states):
            time.sleep(0.1)
        stop_after, end = control.deadline or math.inf, math.inf
        while True:
            end = self._scheduler.end_time() or end
            deadline = min(end, stop_after)
            debug("the deadline is in %.0f s", deadline - time.time())
            control.deadline = deadline if deadline < math.inf else 0
            time.sleep(min(max((end - time.time()) / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE))

    def add_history(self, config: RankConfig) -> RankConfig:
        history, certain = self.record.history, self.record.certain
        calls = history.call_histories()
        return replace(config, longest_save=history.longest_save, calls=calls, certain=certain)

    def begin_attempt(self, restart: int, control: LocalControl) -> None:
        first = self.identity.first_attempt
        self.record.attempt = first + restart
        self.record.write(events.Attempt("restart" if restart else "requeue" if first else "start"))
        if first and not restart:
            say(f"run {self.record.run} resumes as attempt {first}")
        self.monitor.begin_attempt(control)

    def end_attempt(
        self, control: LocalControl, result: AttemptResult, restart: int, max_restarts: int
    ) -> RestartDecision:
        """Report and record how an attempt has ended, and decide what follows."""
        reports = control.reports()
        self.monitor.end_attempt()
        received = self._record_signals(reports)
        ending = frozenset(n for n in signals.STOPPING if signals.name(n) in received)
        about = (self._last_point, control.all_exited, bool(control.lost), ending)
        end, restarts = AttemptEnd(result, restart, max_restarts, *about), False
        if result.stopped:
            failure_report.print_failures(None, reports)
            say(f"{result.text}; the training is not finished")
        elif result.failed:
            decision = restart_policy.decide_restart(end)
            debug("decision after the failure: %s, %s", decision.action.value, decision.reason)
            self._last_point, restarts = result.point, decision.action == Action.RESTART
            event = failure_report.explain(result, reports, decision.message, end.launcher_lost)
            self.record.write(event)
        first = self._ranks.states[0]
        self.record.write(events.End(result.code, first.step if first.call else None))
        return RestartDecision(result.code if restarts else self._end_launch(end), restarts)

    def _record_signals(self, reports: Sequence[NodeReport]) -> set[str]:
        """Record the signals that only other hosts have received, and return all."""
        hosts = {name: report.host for report in reports for name in report.signals}
        own = {name for each in reports if each.host == self._ranks.host for name in each.signals}
        for name in hosts.keys() - own:
            self.record.write(events.Signal(name, hosts[name]))
        return set(hosts)

    def _end_launch(self, end: AttemptEnd) -> int:
        """Requeue the job if that is due, and return the launchers' exit code."""
        self.monitor.close()
        self.record.flush()
        decision = restart_policy.decide_requeue(
            end, self.record.history, self._options, self._job, self._scheduler.has_supervisor()
        )
        debug("decision: %s, code %d, %s", decision.action.value, decision.code, decision.reason)
        if decision.message:
            say(decision.message)
        if decision.action == Action.REQUEUE:
            time.sleep(_LOG_DELAY)
            self._scheduler.requeue(end.terminated)
        return decision.code
