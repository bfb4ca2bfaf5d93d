"""What the lead alone does for a run: it keeps the record, and decides what follows an attempt."""

from __future__ import annotations

import os
import secrets
import signal
import time
from collections.abc import Sequence
from typing import Any

from launch_safe import __version__
from launch_safe.coordination.stacks import Frame
from launch_safe.launcher import deadline
from launch_safe.launcher.liaison import Liaison, Outcome, Verdict
from launch_safe.launcher.signals import STARTED, STOPPING, name
from launch_safe.launcher.specs import Specs
from launch_safe.launcher.watch import failures, likeness
from launch_safe.launcher.watch.failures import Account, Failure
from launch_safe.launcher.watch.lookout import Lookout
from launch_safe.launcher.watch.ranks import Ranks, Sign
from launch_safe.messages import EXIT_STOPPED, counted, say, warn
from launch_safe.runs import journal
from launch_safe.submit import control, slurm_job
from launch_safe.topology.records import Plan

# A job that has saved nothing new in this many launches in a row is not requeued.
_MOST_IDLE_LAUNCHES = 2
_DOCTOR = "launch_safe.doctor"
_LOG_DELAY = 0.5  # A requeue ends the batch script's `tee` too.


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
            self._explain(verdict, accounts, ending or f"restart {restart + 1} of {self._restarts}")
            outcome = Outcome(verdict.code, again=not ending)
        board = self._ranks.boards[0]
        self.record("end", code=verdict.code, step=board.step if board.call else None)
        if outcome.again:
            return outcome
        self._lookout.close()
        self._journal.flush()
        terminated = verdict.signal == signal.SIGTERM
        if verdict.stopped or terminated:
            return Outcome(self._requeue(verdict.code, terminated or "SIGTERM" in received))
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

    def _explain(self, verdict: Verdict, accounts: Sequence[Account], ending: str) -> None:
        first = Failure(**verdict.failure) if verdict.failure else None
        failures.report(first, accounts)
        if first and first.timed_out:
            self._show_stragglers(accounts)
        if not self._liaison.lost or first:  # A loss is told at once.
            say(f"{verdict.text}{first.when if first else ''}; {ending}")
        facts = ("rank", "host", "step", "type", "place")  # A message could hold a secret.
        known = {key: getattr(first, key) for key in facts} if first else {}
        self.record("failure", reason=verdict.text, code=verdict.code, **known)

    def _show_stragglers(self, accounts: Sequence[Account]) -> None:
        """The rank that a collective timed out on is one that has not failed."""
        failed = {data["rank"] for account in accounts for data in account.failures}
        signs = [Sign(**data) for account in accounts for data in account.signs]
        found = {r: [Frame(*f) for f in frames] for a in accounts for r, frames in a.stacks}
        if groups := likeness.groups([sign for sign in signs if sign.rank not in failed], found):
            say(f"{likeness.details(groups)}\nit timed out while {likeness.headline(groups)}")

    def _advice(self) -> str:
        commit = self._journal.history.last_commit
        if not commit or not commit.get("call"):
            return "to go on, run the script again and have it load what it saved"
        folder = os.path.dirname(commit["path"])
        return f"to go on, run it again with --resume and the output folder {folder}"

    def _requeue(self, code: int, terminated: bool) -> int:
        """Returns the launchers' exit code."""
        options, life = self._options, self._life
        if not (options.requeue and life and life.batch):
            if code == EXIT_STOPPED:
                say(self._advice())
        elif life.requeues >= options.max_requeues:
            say(f"not requeued: --max-requeues is {options.max_requeues}\n{self._advice()}")
        elif self._journal.history.idle_launches >= _MOST_IDLE_LAUNCHES:
            say(
                f"not requeued: the last {_MOST_IDLE_LAUNCHES} launches saved no new step. Give "
                "the job more time, or check that it finds its checkpoints."
            )
        elif slurm_job.is_attended(os.environ):
            return slurm_job.ASK_TERMINATED if terminated else slurm_job.ASK_STOPPED
        else:
            time.sleep(_LOG_DELAY)
            slurm_job.requeue(os.environ, terminated)
        return code
