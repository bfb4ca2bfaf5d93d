"""On the lead: looks at all ranks at intervals, for hangs, for the record and for `status`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from launch_safe.distributed.store import Store
from launch_safe.launcher.command import Options
from launch_safe.launcher.control import LocalControl
from launch_safe.launcher.monitor import heartbeat, stack_groups
from launch_safe.launcher.monitor.hangs import HangWatch
from launch_safe.launcher.monitor.heartbeat import LocalRanks
from launch_safe.protocol import attempt
from launch_safe.protocol.attempt import RankStatus
from launch_safe.protocol.shm import Phase
from launch_safe.runs import status_channel
from launch_safe.runs.identity import RunRecord
from launch_safe.util.threads import repeat

_PROGRESS_INTERVAL = 60.0
# A rank is the slowest if the others wait for this much more of their time than it does.
_CLEARLY_LESS = 0.1


def slowest(signs: Sequence[RankStatus]) -> int | None:
    """Ranks keep in step, so it is the one that waits least. None if none stands out."""
    live = sorted((s for s in signs if s.state != attempt.HAS_EXITED), key=lambda s: s.waiting)
    if broken := [sign for sign in live if sign.state != attempt.RUNS]:
        return broken[0].rank
    if len(live) > 1 and live[len(live) // 2].waiting - live[0].waiting >= _CLEARLY_LESS:
        return live[0].rank
    return None


class JobMonitor:
    def __init__(
        self, store: Store | None, tasks: int, own: LocalRanks, options: Options, journal: RunRecord
    ) -> None:
        self._overview = heartbeat.HeartbeatReceiver(store, tasks, own)
        self._options, self._journal = options, journal
        self._hangs: HangWatch | None = None
        self._liaison = LocalControl()
        self._noted = time.monotonic(), 0
        self._counter = journal.folder and status_channel.StatusServer(journal.folder)
        repeat("monitor.look", self._look, self._overview.interval)
        if counter := self._counter:  # On a thread of its own, since a disk can freeze.
            repeat("monitor.status", lambda: counter.serve(self._status), 1.0)

    def begin_attempt(self, liaison: LocalControl) -> None:
        self._liaison = liaison
        if "progress" in self._options.guards:
            record = self._journal.write
            self._hangs = HangWatch(self._overview, self._options, liaison.propose, record)

    def end_attempt(self) -> None:
        self._hangs = None

    def close(self) -> None:
        if self._counter:
            self._counter.close()

    def _look(self) -> None:
        signs, hangs = self._overview.look(), self._hangs
        if not signs or not hangs or self._liaison.verdict:
            return
        hangs.check(signs)
        first, (when, step) = signs[0], self._noted
        is_news = first.phase == Phase.TRAINING and first.step != step
        if is_news and time.monotonic() - when >= _PROGRESS_INTERVAL:
            self._noted = time.monotonic(), first.step
            self._journal.write("progress", call=first.call, step=first.step)

    def _status(self, with_stacks: bool) -> dict[str, Any]:
        signs, hangs = self._overview.signs, self._hangs
        status: dict[str, Any] = {
            "ranks": [
                {
                    **{key: getattr(sign, key) for key in ("rank", "host", "state", "phase")},
                    "step": sign.step if sign.call else None,
                }
                for sign in signs
            ],
            "slowest": slowest(signs),
            "still_for": hangs.quiet if hangs else 0,
        }
        if with_stacks:
            groups = stack_groups.group_by_stack(signs, self._overview.stacks())
            status["stacks"] = (
                f"{stack_groups.details(groups)}\n{stack_groups.headline(groups)}".strip()
            )
        return status
