"""The lead's duties for a run: it keeps the record, watches all ranks, and acts on the policy."""

from __future__ import annotations

import math
import os
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace

from launch_safe import cluster
from launch_safe.cluster.slurm import queued
from launch_safe.distributed.store import Store
from launch_safe.launcher import resume_args, signals, wrapper_link
from launch_safe.launcher.command import Command, Options
from launch_safe.launcher.control import LocalControl
from launch_safe.launcher.graceful_stop import signal_grace
from launch_safe.launcher.monitor import failure_report, hangs
from launch_safe.launcher.monitor.heartbeat import HeartbeatReceiver, LocalRanks
from launch_safe.launcher.monitor.progress import ProgressWatch, loss_of
from launch_safe.launcher.restart_policy import (
    Action,
    AttemptEnd,
    decide_requeue,
    decide_restart,
    no_requeue_after_loss,
)
from launch_safe.launcher.steering import Steering
from launch_safe.protocol import events
from launch_safe.protocol.attempt import (
    AttemptResult,
    Failure,
    FailurePoint,
    JobStatus,
    NodeReport,
    ProcessState,
    RankStatus,
    RestartDecision,
    StatusRow,
    TrainingStatus,
)
from launch_safe.protocol.config import LoopHistory, RankConfig
from launch_safe.protocol.exit_codes import EXIT_LOST, EXIT_ORDERED, LaunchError
from launch_safe.protocol.plan import Plan
from launch_safe.protocol.rendezvous import RunIdentity
from launch_safe.protocol.steps import MOST_FAULTS, WAS_LOST, Outcome, bad_nodes
from launch_safe.runs import identity, output, steering_channel
from launch_safe.runs.finished import is_finished
from launch_safe.runs.status_channel import StatusServer
from launch_safe.util.log import debug
from launch_safe.util.messages import listed, say, warn
from launch_safe.util.paths import absolute
from launch_safe.util.threads import repeat, start_thread

_SHORTEST_PAUSE, _LONGEST_PAUSE = 5.0, 1800.0  # between two questions for the job's end time
_MOST_LOGGED = 64
_LOG_DELAY = 0.5  # A requeue ends the batch script's `tee` too.
# A rank is the slowest if the others wait for this much more of their time than it does.
_CLEARLY_LESS = 0.1


class Coordinator:
    def __init__(
        self, command: Command, plan: Plan, ranks: LocalRanks, store: Store | None
    ) -> None:
        """Open the run. The doctor's leaves nothing behind, and is never resumed."""
        self._options = options = command.options
        self._ranks, self._scheduler = ranks, cluster.scheduler(os.environ)
        self._job, self._step = self._scheduler.job(), wrapper_link.told()
        self._shares = plan.shares
        self._nodes = plan.node_names if len(plan.shares) > 1 else (self._scheduler.node_name(),)
        self._earlier_restarts = self._step.last.restarts if self._step else 0
        self._last_point: FailurePoint | None = None
        debug("job %s of %s", self._scheduler.job_id(), self._scheduler.name)
        launch = self._invocation(command.script)
        if command.is_doctor:
            self.record = record = identity.RunRecord(secrets.token_hex(8), None)
        else:
            self.record = record = identity.open_run(launch, options.state_dir)
        folder = absolute(record.folder) if record.folder else None
        wrapper_link.update(run=record.run, certain=record.certain, record=folder)
        hosts = list(dict.fromkeys(assignment.host for assignment in plan.shares))
        is_over = "finished" in options.guards and is_finished(launch, record.history, hosts)
        described = identity.describe(launch, record)
        self._command, words = command, resume_args.words_for(command)
        self.identity = RunIdentity(
            record.run, record.attempt, described, is_over, resume_words=words
        )
        if is_over:  # Its record stays as it is, and no other method is called.
            wrapper_link.update(outcome=Outcome.DECIDED)
            return
        batch = self._job if self._job and self._job.batch else None
        if batch and (stop := steering_channel.find_stop(record, batch.id, batch.cluster)):
            say(f"`launch-safe stop` has ended this job, so nothing runs. To undo, delete {stop}")
            self.identity = replace(self.identity, is_stopped=True)
            wrapper_link.update(outcome=Outcome.DECIDED, code=EXIT_ORDERED)
            return
        in_queue = queued.describe(os.environ) if batch else None
        self.steering = Steering(ranks.shared, options.guards, self._hang, record.folder, in_queue)
        earlier_hosts = record.history.plan.hosts if record.history.plan else []
        event = launch.plan(record.run, plan.world_size, hosts, options.guards)
        if batch:
            name, number = self._scheduler.name, self._scheduler.job_id()
            event = replace(event, scheduler=name, scheduler_job=number)
        record.write(replace(event, gpus=self._gpus_held(plan)), signals.STARTED)
        if described.follows_loss:
            self._record_bad_nodes(earlier_hosts)
        if options.stop_after and ranks.shared.stops:
            began = signals.STARTED - (self._step.elapsed if self._step else 0)
            ranks.shared.control.deadline = began + options.stop_after
        if options.requeue and not (self._job and self._job.batch):
            warn("--requeue cannot requeue this job. After a stop, run this again with --resume.")
        self._receiver = HeartbeatReceiver(store, len(plan.shares), ranks)
        self._watch: _HangWatch | None = None
        self._progress = ProgressWatch(self._step.elapsed if self._step else 0)
        self._output_search = start_thread("coordinator.output", self._record_output)
        self._status_server = StatusServer(record.folder, self._status) if record.folder else None

    def _invocation(self, script: list[str]) -> identity.Invocation:
        env, job = os.environ, self._job
        if not job:
            return identity.Invocation(script, env, aliases=cluster.job_aliases(env))
        place, began = f"{job.cluster} {cluster.task_number(env)}", self._scheduler.start_time
        about = job.id, place, job.requeues, job.aliases, began, self._step
        return identity.Invocation(script, env, *about)

    def _record_bad_nodes(self, earlier_hosts: list[str]) -> None:
        """Add those that the record lacks: the scheduler has requeued, or the lead has moved."""
        found = dict.fromkeys(bad_nodes(self._step.last.faults if self._step else {}), "it failed")
        if left := [host for host in earlier_hosts if host not in (s.host for s in self._shares)]:
            found |= dict.fromkeys(self._scheduler.failed_nodes(left), WAS_LOST)
        for node in sorted(found.keys() - bad_nodes(self.record.history.faults)):
            self.write(events.Fault(node, found[node], MOST_FAULTS))

    def _gpus_held(self, plan: Plan) -> int:
        """Count all that a scheduler's job sees. Where others share them, count those in use."""
        try:
            step = self._scheduler.placement()
        except LaunchError:  # An MPI task may have only some of the step's variables.
            step = None
        is_whole_job = self._scheduler.job_id() and not (step and step.tasks > len(plan.shares))
        return plan.gpus if is_whole_job else sum(len(share.gpus) for share in plan.shares)

    def _record_output(self) -> None:
        for event in output.find(self._scheduler, self._job) if self.record.folder else ():
            self.record.write(event, signals.STARTED)

    def write(self, event: events.Event, when: float | None = None) -> None:
        """Record an event, and keep the wrapper up to date: this launcher may die at any time."""
        self.record.write(event, when)
        self.steering.note(event)
        history = self.record.history
        obstacle = no_requeue_after_loss(history, self._options, self._job)
        wrapper_link.update(no_requeue=obstacle, faults=history.faults)

    def start_threads(self) -> None:
        start_thread("coordinator.deadline", self._follow_deadline)
        repeat("coordinator.monitor", self._check_heartbeats, self._receiver.interval)
        if self._status_server:  # On its own thread, since its file system can freeze.
            repeat("coordinator.status", self._status_server.serve, 1.0)
            repeat("coordinator.steering", self.steering.serve, 1.0)

    def _hang(self) -> hangs.HangState | None:
        return watch.state if (watch := self._watch) else None

    def _follow_deadline(self) -> None:
        """Keep the ranks' deadline up to date, since limits get extended."""
        control = self._ranks.shared.control
        if not self._ranks.shared.stops or not self._scheduler.job_id():
            return
        # A thousand one-task jobs that never train should not each ask the scheduler.
        while not any(state.has_steps or state.longest_step for state in self._ranks.states):
            time.sleep(0.1)
        stop_after, end = control.deadline or math.inf, math.inf
        while True:
            end = self._scheduler.end_time() or end
            deadline = min(end, stop_after)
            debug("the deadline is in %.0f s", deadline - time.time())
            control.deadline = deadline if deadline < math.inf else 0
            pause = min(max((end - time.time()) / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            until, request = time.monotonic() + pause, control.stop
            # A preemption moves the end, and comes with a signal.
            while time.monotonic() < until and control.stop == request:
                time.sleep(0.2)

    def _check_heartbeats(self) -> None:
        """Look for a hang, and record the progress now and then."""
        statuses, watch = self._receiver.receive(), self._watch
        if statuses and self._ranks.states[0].stops_at_save:  # Rank 0 may be alone in its saves.
            self._ranks.shared.ask_to_stop(max(each.request for each in statuses))
        if not statuses or not watch or watch.control.result:
            return
        watch.check(statuses)
        for first in self._ranks.states[:1]:
            if event := self._progress.sample(first, self.record.attempt, time.monotonic()):
                self.record.write(event)

    def _status(self, with_stacks: bool) -> JobStatus:
        statuses, watch, stacks = self._receiver.statuses, self._watch, None
        if with_stacks:
            groups = hangs.group_by_stack(statuses, self._receiver.stacks())
            stacks = f"{hangs.stack_lines(groups)}\n{hangs.summary_line(groups)}".strip()
        fresh = {each.rank: each for each in self._ranks.statuses()}  # as the training's step is
        statuses = [fresh.get(each.rank, each) for each in statuses]
        rows = tuple(
            StatusRow(
                each.rank, each.host, each.state, each.phase, each.step if each.has_steps else None
            )
            for each in statuses
        )
        idle = watch.state.idle if watch else 0
        return JobStatus(rows, _slowest(statuses), idle, stacks, self._training_status())

    def _training_status(self) -> TrainingStatus | None:
        if not (states := self._ranks.states):
            return None
        options, job, deadline = self._options, self._job, self._ranks.shared.control.deadline
        longest_save = self.record.history.longest_save
        found = self._progress.describe(states[0], deadline, options.save_before, longest_save)
        left = options.max_requeues - job.requeues if options.requeue and job and job.batch else 0
        return replace(found, requeues_left=max(left, 0))

    def add_history(self, config: RankConfig) -> RankConfig:
        history, certain = self.record.history, self.record.certain
        folder = absolute(self.record.folder) if self.record.folder else None
        config = replace(config, record_folder=folder, calls=history.call_histories())
        return replace(config, longest_save=history.longest_save, certain=certain)

    def find_loop_checkpoint(self, restart: int) -> LoopHistory:
        if "loop" not in self._options.guards:
            return LoopHistory()
        search = resume_args.Search(self._command, self.identity, self.record.history)
        return search.find(bool(self.identity.first_attempt + restart), len(set(self._nodes)))

    def begin_attempt(self, restart: int, control: LocalControl) -> None:
        first = self.identity.first_attempt
        self.record.attempt = first + restart
        self.steering.begin_attempt()
        used, nodes = self._earlier_restarts + restart, tuple(dict.fromkeys(self._nodes))
        wrapper_link.update(attempt=first + restart, restarts=used, nodes=nodes)
        is_restart = restart or (self._step and self._step.last.attempt >= 0)
        self.write(events.Attempt("restart" if is_restart else "requeue" if first else "start"))
        if first and not restart:
            say(f"run {self.record.run} resumes as attempt {first}")
        if "progress" in self._options.guards:
            self._watch = _HangWatch(self._receiver, self._options, control, self.record)

    def end_attempt(
        self, control: LocalControl, result: AttemptResult, restart: int, max_restarts: int
    ) -> RestartDecision:
        """Report and record how an attempt has ended, and decide what follows."""
        reports = control.reports()
        self.steering.end_attempt(result)
        self._watch = None
        received = self._record_signals(reports)
        ending = frozenset(n for n in signals.STOPPING if signals.name(n) in received)
        if not ending and not control.lost:
            self._count_fault(result.failure)
        has_bad_node = not set(self._nodes).isdisjoint(bad_nodes(self.record.history.faults))
        end = AttemptEnd(
            result,
            self._earlier_restarts + restart,
            max_restarts,
            previous_point=self._last_point,
            all_exited=control.all_exited,
            launcher_lost=bool(control.lost),
            ending_signals=ending,
            scope=wrapper_link.scope(),
            can_move=bool(has_bad_node and self._step and self._step.spares),
            for_good=self.steering.for_good,
        )
        action = Action.EXIT
        if result.stopped:
            failure_report.print_failures(None, reports)
            say(f"{result.text}; the training is not finished")
        elif result.failed:
            decision = decide_restart(end)
            debug("decision after the failure: %s, %s", decision.action.value, decision.reason)
            self._last_point, action = result.point, decision.action
            event = failure_report.explain(result, reports, decision.message, end.launcher_lost)
            self.record.write(event)
        first = self._ranks.states[0]
        self._output_search.join(1.0)  # The shortest of scripts may have outrun it.
        step = first.step if first.has_steps else None
        self.record.write(events.End(result.code, step, *loss_of(first)))
        if action == Action.RESTART:
            return RestartDecision(result.code, should_restart=True)
        return RestartDecision(self._end_step(end, action))

    def _count_fault(self, failure: Failure | None) -> None:
        if failure and failure.may_be_nodes_fault:
            own = (n for n, share in zip(self._nodes, self._shares) if failure.rank in share.ranks)
            node = next(own, self._nodes[0])
            count = self.record.history.faults.get(node, 0) + 1
            self.write(events.Fault(node, f"rank {failure.rank} {failure.how}", count))

    def _end_step(self, end: AttemptEnd, action: Action) -> int:
        """Tell the wrapper whether a new step is due, and return the launchers' exit code."""
        if self._step and end.launcher_lost and end.result.failed:
            # Slurm answers a launcher's death with SIGTERM to the others, which asks for no stop.
            self.record.flush()
            return EXIT_LOST
        code = self._end_launch(end)
        if action == Action.MOVE:
            wrapper_link.update(outcome=Outcome.MOVE, code=code, restarts=end.restart + 1)
        else:
            is_silent = end.result.failed and not end.all_exited and not end.ending_signals
            wrapper_link.update(outcome=Outcome.SILENT if is_silent else Outcome.DECIDED, code=code)
        return code

    def _record_signals(self, reports: Sequence[NodeReport]) -> set[str]:
        """Record the signals that only other hosts have received, and return all."""
        hosts = {name: report.host for report in reports for name in report.signals}
        own = {name for each in reports if each.host == self._ranks.host for name in each.signals}
        for name in hosts.keys() - own:
            self.record.write(events.Signal(name, hosts[name]))
        return set(hosts)

    def _end_launch(self, end: AttemptEnd) -> int:
        """Requeue the job if that is due, and return the launchers' exit code."""
        if self._status_server:
            self._status_server.close()
        self.record.flush()
        supervised = self._scheduler.has_supervisor()
        decision = decide_requeue(end, self.record.history, self._options, self._job, supervised)
        debug(
            "requeue decision: %s with %d (%s)",
            decision.action.value,
            decision.code,
            decision.reason,
        )
        if decision.message:
            say(decision.message)
        if decision.action == Action.REQUEUE:
            time.sleep(_LOG_DELAY)
            self._scheduler.requeue(end.terminated, avoid=bad_nodes(self.record.history.faults))
        return decision.code


class _HangWatch:
    """Carries out the decisions of `hangs`, for one attempt."""

    def __init__(
        self,
        receiver: HeartbeatReceiver,
        options: Options,
        control: LocalControl,
        record: identity.RunRecord,
    ) -> None:
        self._receiver, self.control, self._record = receiver, control, record
        self._limits = hangs.Limits(options.hang_warning, options.hang_timeout, signal_grace())
        self.state = hangs.HangState()
        self._now = 0.0  # It moves with each check, so a suspended job is not taken to hang.
        self._unreachable: set[str] = set()

    def check(self, statuses: Sequence[RankStatus]) -> None:
        receiver = self._receiver
        unreachable = {each.host for each in statuses if each.state == ProcessState.UNREACHABLE}
        if new := sorted(unreachable - self._unreachable):
            warn(
                f"{listed(new)} is unreachable: its launcher is stopped, or the node is lost. "
                f"If it is lost, the {wrapper_link.scope()} ends in a minute."
            )
        self._unreachable, self._now = unreachable, self._now + receiver.interval
        self._act(decision := hangs.check(self.state, statuses, self._limits, self._now))
        if not decision.needs_stacks:
            return
        groups = hangs.group_by_stack(statuses, receiver.stacks())
        if hangs.is_hung(groups):
            # The ranks may have just got going again, or only have passed through a wait.
            time.sleep(1.5 * receiver.interval)
            groups = hangs.group_by_stack(statuses, receiver.stacks())
            statuses = receiver.receive()
        for each in statuses[:_MOST_LOGGED]:
            debug(
                "rank %d is after step %d and collective %d", each.rank, each.step, each.collectives
            )
        self._act(hangs.diagnose(self.state, statuses, groups))

    def _act(self, decision: hangs.Decision) -> None:
        if decision.reason not in (hangs.PROGRESS, hangs.NOT_DUE):  # These come at every step.
            debug("hang decision after %.0f s: %s", decision.state.idle, decision.reason)
        self.state = decision.state
        if decision.message:
            say(decision.message)
        if decision.event:
            self._record.write(decision.event)
        if decision.result:
            self.control.propose(decision.result)


def _slowest(statuses: Sequence[RankStatus]) -> int | None:
    """Return the rank that waits least, since ranks keep in step. None if none stands out."""
    live = sorted((each for each in statuses if not each.has_exited), key=lambda r: r.waiting)
    if broken := [each for each in live if not each.is_running]:
        return broken[0].rank
    if len(live) > 1 and live[len(live) // 2].waiting - live[0].waiting >= _CLEARLY_LESS:
        return live[0].rank
    return None
