"""What a rank died of, and the one report that the job prints of it.

Finds the C++ exception that aborted a rank in the end of its stderr.

Under NCCL, torch's watchdog thread is what sees a timeout, a lost peer or a CUDA error. It throws,
so the process gets SIGABRT, and Python never has an exception.

The report of a failed attempt, as the lead prints and records it.
"""

from __future__ import annotations

import contextlib
import re
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from launch_safe.launcher import signals
from launch_safe.launcher.monitor import stack_groups
from launch_safe.launcher.monitor.heartbeat import LocalRanks
from launch_safe.launcher.processes import Spec
from launch_safe.protocol import reports
from launch_safe.protocol.attempt import AttemptResult, Failure, NodeReport, RankStatus
from launch_safe.util.messages import listed, say, show
from launch_safe.util.stacks import Frame

_MOST_OTHERS = 2
_TIMED_OUT, _LOST_PEER = "timed out in a collective", "lost its connection to another rank"
# A rank that aborts after waiting this long in a collective was ended by NCCL's watchdog.
_LONG_STALL = 10.0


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
    spec: Spec, code: int, host: str, ranks: LocalRanks | None, oom: bool, stderr: str = ""
) -> Failure:
    """`code` is negative for a signal. `oom`: the kernel has killed something since the start.

    `stderr`: the end of it, for a rank that has aborted.
    """
    board = ranks and ranks.desk.ranks.get(spec.rank)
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
            _add_abort(known, parse_abort(stderr), board.stalled_for if board else 0)
            how = _LOST_PEER if known.get("collateral") else how
    how = _TIMED_OUT if known.get("timed_out") else how
    return Failure(spec.rank, host, spec.name, code if code > 0 else 128 - code, how, **known)


def _add_abort(known: dict[str, Any], abort: Abort | None, stalled_for: float) -> None:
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


def report(first: Failure | None, accounts: Sequence[NodeReport]) -> None:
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


_UNCAUGHT = re.compile(r"terminate called after throwing an instance of '(.*)'\s+what\(\): +(.*)")
_WATCHDOG = re.compile(r".*watchdog thread terminated with exception: ")
_ASSERTION = re.compile(r"(?m)^.*thread: \[[0-9,]+\] Assertion .* failed\.")
_LONGEST = 500


class Abort(NamedTuple):
    type: str
    message: str  # its first line
    assertion: str  # the kernel's own line, after a device-side assert


def parse_abort(stderr: str) -> Abort | None:
    if not (found := _UNCAUGHT.findall(stderr)):
        return None
    kind, message = found[-1]
    assertions = _ASSERTION.findall(stderr) if "device-side assert" in message else []
    message = _WATCHDOG.sub("", message).strip()
    return Abort(kind, message[:_LONGEST], assertions[-1][-_LONGEST:] if assertions else "")


def explain(
    verdict: AttemptResult, accounts: Sequence[NodeReport], outlook: str, lost: bool
) -> dict[str, Any]:
    """Print the report, and return the fields of its event."""
    first = Failure(**verdict.failure) if verdict.failure else None
    report(first, accounts)
    cause = _show_stragglers(accounts) if first and first.timed_out else ""
    if not lost or first:  # A loss is told at once.
        say(f"{verdict.text}{first.when if first else ''}{cause}; {outlook}")
    facts = ("rank", "host", "step", "type", "place")  # A message could hold a secret.
    known = {key: getattr(first, key) for key in facts} if first else {}
    return {"reason": verdict.text + cause, "code": verdict.code, **known}


def _show_stragglers(accounts: Sequence[NodeReport]) -> str:
    """Print the stacks of the ranks that did not come, and return a clause that names them."""
    failed = {data["rank"] for account in accounts for data in account.failures}
    signs = [RankStatus(**data) for account in accounts for data in account.signs]
    found = {r: [Frame(*f) for f in frames] for a in accounts for r, frames in a.stacks}
    groups = stack_groups.group_by_stack([sign for sign in signs if sign.rank not in failed], found)
    say(stack_groups.details(groups))
    if absent := [group for group in groups if not group.is_blocked] or groups:
        return f" while {stack_groups.headline(absent)}"
    return ""
