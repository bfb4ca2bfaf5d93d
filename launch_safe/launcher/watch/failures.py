"""What a rank died of, and the one report that the job prints of it."""

from __future__ import annotations

import contextlib
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launch_safe.coordination import reports
from launch_safe.launcher import signals
from launch_safe.launcher.processes import Spec
from launch_safe.launcher.watch import aborts
from launch_safe.launcher.watch.ranks import Ranks
from launch_safe.messages import listed, say, show

_MOST_OTHERS = 2
_TIMED_OUT, _LOST_PEER = "timed out in a collective", "lost its connection to another rank"
# A rank that aborts after waiting this long in a collective was ended by NCCL's watchdog.
_LONG_STALL = 10.0


@dataclass(frozen=True)
class Failure:
    rank: int
    host: str
    name: str  # "rank 3 (n2)"
    code: int  # as a shell gives it
    how: str  # "failed with exit code 1"
    call: int = 0
    step: int | None = None  # the last one finished
    type: str = ""  # of the exception
    summary: str = ""  # with its message
    place: str = ""
    traceback: str = ""  # empty if the rank has printed it
    collateral: bool = False  # it only lost its connection to another rank
    timed_out: bool = False

    @property
    def when(self) -> str:
        return "" if self.step is None else f" after step {self.step}"


@dataclass
class Account:
    """What became of one launcher's ranks, beyond the verdict."""

    failures: list[dict[str, Any]] = field(default_factory=list)
    left_early: list[str] = field(default_factory=list)  # exited with 0 before the verdict
    signals: list[str] = field(default_factory=list)
    signs: list[dict[str, Any]] = field(default_factory=list)
    stacks: list[Any] = field(default_factory=list)
    host: str = ""


def oom_kills() -> int:
    """How many processes the kernel has killed for memory: in our cgroup, or else on this node."""
    files: list[str] = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers == "memory":
                files.insert(0, f"/sys/fs/cgroup/memory{path}/memory.oom_control")
            elif not controllers:
                files.append(f"/sys/fs/cgroup{path}/memory.events")
    for file in (*files, "/proc/vmstat"):
        with contextlib.suppress(OSError):
            if count := re.search(r"^oom_kill ([0-9]+)", Path(file).read_text(), re.MULTILINE):
                return int(count[1])
    return 0


def of_exit(
    spec: Spec, code: int, host: str, ranks: Ranks | None, oom: bool, stderr: str = ""
) -> Failure:
    """`code` is negative for a signal. `oom`: the kernel has killed something since the start.

    `stderr`: the end of it, for a rank that has aborted.
    """
    board = ranks and ranks.desk.boards.get(spec.rank)
    known: dict[str, Any] = dict(ranks.exceptions.get(spec.rank, {})) if ranks else {}
    if board and board.call:
        known.update(call=board.call, step=board.step)
    how = f"failed with exit code {code}"
    if code < 0:
        how = f"was killed by {signals.name(-code)}"
        if -code == signal.SIGKILL and oom:
            how = "was killed by the out-of-memory killer (ask for more memory, or use less)"
    if code < 0 and not known.get("type"):
        if ranks and (frames := ranks.crash_stack(spec.rank)):
            lines = "".join(f"  {frame}\n" for frame in frames if not frame.is_ours)
            known["place"] = f"{frames[-1].file}:{frames[-1].line}"
            known["traceback"] = f"Python stack (most recent call last):\n{lines}"
        if -code == signal.SIGABRT:
            _add_abort(known, aborts.parse(stderr), board.stalled_for if board else 0)
            how = _LOST_PEER if known.get("collateral") else how
    how = _TIMED_OUT if known.get("timed_out") else how
    return Failure(spec.rank, host, spec.name, code if code > 0 else 128 - code, how, **known)


def _add_abort(known: dict[str, Any], abort: aborts.Abort | None, stalled_for: float) -> None:
    if not abort:  # Its stderr was not ours to read, as with --raw-output.
        known["timed_out"] = stalled_for >= _LONG_STALL
        return
    summary = f"{abort.type}: {abort.message}"
    lines = "".join(f"{line}\n" for line in (abort.assertion, summary) if line)
    known.update(
        type=abort.type,
        summary=summary,
        traceback=known.get("traceback", "") + lines,
        collateral=reports.tells_of_lost_peer(abort.message),
        timed_out=reports.tells_of_timeout(abort.message),
    )


def left_early(names: Sequence[str]) -> str:
    return f"{listed(names)} exited with 0 before a collective that the others entered"


def _numbers(failures: Sequence[Failure]) -> str:
    ranks = sorted(failure.rank for failure in failures)
    return f"rank{'s' * (len(ranks) > 1)} {listed(ranks)}"


def report(first: Failure | None, accounts: Sequence[Account]) -> None:
    """The first failure comes last, where the eye lands."""
    others = [Failure(**data) for account in accounts for data in account.failures]
    others = [failure for failure in others if not first or failure.rank != first.rank]
    others = [failure for failure in others if first or failure.traceback]
    lost = [failure for failure in others if failure.collateral]
    waited = [f for f in others if first and f.timed_out and not f.collateral]
    alike: dict[tuple[str, str], list[Failure]] = {}
    for failure in others:
        if not failure.collateral and not (first and failure.timed_out):
            place = "" if failure.type == "KeyboardInterrupt" else failure.place
            alike.setdefault((failure.type or failure.how, place), []).append(failure)
    same = alike.pop((first.type or first.how, first.place), []) if first else []
    also = "also " if first else ""
    for number, (one, *more) in enumerate(alike.values()):
        whom = _numbers([one, *more]) if more else one.name
        if one.traceback and number < _MOST_OTHERS:
            say(f"{whom} {also}failed{one.when}:")
            show(one.traceback)
        else:
            say(f"{whom} {also}{one.how}{one.when}" + (f": {one.summary}" if one.summary else ""))
    if not first:
        return
    verb = first.how if first.how in (_TIMED_OUT, _LOST_PEER) else "failed first"
    if first.traceback:
        say(f"{first.name} {verb}{first.when}:")
        show(first.traceback)
    elif first.summary or others:
        say(f"{first.name} {verb}{first.when}{first.summary and ': '}{first.summary}")
    if same:
        say(f"{_numbers(same)} failed in the same way")
    if waited:
        say(f"{_numbers(waited)} {'also ' * first.timed_out}{_TIMED_OUT}")
    if lost:
        say(
            f"{_numbers(lost)} then lost the connection to {'a peer' if first.collateral else 'it'}"
        )
    left = [name for account in accounts for name in account.left_early]
    if first.collateral and left:
        say(f"the cause: {left_early(left)}")
