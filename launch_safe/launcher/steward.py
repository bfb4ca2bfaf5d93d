"""What the lead alone does for a run: it keeps the record, and decides what follows an attempt."""

from __future__ import annotations

import os
import secrets
import signal
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from launch_safe import __version__
from launch_safe.launcher import deadline, requeue
from launch_safe.launcher.liaison import Liaison, Outcome, Verdict
from launch_safe.launcher.signals import STARTED, STOPPING, name
from launch_safe.launcher.specs import Specs
from launch_safe.launcher.watch import failures
from launch_safe.launcher.watch.explanation import explain
from launch_safe.launcher.watch.failures import Account
from launch_safe.launcher.watch.lookout import Lookout
from launch_safe.launcher.watch.ranks import Ranks
from launch_safe.messages import counted, say, warn
from launch_safe.runs import journal
from launch_safe.submit import control, slurm_job
from launch_safe.topology.records import Plan

_DOCTOR = "launch_safe.doctor"


def _job_began() -> float | None:
    try:
        return float(os.environ.get("SLURM_JOB_START_TIME") or control.job(os.environ)["StartTime"])
    except (control.SlurmError, KeyError, ValueError):
        return None


def _launch(specs: Specs, life: slurm_job.Life | None) -> journal.Launch:
    env, script = os.environ, specs.command.script
    if not life:
        names = (env.get(key, "") for key in ("PBS_JOBID", "LSB_JOBID"))
        return journal.Launch(script, env, aliases=list(filter(None, names)))
    aliases = [life.job, env.get("SLURM_JOB_ID", "")]
    if array := env.get("SLURM_ARRAY_JOB_ID"):
        aliases += [array, f"{array}_{env.get('SLURM_ARRAY_TASK_ID')}"]
    task = env.get("OMPI_COMM_WORLD_RANK") or env.get("PMI_RANK") or env.get("SLURM_PROCID", "")
    place = f"{life.cluster} {task}"
    return journal.Launch(script, env, life.job, place, life.requeues, aliases, _job_began)


class Steward:
    def __init__(self, specs: Specs, plan: Plan, ranks: Ranks, restarts: int) -> None:
        self._options, self._restarts, self._ranks = specs.command.options, restarts, ranks
        self._life = slurm_job.life(os.environ)
        launch = _launch(specs, self._life)
        if launch.script[0] == _DOCTOR:  # It leaves nothing behind, and is never taken up again.
            self._journal = journal.Journal(secrets.token_hex(8), None)
        else:
            self._journal = journal.open_run(launch, self._options.state_dir)
        self._first = self._journal.attempt
        self._liaison = Liaison()
        self._last_point: list[Any] | None = None
        self.identity = self._journal.run, self._first
        self.launch = asdict(journal.describe(launch, self._journal))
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
            deadline.follow(ranks.desk, stop_after and STARTED + stop_after)
        if self._options.requeue and not (self._life and self._life.batch):
            warn("--requeue needs a Slurm batch job. After a stop, run this again with --resume.")
        store = specs.meeting.store if specs.meeting else None
        self._lookout = Lookout(store, specs.part.tasks, ranks, self._options, self._journal)

    def memory(self) -> dict[str, Any]:
        history = self._journal.history
        return {
            "longest_save": history.longest_save,
            "calls": history.calls,
            "certain": self._journal.certain,
        }

    def begin_attempt(self, restart: int, liaison: Liaison) -> None:
        self._liaison, self._journal.attempt = liaison, self._first + restart
        cause = "restart" if restart else "requeue" if self._first else "start"
        self.record("attempt", cause=cause)
        if cause == "requeue":
            say(f"run {self._journal.run} goes on, as attempt {self._first}")
        self._lookout.begin_attempt(liaison)

    def conclude(self, verdict: Verdict, accounts: Sequence[Account], restart: int) -> Outcome:
        self._lookout.end_attempt()
        received = {given: account.host for account in accounts for given in account.signals}
        own = {
            g for account in accounts if account.host == self._ranks.host for g in account.signals
        }
        for given in received.keys() - own:
            self.record("signal", signal=given, host=received[given])
        told_to_end = any(name(number) in received for number in STOPPING)
        outcome = Outcome(verdict.code)
        if verdict.stopped:
            failures.report(None, accounts)
            say(f"{verdict.text}; the training is not finished")
        elif verdict.failed:
            ending = self._after_failure(verdict, restart, told_to_end)
            outlook = ending or f"restart {restart + 1} of {self._restarts}"
            self.record("failure", **explain(verdict, accounts, outlook, bool(self._liaison.lost)))
            outcome = Outcome(verdict.code, again=not ending)
        board = self._ranks.boards[0]
        self.record("end", code=verdict.code, step=board.step if board.call else None)
        if outcome.again:
            return outcome
        self._lookout.close()
        self._journal.flush()
        terminated = verdict.signal == signal.SIGTERM
        if verdict.stopped or terminated:
            terminated, history = terminated or "SIGTERM" in received, self._journal.history
            return Outcome(
                requeue.follow(verdict.code, terminated, self._options, self._life, history)
            )
        # A wrapper takes these two codes as our request for a requeue.
        ours = verdict.code in (slurm_job.ASK_STOPPED, slurm_job.ASK_TERMINATED)
        return Outcome(1) if ours and slurm_job.is_attended(os.environ) else outcome

    def _after_failure(self, verdict: Verdict, restart: int, told_to_end: bool) -> str | None:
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
