"""Watches the ranks of one attempt until the whole job has a verdict, then ends them."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Sequence

from launch_safe.coordination import reports
from launch_safe.launcher import signals as signal_names
from launch_safe.launcher.liaison import Liaison, Verdict
from launch_safe.launcher.processes import Processes, Spec
from launch_safe.launcher.signals import PASSED_ON, Signals
from launch_safe.messages import listed, say

_TICK = 0.25
# A rank that died of a lost connection is blamed only if no other failure shows up this soon.
_BLAME_DELAY = 5.0
# After a failure, ranks get a moment to raise errors of their own, then SIGTERM, then SIGKILL.
_TERM_AFTER, _KILL_AFTER = 1.0, 6.0
_SIGNAL_GRACE = 30.0  # torchrun's
_UNKILLABLE_AFTER = 10.0
_STUB_DEADLINE = 60.0
_FIRST_REMINDER = 300.0


def signal_grace() -> float:
    setting = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "")
    return float(setting) if setting.isdecimal() else _SIGNAL_GRACE


def failure(name: str, code: int) -> Verdict:
    if code < 0:
        return Verdict(128 - code, f"{name} was killed by {signal_names.name(-code)}", True)
    return Verdict(code, f"{name} failed with exit code {code}", True)


class Supervisor:
    def __init__(
        self, processes: Processes, liaison: Liaison, signals: Signals, host: str, inbox: str | None
    ) -> None:
        """`inbox`: the folder for the ranks' reports; None if the processes are no ranks."""
        self._processes, self._liaison, self._signals = processes, liaison, signals
        self._host, self._inbox = host, inbox
        self._start = time.monotonic()
        self._unconfirmed: dict[str, str] = {}
        self._collateral: set[str] = set()
        self._warned: set[str] = set()
        self._suspect: tuple[float, Verdict] | None = None
        self._failed = False
        self.interrupted: Verdict | None = None

    def run(self, specs: Sequence[Spec]) -> Verdict:
        self._unconfirmed = {str(spec.rank): spec.name for spec in specs} if self._inbox else {}
        try:
            self._processes.start(specs)
        except OSError as error:
            self._failed = True
            self._liaison.propose(Verdict(126, f"{self._host} cannot start the script: {error}"))
        self._watch()
        self._stop()
        self._await_others()
        self._liaison.close()
        verdict = self._liaison.verdict or self.interrupted
        assert verdict
        return verdict

    def _watch(self) -> None:
        liaison, reminder = self._liaison, _FIRST_REMINDER
        idle_since = None
        while not liaison.verdict and not self.interrupted:
            self._tick()
            if self._suspect and time.monotonic() >= self._suspect[0]:
                liaison.propose(self._suspect[1])
                self._suspect = None
            if not self._processes and not self._failed:
                if idle_since is None:
                    idle_since = time.monotonic()
                    liaison.finished()
                elif time.monotonic() - idle_since > reminder:
                    text = f"the ranks on {self._host} ended {reminder:.0f} s ago; others still run"
                    liaison.say_once(text, f"idle {reminder}")
                    reminder *= 2

    def _tick(self) -> None:
        idle = not self._processes and not self._failed and not self._liaison.verdict
        for number in self._signals.sleep(0.02 if idle and not self._liaison.lost else _TICK):
            self._on_signal(number)
        self._liaison.check_lifelines()
        ending = bool(self._liaison.verdict or self.interrupted)
        ended = self._processes.ended(keep_children=not ending)
        self._read_reports()
        for spec, code in ended:
            if not code:
                self._liaison.rank_exited(spec.rank)
                self._confirm(str(spec.rank))
                continue
            self._failed = True
            if str(spec.rank) not in self._collateral:
                self._liaison.propose(failure(spec.name, code))
            elif not self._suspect:
                self._suspect = time.monotonic() + _BLAME_DELAY, failure(spec.name, code)
        if time.monotonic() - self._start > _STUB_DEADLINE:
            for rank in list(self._unconfirmed):
                self._confirm(rank)

    def _on_signal(self, number: int) -> None:
        if number in PASSED_ON:
            # Slurm signals every process of a step, so the ranks have had it already.
            if "SLURM_STEP_ID" not in os.environ:
                self._processes.send(number, to_children=False)
        elif not self.interrupted:
            text = f"the launcher on {self._host} received {signal_names.name(number)}"
            self.interrupted = Verdict(128 + number, text, signal=number)
            self._liaison.propose(self.interrupted)
        elif number == signal.SIGINT and self.interrupted.signal == signal.SIGINT:
            self._processes.kill()  # The second Ctrl-C.

    def _read_reports(self) -> None:
        for rank, kind, text in reports.collect(self._inbox) if self._inbox else ():
            if kind == reports.STUB_RAN:
                self._unconfirmed.pop(rank, None)
            elif kind == reports.COLLATERAL:
                self._collateral.add(rank)
            elif kind.startswith(reports.GUARD_OFF):
                guard = kind[len(reports.GUARD_OFF) :]
                self._warn(f"the guard {guard} is off, since {text}", kind)

    def _confirm(self, rank: str) -> None:
        if name := self._unconfirmed.pop(rank, None):
            self._warn(
                f"{name} runs without guards. They need Python 3.9 or later, without -I, -E or "
                "-S, and the PYTHONPATH that launch-safe sets.",
                reports.STUB_RAN,
            )

    def _warn(self, text: str, topic: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._liaison.say_once(f"warning: {text}", topic)

    def _stop(self) -> None:
        verdict = self._liaison.verdict or self.interrupted
        assert verdict
        processes = self._processes
        if not verdict.signal:
            self._linger(_TERM_AFTER)
            processes.send(signal.SIGTERM)
            self._linger(_KILL_AFTER - _TERM_AFTER)
        elif verdict.signal == signal.SIGINT and processes.on_terminal:
            self._linger(_KILL_AFTER)  # The terminal has sent it to the rank as well.
            processes.send(signal.SIGTERM)
            self._linger(_KILL_AFTER)
        else:
            processes.send(verdict.signal)
            self._linger(signal_grace())
        processes.kill()
        self._linger(_UNKILLABLE_AFTER)
        if processes:
            say(f"SIGKILL does not end {listed(processes.names())}: a disk or driver is stuck")

    def _linger(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._processes and time.monotonic() < deadline:
            self._tick()

    def _await_others(self) -> None:
        """All launchers leave together, so that no scheduler ends one for another's exit code."""
        liaison = self._liaison
        liaison.stopped()
        deadline = time.monotonic() + signal_grace() + _UNKILLABLE_AFTER + _KILL_AFTER
        while not liaison.all_stopped and time.monotonic() < deadline:
            if liaison.lost:
                deadline = min(deadline, time.monotonic() + 4 * _TICK)
            self._tick()
