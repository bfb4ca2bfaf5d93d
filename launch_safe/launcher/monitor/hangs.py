"""On the lead: notices that the job stands still, and says where.

Tells slow work from a hang, in a job that has made no progress for a while. Pure functions.
"""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable, Sequence

from launch_safe.launcher.command import DEFAULT_HANG_WARNING, Options
from launch_safe.launcher.graceful_stop import sigterm_timeout
from launch_safe.launcher.monitor import failure_report, stack_groups
from launch_safe.launcher.monitor.heartbeat import HeartbeatReceiver
from launch_safe.launcher.monitor.stack_groups import StackGroup
from launch_safe.protocol import attempt, shm
from launch_safe.protocol.attempt import AttemptResult, RankStatus
from launch_safe.protocol.exit_codes import EXIT_HUNG, EXIT_LOST
from launch_safe.protocol.shm import Phase
from launch_safe.util.messages import listed, say, warn

# Unless the user sets a time, a job is also given this many of its longest step.
_STEPS = 5
# How long ranks wait in a collective that another has exited without, before the job is ended.
_AFTER_EXIT = 8.0


def _beats(signs: Sequence[RankStatus]) -> list[tuple[int, bool]]:
    return [(sign.beats, sign.state == attempt.HAS_EXITED) for sign in signs]


class HangWatch:
    def __init__(
        self,
        overview: HeartbeatReceiver,
        options: Options,
        propose: Callable[[AttemptResult], None],
        on_event: Callable[..., None],
    ) -> None:
        self._overview, self._options = overview, options
        self._propose, self._on_event = propose, on_event
        self._silent: set[str] = set()
        self._beats: list[tuple[int, bool]] = []
        self._reset()

    def _reset(self) -> None:
        self.quiet = self._checked = self._said = self._after_sigterm = 0.0

    def check(self, signs: Sequence[RankStatus]) -> None:
        """Call it once per interval."""
        self._note_silence(signs)
        beats = _beats(signs)
        if beats != self._beats or all(exited for _, exited in beats):
            if self._said:
                say(f"the job moves again, after {self.quiet:.0f} s")
            self._beats = beats
            self._reset()
            return
        self.quiet += self._overview.interval
        if self.quiet >= _AFTER_EXIT and self._end_if_left(signs):
            return
        longest = max(sign.longest_step for sign in signs)
        warning = self._options.hang_warning or max(DEFAULT_HANG_WARNING, _STEPS * longest)
        timeout = self._options.hang_timeout or math.inf
        # A report is repeated at twice the time, and the timeout is checked as soon as it is up.
        reports = self.quiet >= max(self._checked + warning, 2 * self._said)
        times_out = self.quiet // timeout > self._checked // timeout
        self._after_sigterm += self._overview.interval * any(sign.terminated for sign in signs)
        if self._after_sigterm > sigterm_timeout(longest):
            self._after_sigterm = 0
            self._judge(signs, True)
        elif reports or times_out:
            self._checked = self.quiet
            self._judge(signs, self.quiet >= timeout)

    def _note_silence(self, signs: Sequence[RankStatus]) -> None:
        silent = {sign.host for sign in signs if sign.state == attempt.IS_SILENT}
        if new := sorted(silent - self._silent):
            warn(
                f"{listed(new)} has fallen silent: its launcher is stopped, or the node is lost. "
                "If it is lost, the job ends in a minute."
            )
        self._silent = silent

    def _end_if_left(self, signs: Sequence[RankStatus]) -> bool:
        """End a job that can never go on, also without `--hang-timeout`."""
        if left := left_too_early(signs):
            names = [f"rank {sign.rank} ({sign.host})" for sign in left]
            self._propose(
                AttemptResult(EXIT_LOST, failure_report.left_early(names), restartable=True)
            )
        return bool(left)

    def _judge(self, signs: Sequence[RankStatus], ends: bool) -> None:
        is_due = self.quiet >= 2 * self._said
        if not may_hang(signs) or not (is_due or ends):
            return
        groups = stack_groups.group_by_stack(signs, self._overview.stacks())
        if is_hung(groups):
            # The stacks may be those of ranks that have just got going again, or that only passed
            # through a wait.
            time.sleep(1.5 * self._overview.interval)
            groups = stack_groups.group_by_stack(signs, self._overview.stacks())
            signs = self._overview.look()
            if _beats(signs) != self._beats:
                return
        if is_hung(groups):
            self._report_hang(signs, groups, ends)
        elif is_due and (phase := slow_phase(groups)):
            details = stack_groups.details(groups) if self._said else ""
            headline = stack_groups.headline(groups)
            say(f"{details}\nstill {phase} after {self.quiet:.0f} s: {headline}")
            self._said = self.quiet

    def _report_hang(
        self, signs: Sequence[RankStatus], groups: Sequence[StackGroup], ends: bool
    ) -> None:
        live = [sign for sign in signs if sign.state != attempt.HAS_EXITED]
        step = min((sign.step for sign in live if sign.call), default=None)
        when, headline = (
            "" if step is None else f" after step {step}",
            stack_groups.headline(groups),
        )
        text = f"no progress for {self.quiet:.0f} s{when}: {headline}"
        say("\n".join([stack_groups.details(groups), remark(groups), "" if ends else text]))
        self._on_event("hang", seconds=self.quiet, step=step, reason=headline)
        self._said = 0 if ends else self.quiet
        if ends and any(sign.terminated for sign in signs):
            number = signal.SIGTERM
            self._propose(AttemptResult(128 + number, f"after SIGTERM, {text}", signal=number))
        elif ends:
            point = None if step is None else [max(sign.call for sign in live), step, "hang"]
            self._propose(AttemptResult(EXIT_HUNG, text, restartable=True, point=point))


def _running(groups: Sequence[StackGroup]) -> list[StackGroup]:
    return [group for group in groups if group.state == attempt.RUNS]


def slow_phase(groups: Sequence[StackGroup]) -> str | None:
    """Return the long phase that explains the wait. None if there is none, or no rank works."""
    running = sorted(_running(groups), key=lambda group: group.is_blocked)
    if all(group.is_blocked for group in running):
        return None
    phases = [group.phase for group in running if group.phase in shm.LONG_PHASES]
    phases += ["importing" for group in running if group.is_importing]
    return phases[0] if phases else None


def may_hang(signs: Sequence[RankStatus]) -> bool:
    """Return whether the ranks' stacks are worth a look."""
    return len(signs) > 1 or any(s.phase != Phase.RUNNING or s.state != attempt.RUNS for s in signs)


def is_hung(groups: Sequence[StackGroup]) -> bool:
    """Outside Trainer's loop, ranks that are all at work on something of their own are not."""
    return not slow_phase(groups) and any(
        group.state != attempt.RUNS or group.phase == Phase.TRAINING or group.in_collective
        for group in groups
        if group.state != attempt.HAS_EXITED
    )


def remark(groups: Sequence[StackGroup]) -> str:
    """Return a line on the kind of hang, or nothing."""
    if not all(group.is_blocked for group in groups):
        return ""
    if len(groups) == 1 and groups[0].is_stalled:
        return "all ranks have queued a collective at the same place: a GPU or a link may be stuck"
    return "this is a deadlock: every rank waits for another"


def left_too_early(signs: Sequence[RankStatus]) -> list[RankStatus]:
    """Return the ranks that have exited before a collective that now holds up all the others.

    gloo mostly fails at once then. NCCL waits for its timeout, or for a minute between nodes.
    """
    live = [sign for sign in signs if sign.state != attempt.HAS_EXITED]
    if not all(sign.stalled and sign.state == attempt.RUNS for sign in live):
        return []
    entered = max((sign.collectives for sign in live if sign.stalled_in_world), default=0)
    return [s for s in signs if s.state == attempt.HAS_EXITED and s.collectives < entered]
