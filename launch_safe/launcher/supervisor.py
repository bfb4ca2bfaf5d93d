"""Watches the ranks of one attempt until the whole job has a result, then ends them."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from launch_safe.launcher import signals
from launch_safe.launcher.control import LocalControl
from launch_safe.launcher.ctrl_c import CtrlC
from launch_safe.launcher.graceful_stop import Action, GracefulStop, signal_grace
from launch_safe.launcher.monitor import failure_report
from launch_safe.launcher.monitor.heartbeat import LocalRanks, Recorder
from launch_safe.launcher.processes import Processes, Spec
from launch_safe.launcher.save_writer import SaveWriter
from launch_safe.protocol import events
from launch_safe.protocol.attempt import AttemptResult, Failure, NodeReport, StackDump
from launch_safe.protocol.shm import Phase
from launch_safe.util import cgroup
from launch_safe.util.log import debug
from launch_safe.util.messages import listed, say

_TICK = 0.25
# A rank that died of a lost connection is blamed only if no other failure shows up this soon.
_BLAME_DELAY = 5.0
# A rank that has raised, and has not exited this much later, is stuck on its way out.
_EXIT_TIMEOUT = 3.0
# After a failure, ranks get a moment to raise errors of their own, then SIGTERM, then SIGKILL.
_TERM_AFTER, _KILL_AFTER = 1.0, 6.0
_UNKILLABLE_AFTER = 10.0
_STUB_TIMEOUT = 60.0
_FIRST_REMINDER, _FIRST_WRITER_REMINDER = 300.0, 5.0


class Supervisor:
    def __init__(
        self,
        processes: Processes,
        control: LocalControl,
        host: str,
        ranks: LocalRanks | None = None,
        record: Recorder = lambda *_: None,
        stderr_tail: Callable[[Spec], str] = lambda _: "",
        writer: SaveWriter | None = None,
        ctrl_c: CtrlC | None = None,
    ) -> None:
        """`ranks` is None if the processes are no ranks, or run without guards."""
        self._processes, self._control = processes, control
        self._host, self._ranks, self._record, self._stderr_tail = host, ranks, record, stderr_tail
        self._writer, self._writer_died = writer or SaveWriter(False), False
        self._stop, self._ctrl_c = GracefulStop(ranks.shared) if ranks else None, ctrl_c
        self._start, self._oom_kills = time.monotonic(), cgroup.oom_kills()
        self._stub_unseen: dict[int, str] = {}  # the names of ranks, by their numbers
        self._raised_at: dict[int, float] = {}
        self._failures: dict[int, Failure] = {}
        self._warned: set[str] = set()
        self._collateral: tuple[float, Failure] | None = None  # with the time at which to blame it
        self._failed = self._signalled_ranks = False
        self.report = NodeReport(host)
        self.interrupted: AttemptResult | None = None

    @property
    def _result(self) -> AttemptResult | None:
        return self._control.result or self.interrupted

    def run(self, specs: Sequence[Spec]) -> AttemptResult:
        """Start the processes, and return when they have ended."""
        self._stub_unseen = {spec.rank: spec.name for spec in specs} if self._ranks else {}
        try:
            if not signals.ending():
                self._processes.start(specs)
        except OSError as error:
            self._failed = True
            text = f"{self._host} cannot start the script: {error}"
            self._control.propose(AttemptResult(126, text))
        result = self._await_result()
        debug("the attempt ends with code %d: %s", result.code, result.text or "finished")
        first = result.failure
        if ranks := self._ranks:
            ranks.shared.control.ending = True
            if first and first.error.timed_out:
                statuses, dump = tuple(ranks.statuses()), StackDump.of(ranks.stacks())
                self.report = replace(self.report, statuses=statuses, dump=dump)
        self._end_processes(result)
        self._await_writer()
        left_early = self.report.left_early if first and first.error.collateral else ()
        failures = tuple(self._failures.values())
        self.report = replace(self.report, failures=failures, left_early=left_early)
        return self._result or result

    def wait(self, done: Callable[[], object], seconds: float) -> None:
        """Wait for the other launchers, while still answering signals."""
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            if self._control.lost:
                deadline = min(deadline, time.monotonic() + 4 * _TICK)
            self._tick()

    def _await_result(self) -> AttemptResult:
        control, reminder, idle_since = self._control, _FIRST_REMINDER, None
        while not (result := self._result):
            self._tick()
            if self._collateral and time.monotonic() >= self._collateral[0]:
                control.propose(AttemptResult.of(self._collateral[1]))
                self._collateral = None
            if self._ctrl_c and not self._result and self._ctrl_c.save_has_ended():
                self._interrupt(signal.SIGINT)
            if self._stop:
                action = self._stop.next_action()
                if action == Action.END_OTHERS:
                    control.propose(AttemptResult.of_stop(self._stop.reason))
                elif self._processes.running:
                    self._act_on_stop(action)
            if not self._processes.running and not self._failed and self._last_save_is_committed():
                if idle_since is None:
                    idle_since = time.monotonic()
                    control.finished(self._stop.reason if self._stop else None)
                elif time.monotonic() - idle_since > reminder:
                    text = f"the ranks on {self._host} ended {reminder:.0f} s ago; others still run"
                    control.say(text, f"idle {reminder}")
                    reminder *= 2
        return result

    def _last_save_is_committed(self) -> bool:
        """Fail the attempt for a background save whose error came too late for the script."""
        self._await_writer()
        if self._ranks and any(state.uncommitted for state in self._ranks.states):
            self._failed = True
            text = f"the last save on {self._host} was not committed"
            self._control.propose(AttemptResult(1, text, restartable=True))
        return not self._failed

    def _await_writer(self) -> None:
        """Let a background save end, unless it no longer can. Called when no rank runs."""
        writer, control, began = self._writer, self._control, time.monotonic()
        writer.finish()
        reminder = _FIRST_WRITER_REMINDER
        while writer.is_running and not (control.lost or control.decision):
            self._tick()
            if time.monotonic() - began > reminder:
                text = f"waiting for the last save to be committed, after {reminder:.0f} s"
                control.say(text, f"writer {reminder}")
                reminder *= 4
        writer.kill()
        if self._ranks:
            self._read_reports(self._ranks)

    def _act_on_stop(self, action: Action) -> None:
        if action == Action.PASS_ON_SIGTERM:
            self._on_signal(signal.SIGTERM)
        elif action == Action.INTERRUPT:
            self._interrupt(signal.SIGTERM)
        elif action == Action.WARN:
            text = "the deadline has passed, and no training runs that can be stopped and resumed"
            self._warn(f"{text}, so the script continues", "deadline")
        elif action == Action.KILL:
            text = "the script has not ended in time after its last save, and is killed"
            self._warn(text, "late")
            self._processes.kill()

    def _tick(self, hurried: bool = False) -> None:
        """Sleep for a moment, and handle the signals, reports and exits of that time."""
        idle = not self._processes.running and (not self._failed or self._result)
        for number in signals.sleep(
            0.02 if hurried or (idle and not self._control.lost) else _TICK
        ):
            self._on_signal(number)
        self._control.check_liveness()
        self._writer.start_if_asked()
        if self._writer.has_died and not self._writer_died:
            self._writer_died = True
            self._control.writer_died(self._host)
        ended = self._processes.ended(keep_children=not self._result)
        if self._ranks:
            self._read_reports(self._ranks)
        for spec, code in ended:
            self._on_exit(spec, code)
        now = time.monotonic()
        for spec in self._processes.running:
            is_late = now - self._raised_at.get(spec.rank, now) > _EXIT_TIMEOUT
            if spec.is_rank and is_late and not self._exit_is_clean(spec, 1):
                self._on_failure(spec, 1)
        if now - self._start > _STUB_TIMEOUT:
            for rank in list(self._stub_unseen):
                self._check_stub(rank)

    def _read_reports(self, ranks: LocalRanks) -> None:
        for guard, reason in ranks.read_reports(self._record):
            self._warn(f"the guard {guard} is off, since {reason}", guard)
        for rank in ranks.pids:
            self._stub_unseen.pop(rank, None)
        for rank in ranks.exceptions:
            self._raised_at.setdefault(rank, time.monotonic())

    def _exit_is_clean(self, spec: Spec, code: int) -> bool:
        return not code or bool(self._stop and self._stop.exit_is_clean(spec.rank, code))

    def _on_exit(self, spec: Spec, code: int) -> None:
        debug("%s has exited with %d", spec.name, code)
        if not self._exit_is_clean(spec, code):
            self._on_failure(spec, code)
            return
        if code and spec.rank in self._raised_at:  # It has stopped, but its traceback is wanted.
            self._failures[spec.rank] = failure_report.of_exit(spec, code, self._host, self._ranks)
        self._control.rank_exited(spec.rank)
        self._check_stub(spec.rank)
        if not self._result:
            self.report = replace(self.report, left_early=(*self.report.left_early, spec.name))

    def _on_failure(self, spec: Spec, code: int) -> None:
        if not self._failed:
            self._control.rank_died()
        self._failed = True
        if not spec.is_rank and self._ranks and (raised := self._ranks.exceptions):
            # It has only started the ranks, or the script: blame the one that raised first.
            rank = min(raised, key=lambda rank: raised[rank].collateral)
            spec = replace(spec, rank=rank, name=f"rank {rank} ({self._host})")
        if spec.rank in self._failures:
            return
        if self._signalled_ranks and spec.rank not in self._raised_at:
            return  # We ended it.
        oom = cgroup.oom_kills() > self._oom_kills
        code = 1 if self._signalled_ranks else code
        stderr = self._stderr_tail(spec) if code == -signal.SIGABRT else ""
        failure = failure_report.of_exit(spec, code, self._host, self._ranks, oom, stderr)
        self._failures[spec.rank] = failure
        if not failure.error.collateral:
            self._control.propose(AttemptResult.of(failure))
        elif not self._collateral:
            self._collateral = time.monotonic() + _BLAME_DELAY, failure

    def _on_signal(self, number: int) -> None:
        name = signals.name(number)
        debug("received %s", name)
        if name not in self.report.signals:
            self.report = replace(self.report, signals=(*self.report.signals, name))
            self._record(events.Signal(name, self._host), time.time())
        stop = None if self._result and number != signal.SIGUSR1 else self._stop
        if number in signals.PASSED_ON:
            self._processes.send(number, to_children=False)
        if stop and (message := stop.request(number)):
            self._control.say(message, name)
        elif number in signals.PASSED_ON:
            return
        elif number == signal.SIGINT:
            self._on_sigint()
        elif not self.interrupted:
            self._interrupt(number)

    def _on_sigint(self) -> None:
        ctrl_c, earlier = self._ctrl_c, self.interrupted
        is_second = (ctrl_c and ctrl_c.was_pressed) or (earlier and earlier.signal == signal.SIGINT)
        if not is_second and not self._result and ctrl_c and ctrl_c.begin_save():
            return
        if not earlier:
            self._interrupt(signal.SIGINT)
        if is_second:
            self._signalled_ranks = True
            self._processes.kill()
            self._writer.kill()

    def _interrupt(self, number: int) -> None:
        text = f"the launcher on {self._host} received {signals.name(number)}"
        self.interrupted = AttemptResult(128 + number, text, signal=number)
        self._control.propose(self.interrupted)

    def _check_stub(self, rank: int) -> None:
        if name := self._stub_unseen.pop(rank, None):
            self._warn(
                f"{name} runs without guards. They need Python 3.9 or later, without -I, -E or "
                "-S, and the PYTHONPATH that launch-safe sets.",
                "stub",
            )

    def _warn(self, text: str, topic: str) -> None:
        if topic not in self._warned:  # Some conditions hold at every tick.
            self._warned.add(topic)
            self._control.say(f"warning: {text}", topic)

    def _end_processes(self, result: AttemptResult) -> None:
        processes, states = self._processes, self._ranks.states if self._ranks else []
        while (
            result.stopped
            and self._stop
            and any(self._stop.winds_down(spec.rank) for spec in processes.running)
        ):
            self._tick()
        # A script's own SIGTERM handler gets the full grace time. The `stop` guard's needs none:
        # it saves nothing once the attempt is over, and never runs in a rank that is stuck.
        held = states and all(state.holds_sigterm for state in states)
        if not result.signal or (result.signal == signal.SIGTERM and held):
            self._await_own_errors()
            self._send(signal.SIGTERM, _KILL_AFTER - _TERM_AFTER)
        elif result.signal == signal.SIGINT and processes.on_terminal:
            self._signalled_ranks = True
            if any(state.delayed_sigint for state in states):
                processes.send(signal.SIGINT)
            self._await_exits(_KILL_AFTER)  # The terminal has sent it to the rank as well.
            self._send(signal.SIGTERM, _KILL_AFTER)
        else:
            self._send(result.signal, signal_grace())
            while processes.running and any(state.phase == Phase.SAVING for state in states):
                self._await_exits(_TICK)  # The script's own handler has begun a save.
        processes.kill()
        self._await_exits(_UNKILLABLE_AFTER)
        if names := [spec.name for spec in processes.running]:
            say(f"SIGKILL does not end {listed(names)}: a file system or driver is stuck")

    def _await_own_errors(self) -> None:
        """Wait for the ranks that may yet raise one, and not for those that have lost a peer."""
        deadline = time.monotonic() + _TERM_AFTER
        while self._processes.running and time.monotonic() < deadline:
            raised = self._ranks.exceptions if self._ranks else {}
            lost_peer = {rank for rank, error in raised.items() if error.collateral}
            if all(spec.is_rank and spec.rank in lost_peer for spec in self._processes.running):
                return
            self._tick(hurried=True)

    def _send(self, number: int, timeout: float) -> None:
        self._signalled_ranks = True
        self._processes.send(number)
        self._processes.send(signal.SIGCONT)  # A suspended process takes no other signal.
        self._await_exits(timeout)

    def _await_exits(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self._processes.running and time.monotonic() < deadline:
            self._tick()
