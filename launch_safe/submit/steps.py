"""Runs the srun wrapper's steps in an allocation, until the job is over or must be requeued.

A step ends when it loses a launcher. The wrapper then finds out which nodes still work, and starts
the next step on those, where the run goes on from its checkpoints. `step_policy` decides.
"""

from __future__ import annotations

import math
import secrets
import signal
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from launch_safe.cluster.base import REQUEUE_CODES
from launch_safe.cluster.slurm import Slurm, nodes
from launch_safe.cluster.slurm.job import ERRORS, Job
from launch_safe.protocol import codec, events, variables
from launch_safe.protocol.exit_codes import EXIT_LOST, EXIT_REFUSED
from launch_safe.protocol.plan import Environment
from launch_safe.protocol.steps import (
    MOST_FAULTS,
    WAS_LOST,
    Outcome,
    StepStart,
    StepState,
    bad_nodes,
)
from launch_safe.submit import batch_supervisor, srun, step_policy
from launch_safe.submit.batch_supervisor import CONTROLLER_TIMEOUT, Program
from launch_safe.submit.lead_listener import LeadListener
from launch_safe.submit.limits import Limits
from launch_safe.submit.step_nodes import StepNodes
from launch_safe.submit.step_policy import Action, StepEnd
from launch_safe.submit.watchers import Watchers, record
from launch_safe.util.log import debug
from launch_safe.util.messages import counted, listed, say, warn
from launch_safe.util.network import LOOPBACK

# srun waits for a lost node's tasks until Slurm gives that node up. Others end within this time.
_AFTER_LEAD = 12.0

Command = Callable[[srun.Components, Environment], list[str]]  # makes srun's command line


class Steps:
    def __init__(
        self, place: StepNodes, command: Command, env: Environment, limits: Limits, contained: bool
    ) -> None:
        """`contained`: the launchers are another installation's, which may know nothing of this."""
        self._place, self._command, self._env, self._limits = place, command, env, limits
        self._slurm = slurm = Slurm(env)
        self._launch, self._began, self._number = secrets.token_hex(8), time.monotonic(), 0
        self._nodes, self._spares = place.first, place.spares
        self._lost: set[str] = set()
        allocation, job, is_batch = slurm.allocation(), slurm.job(), batch_supervisor.is_wanted()
        self._is_alone = bool(allocation and allocation.hosts == (slurm.node_name(),))
        may_requeue = is_batch and limits.requeue and job and job.requeues < limits.max_requeues
        # What holds until a lead has reported.
        self._state = StepState(
            max_restarts=0 if contained else limits.max_restarts,
            no_requeue=None if may_requeue else "that needs a batch job, and --requeue",
        )
        self._watchers = Watchers(env, limits.chooses_nodes) if is_batch else None
        if not is_batch:
            batch_supervisor.catch_signals(signal.SIGQUIT)

    def run(self) -> int:
        """Return the wrapper's exit code."""
        if self._spares:
            say(f"holding back {counted(len(self._spares), 'spare node')}: {listed(self._spares)}")
        try:
            while (code := self._after(self._run_step())) is None:
                self._number += 1
            return code
        finally:
            if self._watchers:
                self._watchers.stop()

    def _run_step(self) -> StepEnd:
        listener, gone_at = LeadListener(loopback=self._is_alone), math.inf
        env = {**self._env, variables.STEP_START: codec.dumps(self._describe(listener))}
        argv = self._command(self._place.components(self._nodes, self._number > 0), env)

        def is_stuck() -> bool:
            nonlocal gone_at
            listener.read()
            if self._watchers:
                self._watchers.keep(self._lost, listener.state or self._state)
            is_decided = listener.state and listener.state.outcome == Outcome.DECIDED
            is_due = listener.lead_is_gone and not is_decided
            gone_at = min(gone_at, time.monotonic()) if is_due else math.inf
            return time.monotonic() > gone_at + _AFTER_LEAD

        code = batch_supervisor.run(argv, env, Program.SRUN, is_stuck)
        listener.finish()
        if state := listener.state:
            lead = state.nodes[0] if state.nodes and state.outcome == Outcome.RUNNING else None
            known = self._state.faults  # A lead on another node may have another record.
            faults = known | {n: max(count, known.get(n, 0)) for n, count in state.faults.items()}
            self._state = replace(state, faults=faults, lost=state.lost or lead)
            self._nodes = self._nodes or self._place.as_reported(state.nodes)
        else:
            self._state = replace(self._state, lost=None)
        about = (self._number, self._nodes, self._spares, (), self._limits.min_nodes or 0)
        return StepEnd(code, self._state, bool(state), *about)

    def _describe(self, listener: LeadListener) -> StepStart:
        return StepStart(
            job=self._slurm.job_id() or "",
            launch=self._launch,
            host=LOOPBACK if self._is_alone else socket.gethostname(),
            port=listener.port,
            token=listener.token,
            number=self._number,
            elapsed=time.monotonic() - self._began,
            spare_nodes=self._limits.spare_nodes,
            min_nodes=self._limits.min_nodes,
            nodes=len(self._nodes),
            full_size=len(self._place.first),
            spares=len(set(self._spares) - set(bad_nodes(self._state.faults))),
            last=self._state,
        )

    def _after(self, end: StepEnd) -> int | None:
        """Act on a step's end. Return the exit code, or None if another step is to follow."""
        state = end.state
        if end.reported:
            is_refused = not state.nodes and end.code == EXIT_REFUSED
            is_over = state.outcome == Outcome.DECIDED or is_refused
        else:
            is_over = end.code in (EXIT_REFUSED, *REQUEUE_CODES) or (
                self._is_alone and not end.code
            )
            is_over = is_over or bool(batch_supervisor.ending_signal())
        if is_over:
            is_clearer = end.reported and (state.code in REQUEUE_CODES or not end.code)
            code = state.code if is_clearer else end.code
            return batch_supervisor.finish(code, self._env, bad_nodes(state.faults))
        try:
            job = Job(self._env, CONTROLLER_TIMEOUT if end.reported or end.lost_launcher else 0)
            lost = self._lost_nodes(job, end) if self._goes_on(job) else []
            goes_on = self._goes_on(job.refresh())
        except ERRORS as error:
            if end.lost_launcher:
                warn(f"no new step is started: {error}. Submit the job again with --resume.")
            return end.plain_code
        if not goes_on:
            if end.reported and end.lost_launcher and not state.no_requeue:
                self._requeue(terminated=True)  # It may have been preempted.
            elif end.lost_launcher:
                say("no new step is started, since the job or its wrapper was told to end")
            number = batch_supervisor.ending_signal()
            return (end.code or 128 + number) if number else end.plain_code
        self._lost.update(lost)
        self._count_faults(end, lost)
        decision = step_policy.decide(replace(end, state=self._state, lost=tuple(lost)))
        debug("decision after the step: %s, %s", decision.action.value, decision.reason)
        say(decision.message)
        if decision.action == Action.REQUEUE:
            self._requeue(terminated=False)
        if decision.action != Action.STEP:
            return decision.code
        others = [n for n in (*self._nodes, *self._spares) if n not in (*decision.nodes, *lost)]
        self._nodes, self._spares = decision.nodes, tuple(others)
        self._state = replace(self._state, restarts=decision.restarts)
        return None

    def _goes_on(self, job: Job) -> bool:
        return job.goes_on() and not batch_supervisor.ending_signal()

    def _lost_nodes(self, job: Job, end: StepEnd) -> list[str]:
        own, left = [*self._nodes, *self._spares], set(nodes.listed_in(job, "NodeList"))
        if self._is_alone:
            return []
        if not (end.reported or end.code):  # srun also exits with 0 if all its nodes have failed.
            return [node for node in self._nodes if node not in left]
        # If none answers, the fault is more likely the probe's or the controller's.
        sound = nodes.answering(self._env, [node for node in own if node in left]) or left
        return [node for node in own if node not in sound]

    def _count_faults(self, end: StepEnd, lost: Sequence[str]) -> None:
        """Count them, and add to the record what no lead could."""
        state = self._state
        faults = [events.Fault(node, WAS_LOST, MOST_FAULTS) for node in lost]
        in_step = [node for node in lost if node in self._nodes]
        if spares := [node for node in lost if node not in in_step]:
            warn(f"a spare node is lost: {listed(spares)}")
        if end.lost_launcher and state.lost and not in_step:
            count = state.faults.get(state.lost, 0) + 1
            faults.append(events.Fault(state.lost, "its launcher was killed", count))
        news: list[events.Event] = [*faults]
        if end.reported and state.nodes and state.outcome == Outcome.RUNNING:
            what = f"{listed(in_step)} was lost" if in_step else "the lead launcher was killed"
            news += [events.Failure(what, EXIT_LOST), events.End(EXIT_LOST, None)]
        record(state, news)
        self._state = replace(state, faults=state.faults | {f.node: f.count for f in faults})

    def _requeue(self, terminated: bool) -> None:
        self._slurm.requeue(terminated, CONTROLLER_TIMEOUT, bad_nodes(self._state.faults))
