"""Decides whether a job hangs or only does slow work, and describes its ranks. Pure functions.

`check` looks at the ranks' progress at each heartbeat. When that asks for their stacks,
`diagnose` looks at those, in groups of ranks that are at the same place.
"""

from __future__ import annotations

import itertools
import math
import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from launch_safe.launcher.command import DEFAULT_HANG_WARNING
from launch_safe.launcher.graceful_stop import sigterm_timeout
from launch_safe.protocol import events
from launch_safe.protocol.attempt import AttemptResult, FailurePoint, ProcessState, RankStatus
from launch_safe.protocol.exit_codes import EXIT_HUNG, EXIT_LOST
from launch_safe.protocol.shm import LONG_PHASES, Phase
from launch_safe.util import stacks
from launch_safe.util.messages import listed
from launch_safe.util.stacks import Frame

PROGRESS, NOT_DUE = "progress", "no check is due"
# Unless the user sets a time, a job is also given this many of its longest step.
_STEPS = 5
# How long ranks wait in a collective that another has exited without, before the job is ended.
_AFTER_EXIT = 8.0
_MOST_GROUPS, _INNER_FRAMES = 4, 6
_COMM = re.compile("/torch/distributed/|/deepspeed/comm/")
# What one rank is, and what several are.
_STATES = {
    ProcessState.UNREACHABLE: ("is on an unreachable node", "are on an unreachable node"),
    ProcessState.SUSPENDED: ("is a stopped process (SIGSTOP)", "are stopped processes (SIGSTOP)"),
    ProcessState.EXITED: ("has exited", "have exited"),
    ProcessState.RUNNING: ("gives no stack: a file system or driver may hold it", "give no stack"),
}


@dataclass
class StackGroup:
    state: ProcessState
    frames: list[Frame]
    members: list[RankStatus]
    is_ahead: bool = False  # it has entered a collective that another group has not

    @property
    def phase(self) -> Phase:
        return self.members[0].phase

    @property
    def is_running(self) -> bool:
        return self.state == ProcessState.RUNNING

    @property
    def is_stalled(self) -> bool:
        return self.is_running and self.members[0].stalled

    @property
    def in_collective(self) -> bool:
        return self.is_ahead or self.is_stalled or stacks.in_collective(self.frames)

    @property
    def waits(self) -> bool:
        return self.in_collective or stacks.may_wait(self.frames)

    @property
    def is_blocked(self) -> bool:
        """Whether it waits for other ranks beyond doubt, so that it cannot be doing slow work."""
        if self.is_stalled or stacks.in_collective(self.frames):
            return not stacks.waits_for_storage(self.frames)
        return stacks.may_wait(self.frames) and (self.is_ahead or self.phase == Phase.TRAINING)

    @property
    def is_importing(self) -> bool:
        """Whether it is at its first imports, which a cold file system can drag out for minutes."""
        joined = any(each.collectives or each.has_steps for each in self.members)
        return not joined and any("importlib" in frame.file for frame in self.frames)

    @property
    def names(self) -> str:
        hosts = listed(dict.fromkeys(each.host for each in self.members), limit=4)
        numbers = listed(each.rank for each in self.members)
        return f"rank{'s' * (len(self.members) > 1)} {numbers} ({hosts})"

    @property
    def doing(self) -> str:
        several = len(self.members) > 1
        if not self.frames:
            return _STATES[self.state][several]
        if self.is_importing:
            return f"{'are' if several else 'is'} importing"
        if not self.waits:
            return f"{'are' if several else 'is'} in `{self._scripts_function}`"
        when = f" while {self.phase}" if self.phase in LONG_PHASES else ""
        return f"{'wait' if several else 'waits'} {self._wait}{when}"

    @property
    def _scripts_function(self) -> str:
        own = [frame for frame in self.frames if frame.is_scripts and frame.function != "<module>"]
        return (own or _shown(self.frames))[-1].function

    @property
    def _wait(self) -> str:
        frames = self.frames
        if stacks.waits_for_storage(frames):
            return "for a file system to answer"
        if frames[-1].is_ours:
            return "for other ranks"
        if self.is_stalled and not stacks.in_collective(frames):
            return f"for a queued collective in `{_shown(frames)[-1].function}`"
        inner = itertools.takewhile(lambda f: f.is_ours or _COMM.search(f.file), frames[::-1])
        calls = [f.function for f in inner if "wrapper" not in f.function and not f.is_ours]
        name = calls[-1] if calls else _shown(frames)[-1].function
        return f"in `{name.replace('_engine_run_', '')}`"


def _shown(frames: list[Frame]) -> list[Frame]:
    """Keep the script's own frames, the library calls that they make, and the innermost few."""
    theirs = [frame for frame in frames if not frame.is_ours] or frames
    return [
        frame
        for n, frame in enumerate(theirs)
        if frame.is_scripts or theirs[max(n - 1, 0)].is_scripts or n >= len(theirs) - _INNER_FRAMES
    ]


def group_by_stack(
    statuses: Sequence[RankStatus], found: Mapping[int, list[Frame]]
) -> list[StackGroup]:
    """Return the groups, first the one that the others are most likely waiting for."""
    by_key: dict[object, StackGroup] = {}
    live = [each.collectives for each in statuses if not each.has_exited]
    fewest = min(live, default=0)
    for each in sorted(statuses, key=lambda each: each.rank):
        frames = found.get(each.rank, []) if each.is_running else []
        frames = stacks.without_polling(frames)
        ahead = bool(frames) and each.collectives > fewest
        places = ((f.file, f.function, f.is_scripts and f.line) for f in frames)
        key = each.state, ahead, each.stalled, each.phase, *places
        by_key.setdefault(key, StackGroup(each.state, frames, [], ahead)).members.append(each)
    return sorted(by_key.values(), key=lambda g: (g.is_ahead, g.waits, len(g.members)))


def summary_line(found: Sequence[StackGroup]) -> str:
    parts = [f"{group.names} {group.doing}" for group in found[:_MOST_GROUPS]]
    rest = sum(len(group.members) for group in found[_MOST_GROUPS:])
    return "; ".join(parts + [f"{rest} more elsewhere"] * bool(rest))


def stack_lines(found: Sequence[StackGroup]) -> str:
    lines = []
    for group in found[:_MOST_GROUPS]:
        if group.frames:
            lines += [f"{group.names}:", *(f"  {frame}" for frame in _shown(group.frames))]
    return "\n".join(lines)


@dataclass(frozen=True)
class Limits:
    warning: float | None  # --hang-warning
    timeout: float | None  # --hang-timeout
    grace: float  # after SIGTERM


@dataclass(frozen=True)
class HangState:
    """What one decision leaves for the next. Progress resets it."""

    progress: tuple[tuple[int, bool], ...] = ()
    progress_at: float = 0.0
    idle: float = 0.0  # the seconds without progress, at the last check
    sigterm_at: float = 0.0  # from when the wait for a save after SIGTERM counts
    checked: float = 0.0  # those seconds when a look at the stacks was last due
    reported: float = 0.0  # and at the last report
    is_overdue: bool = False  # a hang now ends the attempt


@dataclass(frozen=True)
class Decision:
    state: HangState
    reason: str  # for the debug log
    needs_stacks: bool = False
    message: str = ""
    event: events.Hang | None = None
    result: AttemptResult | None = None  # ends the attempt


def _progress_of(statuses: Sequence[RankStatus]) -> tuple[tuple[int, bool], ...]:
    return tuple((each.progress_count, each.has_exited) for each in statuses)


def check(state: HangState, statuses: Sequence[RankStatus], limits: Limits, now: float) -> Decision:
    progress, idle = _progress_of(statuses), now - state.progress_at
    if progress != state.progress or all(each.has_exited for each in statuses):
        text = f"the job makes progress again, after {state.idle:.0f} s" if state.reported else ""
        return Decision(HangState(progress, now, sigterm_at=now), PROGRESS, message=text)
    state = replace(state, idle=idle)
    if idle >= _AFTER_EXIT and (left := left_too_early(statuses)):
        # Such a job can never continue, so it ends also without a timeout.
        text = describe_early_exit([f"rank {each.rank} ({each.host})" for each in left])
        result = AttemptResult(EXIT_LOST, text, restartable=True)
        return Decision(state, "a rank has left", result=result)
    longest = max(each.longest_step for each in statuses)
    warning = limits.warning or max(DEFAULT_HANG_WARNING, _STEPS * longest)
    timeout = limits.timeout or math.inf
    # A report is repeated at twice the time, and the timeout is checked as soon as it is up.
    report_is_due = idle >= max(state.checked + warning, 2 * state.reported)
    if not any(each.terminated for each in statuses):
        state = replace(state, sigterm_at=now)
    if now - state.sigterm_at > sigterm_timeout(limits.grace, longest):
        state = replace(state, sigterm_at=now, is_overdue=True)
    elif report_is_due or idle // timeout > state.checked // timeout:
        state = replace(state, checked=idle, is_overdue=idle >= timeout)
    else:
        return Decision(state, NOT_DUE)
    if len(statuses) == 1 and statuses[0].is_running and statuses[0].phase == Phase.RUNNING:
        return Decision(state, "one rank, outside any training")
    return Decision(state, "no progress", state.is_overdue or idle >= 2 * state.reported)


def diagnose(
    state: HangState, statuses: Sequence[RankStatus], groups: Sequence[StackGroup]
) -> Decision:
    idle, summary = state.idle, summary_line(groups)
    if _progress_of(statuses) != state.progress:
        return Decision(state, PROGRESS)
    if not is_hung(groups):
        if idle < 2 * state.reported or not (phase := _slow_phase(groups)):
            return Decision(state, "the ranks work")
        details = stack_lines(groups) if state.reported else ""
        message = f"{details}\nstill {phase} after {idle:.0f} s: {summary}"
        return Decision(replace(state, reported=idle), "slow work", message=message)
    live = [each for each in statuses if not each.has_exited]
    step = min((each.step for each in live if each.has_steps), default=None)
    when = "" if step is None else f" after step {step}"
    text = f"no progress for {idle:.0f} s{when}: {summary}"
    message = f"{stack_lines(groups)}\n{_kind_of_hang(groups)}"
    event = events.Hang(idle, step, summary)
    if not state.is_overdue:
        message = f"{message}\n{text}"
        return Decision(replace(state, reported=idle), "a hang", message=message, event=event)
    if any(each.terminated for each in statuses):
        number = signal.SIGTERM
        result = AttemptResult(128 + number, f"after SIGTERM, {text}", signal=number)
    else:
        point = FailurePoint.of(max(r.call for r in live), step, "hang")
        result = AttemptResult(EXIT_HUNG, text, restartable=True, point=point)
    state = replace(state, reported=0)
    return Decision(state, "a hang past its timeout", message=message, event=event, result=result)


def is_hung(groups: Sequence[StackGroup]) -> bool:
    """Return False for slow work, and outside Trainer's loop for ranks that are all busy."""
    return not _slow_phase(groups) and any(
        not group.is_running or group.phase == Phase.TRAINING or group.in_collective
        for group in groups
        if group.state != ProcessState.EXITED
    )


def left_too_early(statuses: Sequence[RankStatus]) -> list[RankStatus]:
    """Return the ranks that have exited before a collective that now holds up all the others.

    gloo mostly fails at once then. NCCL waits for its timeout, or for a minute between nodes.
    """
    live = [each for each in statuses if not each.has_exited]
    if not all(each.stalled and each.is_running for each in live):
        return []
    entered = max((each.collectives for each in live if each.stalled_in_world), default=0)
    return [each for each in statuses if each.has_exited and each.collectives < entered]


def describe_early_exit(names: Sequence[str]) -> str:
    return f"{listed(names)} exited with 0 before a collective that the others entered"


def _slow_phase(groups: Sequence[StackGroup]) -> str | None:
    """Return the long phase that explains the wait. None if there is none, or no rank works."""
    running = sorted((each for each in groups if each.is_running), key=lambda g: g.is_blocked)
    if all(group.is_blocked for group in running):
        return None
    phases: list[str] = [group.phase for group in running if group.phase in LONG_PHASES]
    phases += ["importing" for group in running if group.is_importing]
    return phases[0] if phases else None


def _kind_of_hang(groups: Sequence[StackGroup]) -> str:
    if not all(group.is_blocked for group in groups):
        return ""
    if len(groups) == 1 and groups[0].is_stalled:
        return "all ranks have queued a collective at the same place: a GPU or a link may be stuck"
    return "this is a deadlock: every rank waits for another"
