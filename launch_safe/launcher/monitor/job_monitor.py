"""Watches all ranks from the lead: for hangs, for the run's record and for `launch-safe status`."""

from __future__ import annotations

import time
from collections.abc import Sequence

from launch_safe.launcher.command import Options
from launch_safe.launcher.control import LocalControl
from launch_safe.launcher.graceful_stop import signal_grace
from launch_safe.launcher.monitor import hangs
from launch_safe.launcher.monitor.heartbeat import HeartbeatReceiver
from launch_safe.protocol import events
from launch_safe.protocol.attempt import JobStatus, ProcessState, RankStatus, StatusRow
from launch_safe.protocol.shm import Phase
from launch_safe.runs.identity import RunRecord
from launch_safe.runs.status_channel import StatusServer
from launch_safe.util.log import debug
from launch_safe.util.messages import listed, say, warn

_PROGRESS_INTERVAL = 60.0
# A rank is the slowest if the others wait for this much more of their time than it does.
_CLEARLY_LESS = 0.1


class JobMonitor:
    def __init__(self, receiver: HeartbeatReceiver, options: Options, record: RunRecord) -> None:
        self._receiver, self._options, self._record = receiver, options, record
        self._watch: _HangWatch | None = None
        self._recorded_at, self._recorded_step = time.monotonic(), 0
        self.status_server = StatusServer(record.folder, self._status) if record.folder else None

    def begin_attempt(self, control: LocalControl) -> None:
        options = self._options
        if "progress" in options.guards:
            limits = hangs.Limits(options.hang_warning, options.hang_timeout, signal_grace())
            self._watch = _HangWatch(self._receiver, limits, control, self._record)

    def end_attempt(self) -> None:
        self._watch = None

    def close(self) -> None:
        if self.status_server:
            self.status_server.close()

    def check(self) -> None:
        """Read the heartbeats, and act on them. Called once per interval."""
        statuses, watch = self._receiver.receive(), self._watch
        if not statuses or not watch or watch.control.result:
            return
        watch.check(statuses)
        first = statuses[0]
        is_new = first.phase == Phase.TRAINING and first.step != self._recorded_step
        if is_new and time.monotonic() - self._recorded_at >= _PROGRESS_INTERVAL:
            self._recorded_at, self._recorded_step = time.monotonic(), first.step
            self._record.write(events.Progress(first.call, first.step))

    def _status(self, with_stacks: bool) -> JobStatus:
        statuses, watch, stacks = self._receiver.statuses, self._watch, None
        if with_stacks:
            groups = hangs.group_by_stack(statuses, self._receiver.stacks())
            stacks = f"{hangs.stack_lines(groups)}\n{hangs.summary_line(groups)}".strip()
        rows = tuple(
            StatusRow(
                each.rank, each.host, each.state, each.phase, each.step if each.call else None
            )
            for each in statuses
        )
        return JobStatus(rows, slowest(statuses), watch.state.idle if watch else 0, stacks)


class _HangWatch:
    """Carries out the decisions of `hangs`, for one attempt."""

    def __init__(
        self,
        receiver: HeartbeatReceiver,
        limits: hangs.Limits,
        control: LocalControl,
        record: RunRecord,
    ) -> None:
        self._receiver, self._limits, self.control, self._record = receiver, limits, control, record
        self.state = hangs.HangState()
        self._now = 0.0  # It moves with each check, so a suspended job is not taken to hang.
        self._unreachable: set[str] = set()

    def check(self, statuses: Sequence[RankStatus]) -> None:
        receiver = self._receiver
        unreachable = {each.host for each in statuses if each.state == ProcessState.UNREACHABLE}
        if new := sorted(unreachable - self._unreachable):
            warn(
                f"{listed(new)} is unreachable: its launcher is stopped, or the node is lost. "
                "If it is lost, the job ends in a minute."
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


def slowest(statuses: Sequence[RankStatus]) -> int | None:
    """Return the rank that waits least, since ranks keep in step. None if none stands out."""
    live = sorted((each for each in statuses if not each.has_exited), key=lambda r: r.waiting)
    if broken := [each for each in live if not each.is_running]:
        return broken[0].rank
    if len(live) > 1 and live[len(live) // 2].waiting - live[0].waiting >= _CLEARLY_LESS:
        return live[0].rank
    return None
