"""Runs a launcher's ranks, again after a failure, until the lead says that the job is over."""

from __future__ import annotations

import os
import tempfile
from dataclasses import asdict

from launch_safe import variables
from launch_safe.coordination.brief import Brief
from launch_safe.coordination.waiting import repeat
from launch_safe.launcher import rank_env
from launch_safe.launcher.forks import Preloader
from launch_safe.launcher.last_save import signal_grace
from launch_safe.launcher.liaison import Liaison, Outcome, StoreLiaison, Verdict
from launch_safe.launcher.output import logs
from launch_safe.launcher.output.logs import Logs
from launch_safe.launcher.output.relay import Relay
from launch_safe.launcher.processes import Processes, Spec
from launch_safe.launcher.reaper import Reaper
from launch_safe.launcher.signals import STARTED, Signals
from launch_safe.launcher.specs import Specs, await_lead
from launch_safe.launcher.steward import Steward
from launch_safe.launcher.supervisor import Supervisor
from launch_safe.launcher.watch import failures, monitor
from launch_safe.launcher.watch.ranks import Ranks
from launch_safe.messages import say
from launch_safe.topology.records import Plan

# How long the others get to end their ranks: when only the report waits, and when more does.
_SHORT_WAIT, _LONG_WAIT = 8.0, 20.0
_REQUEUE_WAIT = 120.0


class Attempts:
    def __init__(self, specs: Specs, env: dict[str, str], plan: Plan | None) -> None:
        """`plan` is None except on the lead."""
        self._specs, self._env, self._meeting = specs, dict(env), specs.meeting
        self._options, self._part = specs.command.options, specs.part
        self._scratch = tempfile.mkdtemp(prefix="launch-safe-")
        self._reaper, self._signals = Reaper(self._scratch), Signals()
        self._ranks = Ranks(self._scratch, self._part.share.host, specs.ranks(env))
        self._ranks.desk.stops = "stop" in self._options.guards
        own_ranks = specs.has_rank_variables and not specs.via_accelerate
        self._logs = Logs(specs.resolved.args, self._scratch) if own_ranks else None
        self._relay = None
        if not self._options.raw_output:
            self._relay = Relay(self._part.world_size, self._part.tasks)
        args = specs.resolved.args
        self._preloader = None
        if self._options.preload:
            self._preloader = Preloader(args.training_script, args.module, self._ranks.desk.stops)
        self._restarts = args.max_restarts
        self._launch: dict[str, object] = {}
        self._steward = plan and Steward(specs, plan, self._ranks, self._restarts)

    def run(self) -> int:
        meeting, steward = self._meeting, self._steward
        run, first = await_lead(meeting, "run", lambda: steward and steward.identity)
        self._launch = await_lead(meeting, "launch", lambda: steward and steward.launch)
        rank_env.add_guards(self._env, self._options, self._scratch, run)
        rank_env.name_tracker_run(self._env, self._options, self._restarts)
        if meeting and not steward:
            reporter = monitor.Reporter(meeting.store, meeting.index, self._ranks)
            repeat(reporter.pulse, monitor.interval(self._part.tasks))
        restart = 0
        while (outcome := self._attempt(restart, first + restart)).again:
            restart += 1
        if self._preloader:
            self._preloader.close()
        if self._relay:
            self._relay.drain()
        self._reaper.close()
        return outcome.code

    def _brief(self) -> Brief:
        options = self._options
        return Brief(
            STARTED,
            options.resume,
            options.save_before,
            options.save_every,
            self._specs.via_accelerate,
            launch=self._launch,
            **(self._steward.memory() if self._steward else {}),
        )

    def _attempt(self, restart: int, number: int) -> Outcome:
        meeting, steward, ranks = self._meeting, self._steward, self._ranks
        env = {**self._env, variables.ATTEMPT: str(number), variables.BRIEF: self._brief().dumps()}
        specs = self._specs.make(env, restart, self._scratch)
        liaison = StoreLiaison(meeting, restart, self._signals.wake) if meeting else Liaison()
        on_terminal = self._part.world_size == 1 and os.isatty(0)
        supervisor = Supervisor(
            Processes(self._reaper, on_terminal, deaf=ranks.desk.stops),
            liaison,
            self._signals,
            ranks.host,
            ranks if self._options.guards else None,
            steward.record if steward else lambda *_, **__: None,
            self._stderr_tail,
        )
        ranks.begin_attempt()
        if steward:
            steward.begin_attempt(restart, liaison)
        if self._logs:
            self._logs.open(specs)
        if self._relay:
            for spec in specs:
                self._relay.connect(spec)
        if self._preloader:
            self._preloader.prepare(specs, liaison.say_once)
        verdict = supervisor.run(specs)
        if self._logs:
            self._logs.close(specs, ranks.exceptions)
        if self._relay:
            self._relay.drain()
        outcome = self._conclude(supervisor, liaison, verdict, restart)
        if outcome.again and supervisor.interrupted:  # Too late for the lead to hear of it.
            self._signals.repeat(supervisor.interrupted.signal)
        liaison.close()
        return outcome

    def _stderr_tail(self, spec: Spec) -> str:
        if spec.stderr:
            return logs.tail(spec.stderr)
        return self._relay.stderr_tail(spec.rank) if self._relay else ""

    def _conclude(
        self, supervisor: Supervisor, liaison: Liaison, verdict: Verdict, restart: int
    ) -> Outcome:
        """All launchers leave after the report, so that no scheduler cuts it off."""
        account = asdict(supervisor.account)
        has_news = any(value for key, value in account.items() if key != "host")
        liaison.stopped(account if has_news else None)
        more_follows = verdict.restartable and restart < self._restarts
        wait = _LONG_WAIT + signal_grace() if verdict.signal or more_follows else _SHORT_WAIT
        if self._steward:
            supervisor.wait(lambda: liaison.all_stopped, wait)
            accounts = [failures.Account(**data) for data in liaison.accounts()]
            outcome = self._steward.conclude(liaison.verdict or verdict, accounts, restart)
            liaison.conclude(outcome)
            return outcome
        supervisor.wait(lambda: liaison.outcome, wait + _REQUEUE_WAIT)
        if not liaison.outcome:  # The lead is lost, and these tracebacks would be too.
            own = [data for data in account["failures"] if not data["collateral"]]
            failures.report(None, [failures.Account(own)])
            if verdict.failed and not liaison.lost:
                say(f"{verdict.text}; the job has ended")
        return liaison.outcome or Outcome(verdict.code)
