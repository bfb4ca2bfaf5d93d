"""On the lead: notices that the job stands still, and says where."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable, Sequence

from launch_safe.launcher.last_save import sigterm_patience
from launch_safe.launcher.liaison import Verdict
from launch_safe.launcher.settings.options import DEFAULT_HANG_WARNING, Options
from launch_safe.launcher.watch import diagnosis, failures, likeness, ranks
from launch_safe.launcher.watch.likeness import Group
from launch_safe.launcher.watch.monitor import Overview
from launch_safe.launcher.watch.ranks import Sign
from launch_safe.messages import EXIT_HUNG, EXIT_LOST, listed, say, warn

# Unless the user sets a time, a job is also given this many of its longest step.
_STEPS = 5
# How long ranks wait in a collective that another has exited without, before the job is ended.
_AFTER_EXIT = 8.0


def _beats(signs: Sequence[Sign]) -> list[tuple[int, bool]]:
    return [(sign.beats, sign.state == ranks.HAS_EXITED) for sign in signs]


class HangWatch:
    def __init__(
        self,
        overview: Overview,
        options: Options,
        propose: Callable[[Verdict], None],
        on_event: Callable[..., None],
    ) -> None:
        self._overview, self._options = overview, options
        self._propose, self._on_event = propose, on_event
        self._silent: set[str] = set()
        self._beats: list[tuple[int, bool]] = []
        self._reset()

    def _reset(self) -> None:
        self.quiet = self._checked = self._said = self._after_sigterm = 0.0

    def check(self, signs: Sequence[Sign]) -> None:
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
        if self._after_sigterm > sigterm_patience(longest):
            self._after_sigterm = 0
            self._judge(signs, True)
        elif reports or times_out:
            self._checked = self.quiet
            self._judge(signs, self.quiet >= timeout)

    def _note_silence(self, signs: Sequence[Sign]) -> None:
        silent = {sign.host for sign in signs if sign.state == ranks.IS_SILENT}
        if new := sorted(silent - self._silent):
            warn(
                f"{listed(new)} has fallen silent: its launcher is stopped, or the node is lost. "
                "If it is lost, the job ends in a minute."
            )
        self._silent = silent

    def _end_if_left(self, signs: Sequence[Sign]) -> bool:
        """End a job that can never go on, also without `--hang-timeout`."""
        if left := diagnosis.left_too_early(signs):
            names = [f"rank {sign.rank} ({sign.host})" for sign in left]
            self._propose(Verdict(EXIT_LOST, failures.left_early(names), restartable=True))
        return bool(left)

    def _judge(self, signs: Sequence[Sign], ends: bool) -> None:
        is_due = self.quiet >= 2 * self._said
        if not diagnosis.may_hang(signs) or not (is_due or ends):
            return
        groups = likeness.groups(signs, self._overview.stacks())
        if diagnosis.is_hung(groups):
            # The stacks may be those of ranks that have just got going again, or that only passed
            # through a wait.
            time.sleep(1.5 * self._overview.interval)
            groups = likeness.groups(signs, self._overview.stacks())
            signs = self._overview.look()
            if _beats(signs) != self._beats:
                return
        if diagnosis.is_hung(groups):
            self._report_hang(signs, groups, ends)
        elif is_due and (phase := diagnosis.slow_phase(groups)):
            details = likeness.details(groups) if self._said else ""
            say(f"{details}\nstill {phase} after {self.quiet:.0f} s: {likeness.headline(groups)}")
            self._said = self.quiet

    def _report_hang(self, signs: Sequence[Sign], groups: Sequence[Group], ends: bool) -> None:
        live = [sign for sign in signs if sign.state != ranks.HAS_EXITED]
        step = min((sign.step for sign in live if sign.call), default=None)
        when, headline = "" if step is None else f" after step {step}", likeness.headline(groups)
        text = f"no progress for {self.quiet:.0f} s{when}: {headline}"
        say("\n".join([likeness.details(groups), diagnosis.remark(groups), "" if ends else text]))
        self._on_event("hang", seconds=self.quiet, step=step, reason=headline)
        self._said = 0 if ends else self.quiet
        if ends and any(sign.terminated for sign in signs):
            number = signal.SIGTERM
            self._propose(Verdict(128 + number, f"after SIGTERM, {text}", signal=number))
        elif ends:
            point = None if step is None else [max(sign.call for sign in live), step, "hang"]
            self._propose(Verdict(EXIT_HUNG, text, restartable=True, point=point))
