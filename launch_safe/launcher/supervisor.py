"""Watches the ranks of one attempt until the whole job has a verdict, then ends them."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from launch_safe.launcher import signals
from launch_safe.launcher.control import LocalControl
from launch_safe.launcher.graceful_stop import GracefulStop, signal_grace
from launch_safe.launcher.monitor import failure_report
from launch_safe.launcher.monitor.heartbeat import LocalRanks
from launch_safe.launcher.processes import Processes, Spec
from launch_safe.launcher.signals import PASSED_ON, Signals
from launch_safe.protocol.attempt import AttemptResult, Failure, NodeReport
from launch_safe.protocol.shm import Phase
from launch_safe.util.messages import listed, say

_TICK = 0.25
# A rank that died of a lost connection is blamed only if no other failure shows up this soon.
_BLAME_DELAY = 5.0
# A rank that has raised, and has not exited this much later, is stuck on its way out.
_EXIT_PATIENCE = 3.0
# After a failure, ranks get a moment to raise errors of their own, then SIGTERM, then SIGKILL.
_TERM_AFTER, _KILL_AFTER = 1.0, 6.0
_UNKILLABLE_AFTER = 10.0
_STUB_DEADLINE = 60.0
_FIRST_REMINDER = 300.0


class Supervisor:
    def __init__(
        self,
        processes: Processes,
        liaison: LocalControl,
        signals: Signals,
        host: str,
        ranks: LocalRanks | None = None,
        on_event: Callable[..., None] = lambda *_, **__: None,
        stderr_tail: Callable[[Spec], str] = lambda _: "",
    ) -> None:
        """`ranks` is None if the processes are no ranks, or run without guards."""
        self._processes, self._liaison, self._signals = processes, liaison, signals
        self._host, self._ranks, self._on_event = host, ranks, on_event
        self._stderr_tail = stderr_tail
        self._last_save = GracefulStop(ranks.desk) if ranks else None
        self._start, self._oom_kills = time.monotonic(), failure_report.oom_kills()
        self._running: list[Spec] = []
        self._unconfirmed: dict[int, str] = {}
        self._raised_at: dict[int, float] = {}
        self._failures: dict[int, Failure] = {}
        self._warned: set[str] = set()
        self._suspect: tuple[float, Failure] | None = None
        self._failed = self._signalled_ranks = False
        self.account = NodeReport(host=host)
        self.interrupted: AttemptResult | None = None

    @property
    def _verdict(self) -> AttemptResult | None:
        return self._liaison.verdict or self.interrupted

    def run(self, specs: Sequence[Spec]) -> AttemptResult:
        """Returns when this launcher's ranks have ended."""
        self._running = list(specs)
        self._unconfirmed = {spec.rank: spec.name for spec in specs} if self._ranks else {}
        try:
            if not signals.is_ending():
                self._processes.start(specs)
        except OSError as error:
            self._failed = True
            self._liaison.propose(
                AttemptResult(126, f"{self._host} cannot start the script: {error}")
            )
        self._watch()
        verdict = self._verdict
        assert verdict
        self._stop(verdict)
        self.account.failures = [asdict(failure) for failure in self._failures.values()]
        if not verdict.failure or not verdict.failure["collateral"]:
            self.account.left_early = []
        return self._verdict or verdict

    def wait(self, done: Callable[[], object], seconds: float) -> None:
        """For the other launchers, while still answering signals."""
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            if self._liaison.lost:
                deadline = min(deadline, time.monotonic() + 4 * _TICK)
            self._tick()

    def _watch(self) -> None:
        liaison, reminder = self._liaison, _FIRST_REMINDER
        idle_since = None
        while not self._verdict:
            self._tick()
            if self._suspect and time.monotonic() >= self._suspect[0]:
                liaison.propose(AttemptResult.of(self._suspect[1]))
                self._suspect = None
            self._attend_last_save()
            if not self._processes and not self._failed:
                if idle_since is None:
                    idle_since = time.monotonic()
                    liaison.finished(self._last_save.reason if self._last_save else 0)
                elif time.monotonic() - idle_since > reminder:
                    text = f"the ranks on {self._host} ended {reminder:.0f} s ago; others still run"
                    liaison.say_once(text, f"idle {reminder}")
                    reminder *= 2

    def _attend_last_save(self) -> None:
        if not (last_save := self._last_save) or not self._processes:
            return
        if last_save.rank_got_sigterm():
            self._on_signal(signal.SIGTERM)
        if last_save.has_nobody_to_stop():
            text = "the deadline has passed, and neither a Trainer nor should_stop() is running"
            self._warn(f"{text}, so the script goes on", "unheeded")
        if last_save.is_overdue():
            self._warn(
                "the script has not ended in time after its last save, and is killed", "late"
            )
            self._processes.kill()
        elif last_save.is_not_coming():
            self._interrupt(signal.SIGTERM)

    def _tick(self) -> None:
        idle = not self._processes and (not self._failed or self._verdict)
        for number in self._signals.sleep(0.02 if idle and not self._liaison.lost else _TICK):
            self._on_signal(number)
        self._liaison.check_lifelines()
        ended = self._processes.ended(keep_children=not self._verdict)
        if self._ranks:
            self._read_reports(self._ranks)
        for spec, code in ended:
            self._running.remove(spec)
            self._on_exit(spec, code)
        now = time.monotonic()
        for spec in self._running:
            is_late = now - self._raised_at.get(spec.rank, now) > _EXIT_PATIENCE
            if spec.is_rank and is_late and not self._has_stopped(spec, 1):
                self._on_failure(spec, 1)
        if now - self._start > _STUB_DEADLINE:
            for rank in list(self._unconfirmed):
                self._confirm(rank)

    def _has_stopped(self, spec: Spec, code: int) -> bool:
        return bool(self._last_save and self._last_save.excuses(spec.rank, code))

    def _on_exit(self, spec: Spec, code: int) -> None:
        if code and not self._has_stopped(spec, code):
            self._on_failure(spec, code)
            return
        if code and spec.rank in self._raised_at:  # It has stopped, but its traceback is wanted.
            self._failures[spec.rank] = failure_report.of_exit(
                spec, code, self._host, self._ranks, False
            )
        self._liaison.rank_exited(spec.rank)
        self._confirm(spec.rank)
        if not self._verdict:
            self.account.left_early.append(spec.name)

    def _on_failure(self, spec: Spec, code: int) -> None:
        if not self._failed:
            self._liaison.rank_died()
        self._failed = True
        if not spec.is_rank and self._ranks and (raised := self._ranks.exceptions):
            # It has only started the ranks, or the script: blame the one that raised first.
            rank = min(raised, key=lambda rank: raised[rank]["collateral"])
            spec = replace(spec, rank=rank, name=f"rank {rank} ({self._host})")
        if spec.rank in self._failures:
            return
        if self._signalled_ranks and spec.rank not in self._raised_at:
            return  # We ended it.
        oom = failure_report.oom_kills() > self._oom_kills
        code = 1 if self._signalled_ranks else code
        stderr = self._stderr_tail(spec) if code == -signal.SIGABRT else ""
        failure = failure_report.of_exit(spec, code, self._host, self._ranks, oom, stderr)
        self._failures[spec.rank] = failure
        if not failure.collateral:
            self._liaison.propose(AttemptResult.of(failure))
        elif not self._suspect:
            self._suspect = time.monotonic() + _BLAME_DELAY, failure

    def _on_signal(self, number: int) -> None:
        name = signals.name(number)
        if name not in self.account.signals:
            self.account.signals.append(name)
            self._on_event("signal", signal=name, host=self._host)
        last_save = None if self._verdict and number != signal.SIGUSR1 else self._last_save
        if number in PASSED_ON:
            self._processes.send(number, to_children=False)
        if last_save and last_save.request(number):
            self._liaison.say_once(last_save.promise(number), f"promise {name}")
        elif number in PASSED_ON:
            return
        elif not self.interrupted:
            self._interrupt(number)
        elif number == signal.SIGINT and self.interrupted.signal == signal.SIGINT:
            self._processes.kill()  # The second Ctrl-C.

    def _interrupt(self, number: int) -> None:
        text = f"the launcher on {self._host} received {signals.name(number)}"
        self.interrupted = AttemptResult(128 + number, text, signal=number)
        self._liaison.propose(self.interrupted)

    def _read_reports(self, ranks: LocalRanks) -> None:
        for guard, reason in ranks.read_reports(self._on_event):
            self._warn(f"the guard {guard} is off, since {reason}", guard)
        for rank in ranks.pids:
            self._unconfirmed.pop(rank, None)
        for rank in ranks.exceptions:
            self._raised_at.setdefault(rank, time.monotonic())

    def _confirm(self, rank: int) -> None:
        if name := self._unconfirmed.pop(rank, None):
            self._warn(
                f"{name} runs without guards. They need Python 3.9 or later, without -I, -E or "
                "-S, and the PYTHONPATH that launch-safe sets.",
                "stub",
            )

    def _warn(self, text: str, topic: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._liaison.say_once(f"warning: {text}", topic)

    def _stop(self, verdict: AttemptResult) -> None:
        processes, ranks = self._processes, self._ranks
        if ranks:
            ranks.desk.control.ending = True
            if verdict.failure and verdict.failure["timed_out"]:
                self.account.signs = [vars(sign) for sign in ranks.signs()]
                self.account.stacks = list(ranks.stacks().items())
        # Our handler saves nothing from here on, and does not run in a rank that is stuck.
        held = ranks and all(own.holds_sigterm for own in ranks.boards)
        if not verdict.signal or (verdict.signal == signal.SIGTERM and held):
            self._linger(_TERM_AFTER)
            self._send(signal.SIGTERM)
            self._linger(_KILL_AFTER - _TERM_AFTER)
        elif verdict.signal == signal.SIGINT and processes.on_terminal:
            self._signalled_ranks = True
            self._linger(_KILL_AFTER)  # The terminal has sent it to the rank as well.
            self._send(signal.SIGTERM)
            self._linger(_KILL_AFTER)
        else:
            self._send(verdict.signal)
            self._linger(signal_grace())
            while processes and ranks and any(b.phase == Phase.SAVING for b in ranks.boards):
                self._linger(_TICK)  # The script's own handler has begun a save.
        processes.kill()
        self._linger(_UNKILLABLE_AFTER)
        if processes:
            say(f"SIGKILL does not end {listed(processes.names())}: a disk or driver is stuck")

    def _send(self, number: int) -> None:
        self._signalled_ranks = True
        self._processes.send(number)
        self._processes.send(signal.SIGCONT)  # A stopped process takes no other signal.

    def _linger(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._processes and time.monotonic() < deadline:
            self._tick()
