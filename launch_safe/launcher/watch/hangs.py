"""On the lead: notices that the job stands still, and says where."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from launch_safe.coordination import board
from launch_safe.launcher.liaison import Verdict
from launch_safe.launcher.settings.options import DEFAULT_HANG_WARNING, Options
from launch_safe.launcher.watch import likeness, ranks
from launch_safe.launcher.watch.monitor import Overview
from launch_safe.launcher.watch.ranks import Sign
from launch_safe.messages import EXIT_HUNG, listed, say, warn

# Unless the user sets a time, a job is also given this many of its longest step.
_STEPS = 5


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
        self.quiet = self._checked = self._said = 0.0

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
        longest = max(sign.longest_step for sign in signs)
        warning = self._options.hang_warning or max(DEFAULT_HANG_WARNING, _STEPS * longest)
        timeout = self._options.hang_timeout or math.inf
        # A report is repeated at twice the time, and the timeout is checked as soon as it is up.
        reports = self.quiet >= max(self._checked + warning, 2 * self._said)
        times_out = self.quiet // timeout > self._checked // timeout
        if reports or times_out:
            self._checked = self.quiet
            self._judge(signs, self.quiet >= timeout)

    def _note_silence(self, signs: Sequence[Sign]) -> None:
        silent = {sign.host for sign in signs if sign.state == ranks.IS_SILENT}
        if new := sorted(silent - self._silent):
            warn(f"{listed(new)} has fallen silent. If the node is lost, the job ends in a minute.")
        self._silent = silent

    def _judge(self, signs: Sequence[Sign], ends: bool) -> None:
        broken = any(sign.state in (ranks.IS_STOPPED, ranks.IS_SILENT) for sign in signs)
        live = [sign for sign in signs if sign.state != ranks.HAS_EXITED]
        slow = [sign.phase for sign in live if sign.phase in board.LONG_PHASES and not broken]
        trains = any(sign.phase == board.TRAINING for sign in live)
        is_due = self.quiet >= 2 * self._said
        if not (broken or slow or trains or len(signs) > 1) or not (is_due or (ends and not slow)):
            return
        groups = likeness.groups(signs, self._overview.stacks())
        if not (broken or slow or trains or any(group.in_collective for group in groups)):
            return  # A script at work on something of its own.
        slow += ["importing" for group in groups if group.is_importing and not broken]
        if slow and not is_due:
            return
        if not slow:  # The stacks may be those of ranks that have just got going again.
            time.sleep(1.5 * self._overview.interval)
            if _beats(self._overview.look()) != self._beats:
                return
        headline, repeated = likeness.headline(groups), bool(self._said)
        self._said = self.quiet
        lines = [likeness.details(groups)] if repeated or not slow else []
        if slow:
            odd = groups[0].members[0].phase  # The others may already wait in the next one.
            phase = odd if odd in slow else slow[0]
            say("\n".join([*lines, f"still {phase} after {self.quiet:.0f} s: {headline}"]))
            return
        step = min((sign.step for sign in live if sign.call), default=None)
        when = "" if step is None else f" after step {step}"
        text = f"no progress for {self.quiet:.0f} s{when}: {headline}"
        say("\n".join([*lines, *([] if ends else [text])]))
        self._on_event("hang", seconds=self.quiet, step=step, reason=headline)
        if ends:
            self._said = 0
            point = None if step is None else [max(sign.call for sign in live), step, "hang"]
            self._propose(Verdict(EXIT_HUNG, text, restartable=True, point=point))
