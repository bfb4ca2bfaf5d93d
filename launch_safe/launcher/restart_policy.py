"""Decides what follows an attempt: a restart, a requeue or the exit. Pure functions."""

from __future__ import annotations

import enum
import os
import signal
from dataclasses import dataclass

from launch_safe.cluster.base import JobInfo
from launch_safe.launcher.command import Options
from launch_safe.protocol import exit_codes
from launch_safe.protocol.attempt import AttemptResult, FailurePoint
from launch_safe.runs.history import History
from launch_safe.util.messages import counted

# A job that has saved nothing new in this many launches in a row is not requeued.
_MOST_IDLE_LAUNCHES = 2
_REQUEUE_CODES = (exit_codes.REQUEUE_STOPPED, exit_codes.REQUEUE_TERMINATED)


class Action(enum.Enum):
    EXIT = "exit"
    RESTART = "restart"
    MOVE = "move"  # exit, so that the wrapper restarts with a spare in a bad node's place
    REQUEUE = "requeue"  # ask the scheduler, and then exit


@dataclass(frozen=True)
class Decision:
    action: Action
    code: int
    reason: str  # for the debug log
    message: str = ""  # for the user


@dataclass(frozen=True)
class AttemptEnd:
    """What the lead knows when an attempt is over."""

    result: AttemptResult
    restart: int = 0  # how many restarts this launch has had
    max_restarts: int = 0
    previous_point: FailurePoint | None = None  # where the attempt before it failed
    all_exited: bool = True
    launcher_lost: bool = False
    ending_signals: frozenset[int] = frozenset()  # that any launcher has received
    scope: str = "job"  # what a lost launcher ends
    can_move: bool = False  # a node is bad, and the wrapper has a spare
    for_good: bool = False  # `launch-safe stop` has been accepted

    @property
    def terminated(self) -> bool:
        return signal.SIGTERM in (self.result.signal, *self.ending_signals)


def decide_restart(end: AttemptEnd) -> Decision:
    """Decide whether a failed attempt is restarted. The message ends the failure's report."""
    result, left = end.result, end.max_restarts - end.restart
    obstacles = {
        "not restartable": not result.restartable,
        "a launcher is lost": end.launcher_lost,
        "ranks still run": not end.all_exited,
        "told to end": bool(end.ending_signals) or end.for_good,
        "no restarts left": left <= 0,
    }
    if reason := next(filter(obstacles.get, obstacles), None):
        scope = end.scope if end.launcher_lost or not end.all_exited else "job"
        return Decision(Action.EXIT, result.code, reason, f"the {scope} has ended")
    text = f"restart {end.restart + 1} of {end.max_restarts}"
    if end.can_move:
        return Decision(Action.MOVE, result.code, "a node is bad", text)
    if result.point and result.point == end.previous_point:
        unused = counted(left, "restart")
        text = f"it failed at the same step before, so the job ends with {unused} unused"
        return Decision(Action.EXIT, result.code, "the failure repeats", text)
    return Decision(Action.RESTART, result.code, "restarts left", text)


def decide_requeue(
    end: AttemptEnd, history: History, options: Options, job: JobInfo | None, supervised: bool
) -> Decision:
    """Decide how a launch ends. `supervised`: a wrapper requeues the job, on our exit code."""
    code = end.result.code
    if not end.result.stopped and end.result.signal != signal.SIGTERM:
        is_ambiguous = supervised and code in _REQUEUE_CODES  # It is the script's own.
        return Decision(Action.EXIT, 1 if is_ambiguous else code, "the job was not stopped")
    if end.for_good:  # The ranks may have stopped for the deadline or a SIGTERM all the same.
        text = _resume_advice(history) if history.resumable else ""
        return Decision(Action.EXIT, exit_codes.EXIT_ORDERED, "stopped for good", text)
    if not history.resumable:  # The ranks have said why.
        text = "not requeued: no later attempt could resume from this stop"
        return Decision(Action.EXIT, code, "not resumable", text if options.requeue else "")
    if not (options.requeue and job and job.batch):
        text = _resume_advice(history) if code == exit_codes.EXIT_STOPPED else ""
        return Decision(Action.EXIT, code, "requeues are off", text)
    if job.requeues >= options.max_requeues:
        text = f"not requeued: --max-requeues is {options.max_requeues}\n{_resume_advice(history)}"
        return Decision(Action.EXIT, code, "no requeues left", text)
    if history.idle_launches >= _MOST_IDLE_LAUNCHES:
        text = (
            f"not requeued: the last {_MOST_IDLE_LAUNCHES} launches saved no new step. Give "
            "the job more time, or check that it finds its checkpoints."
        )
        return Decision(Action.EXIT, code, "no progress", text)
    if supervised:
        code = exit_codes.REQUEUE_TERMINATED if end.terminated else exit_codes.REQUEUE_STOPPED
        return Decision(Action.EXIT, code, "the wrapper requeues")
    return Decision(Action.REQUEUE, code, "requeues left")


def no_requeue_after_loss(history: History, options: Options, job: JobInfo | None) -> str | None:
    """Return why the wrapper must not requeue the job if a launcher or a node is lost now."""
    if not (job and job.batch):
        return "it is no batch job"
    if not options.requeue:
        return "--requeue is off"
    if job.requeues >= options.max_requeues:
        return f"--max-requeues is {options.max_requeues}"
    if history.idle_launches >= _MOST_IDLE_LAUNCHES:
        return f"the last {_MOST_IDLE_LAUNCHES} launches saved no new step"
    return None


def _resume_advice(history: History) -> str:
    commit = history.last_commit
    if commit and commit in history.loop_commits:
        return (
            f"to resume, have the script load {commit.path}. --resume does that through its "
            "--resume_from_checkpoint, or through the option that you name in --resume-args"
        )
    if not commit or not commit.call:
        return "to resume, run the script again and have it load what it saved"
    folder = os.path.dirname(commit.path)
    return f"to resume, run it again with --resume and the output folder {folder}"
