"""Finds out what a rank died of, and prints the one report of a failed attempt."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import replace

from launch_safe.launcher import signals
from launch_safe.launcher.monitor import hangs
from launch_safe.launcher.monitor.heartbeat import LocalRanks
from launch_safe.launcher.processes import Spec
from launch_safe.protocol import events
from launch_safe.protocol.attempt import (
    AttemptResult,
    ExceptionReport,
    Failure,
    MemoryUse,
    NodeReport,
)
from launch_safe.protocol.reports import tells_of_lost_peer, tells_of_timeout
from launch_safe.util import cgroup
from launch_safe.util.messages import byte_size, listed, say, show

_MOST_OTHERS = 2
_TIMED_OUT, _LOST_PEER = "timed out in a collective", "lost its connection to another rank"
# A rank that aborts after waiting this long in a collective was ended by NCCL's watchdog.
_LONG_STALL = 10.0
_UNCAUGHT = re.compile(r"terminate called after throwing an instance of '(.*)'\s+what\(\): +(.*)")
_WATCHDOG = re.compile(r".*watchdog thread terminated with exception: ")
_ASSERTION = re.compile(r"(?m)^.*thread: \[[0-9,]+\] Assertion .* failed\.")  # a kernel's own line
_LONGEST_LINE = 500
_OUT_OF_MEMORY = (
    "each data loader worker holds its own copy of the data, each rank loads the whole model "
    "before it moves to the GPU, a save gathers it on one rank, or files fill /dev/shm"
)
_OTHER_KILLERS = (
    "`kill -9` by a person or a script, a site's own watchdog for memory such as earlyoom, or a "
    "limit on processor time (`ulimit -t`). The kernel has counted no kill for lack of memory"
)


def of_exit(
    spec: Spec, code: int, host: str, ranks: LocalRanks | None, oom: bool = False, stderr: str = ""
) -> Failure:
    """Describe a process's death. `code` is negative for a signal.

    `oom`: the kernel has killed something since the start. `stderr`: its end, after an abort.
    """
    state = ranks.shared.ranks.get(spec.rank) if ranks else None
    error = (ranks and ranks.exceptions.get(spec.rank)) or ExceptionReport()
    how = f"was killed by {signals.name(-code)}" if code < 0 else f"failed with exit code {code}"
    if -code == signal.SIGKILL and oom:
        how = "was killed by the out-of-memory killer (ask for more memory, or use less)"
    if code < 0 and not error.type:
        if ranks and (frames := ranks.crash_stack(spec.rank)):
            lines = "".join(f"  {frame}\n" for frame in frames if not frame.is_ours)
            stack = f"Python stack (most recent call last):\n{lines}"
            error = replace(error, place=f"{frames[-1].file}:{frames[-1].line}", traceback=stack)
        if -code == signal.SIGABRT:
            error = _add_abort(error, stderr, state.stalled_for if state else 0)
            how = _LOST_PEER if error.collateral else how
    how = _TIMED_OUT if error.timed_out else how
    failure = Failure(spec.rank, host, spec.name, code if code > 0 else 128 - code, how, error)
    if -code == signal.SIGKILL:
        failure = replace(failure, memory=_memory_use(spec, ranks, oom))
    return (
        replace(failure, call=state.call, step=state.step) if state and state.has_steps else failure
    )


def _memory_use(spec: Spec, ranks: LocalRanks | None, oom: bool) -> MemoryUse:
    machine, *groups = (limit for limit, _ in cgroup.memory())
    used = dict(ranks.memory) if ranks and spec.is_rank else {}
    together = sum(used.values()) if len(used) > 1 else None
    return MemoryUse(oom, min(groups, default=machine), bool(groups), used.get(spec.rank), together)


def _print_memory(failure: Failure, use: MemoryUse) -> None:
    text = f"the job's limit on {failure.host} is {byte_size(use.limit)}"
    if not use.is_jobs_limit:
        text = f"{failure.host} has {byte_size(use.limit)}, and no cgroup gives the job less"
    if use.rank:
        others = f", and its launcher's ranks {byte_size(use.all_ranks)}" if use.all_ranks else ""
        text = f"{failure.name} last used {byte_size(use.rank)} of memory{others}; {text}"
    say(f"{text}\nlikely causes: {_OUT_OF_MEMORY if use.ran_out else _OTHER_KILLERS}")


def _add_abort(error: ExceptionReport, stderr: str, stalled_for: float) -> ExceptionReport:
    """Add the C++ exception that has aborted a rank.

    Under NCCL, torch's watchdog thread is what sees a timeout, a lost peer or a CUDA error. It
    throws, so the process gets SIGABRT, and Python never has an exception.
    """
    if not (found := _UNCAUGHT.findall(stderr)):  # It was not ours to read, as with --raw-output.
        return replace(error, timed_out=stalled_for >= _LONG_STALL)
    kind, message = found[-1]
    assertions = _ASSERTION.findall(stderr) if "device-side assert" in message else []
    assertion = f"{assertions[-1][-_LONGEST_LINE:]}\n" if assertions else ""
    message = _WATCHDOG.sub("", message).strip()[:_LONGEST_LINE]
    return replace(
        error,
        type=kind,
        summary=f"{kind}: {message}",
        traceback=f"{error.traceback}{assertion}{kind}: {message}\n",
        collateral=tells_of_lost_peer(message),
        timed_out=tells_of_timeout(message),
    )


def explain(
    result: AttemptResult, reports: Sequence[NodeReport], outlook: str, launcher_lost: bool
) -> events.Failure:
    """Print the report of a failed attempt, and return its event. Called on the lead."""
    first = result.failure
    print_failures(first, reports)
    if not first:
        if not launcher_lost:  # A loss is printed at once.
            say(f"{result.text}; {outlook}")
        return events.Failure(result.text, result.code)
    cause = _print_stragglers(reports) if first.error.timed_out else ""
    if use := first.memory:
        _print_memory(first, use)
    say(f"{result.text}{first.when}{cause}; {outlook}")
    about = (first.rank, first.host, first.step, first.error.type, first.error.place)
    event = events.RankFailure(result.text + cause, result.code, *about)
    return replace(event, memory=use.rank, memory_limit=use.limit) if use else event


def print_failures(first: Failure | None, reports: Sequence[NodeReport]) -> None:
    """Print the ranks' failures, with the first one last, where the eye lands."""
    failures = [failure for report in reports for failure in report.failures]
    if not first:
        raised = [each for each in failures if each.error.traceback and not each.error.collateral]
        _print_groups(_group(raised), "")
        return
    error, others = first.error, [each for each in failures if each.rank != first.rank]
    own_fault = [each for each in others if not each.error.collateral]
    groups = _group([each for each in own_fault if not each.error.timed_out])
    same = groups.pop((first.cause, error.place), [])
    _print_groups(groups, "also ")
    verb = first.how if first.how in (_TIMED_OUT, _LOST_PEER) else "failed first"
    if error.traceback:
        say(f"{first.name} {verb}{first.when}:")
        show(error.traceback)
    elif error.summary or others:
        say(f"{first.name} {verb}{first.when}{error.summary and ': '}{error.summary}")
    if same:
        say(f"{_numbers(same)} failed in the same way")
    if waited := [each for each in own_fault if each.error.timed_out]:
        say(f"{_numbers(waited)} {'also ' * error.timed_out}{_TIMED_OUT}")
    if lost := [each for each in others if each.error.collateral]:
        peer = "a peer" if error.collateral else "it"
        say(f"{_numbers(lost)} then lost the connection to {peer}")
    if error.collateral and (left := [name for report in reports for name in report.left_early]):
        say(f"the cause: {hangs.describe_early_exit(left)}")


def _group(failures: Sequence[Failure]) -> dict[tuple[str, str], list[Failure]]:
    """Group failures by their cause and their place."""
    groups: dict[tuple[str, str], list[Failure]] = {}
    for failure in failures:
        place = "" if failure.error.type == "KeyboardInterrupt" else failure.error.place
        groups.setdefault((failure.cause, place), []).append(failure)
    return groups


def _print_groups(groups: dict[tuple[str, str], list[Failure]], also: str) -> None:
    for number, (one, *more) in enumerate(groups.values()):
        whom, error = _numbers([one, *more]) if more else one.name, one.error
        if error.traceback and number < _MOST_OTHERS:
            say(f"{whom} {also}failed{one.when}:")
            show(error.traceback)
        else:
            say(f"{whom} {also}{one.how}{one.when}{error.summary and ': '}{error.summary}")


def _numbers(failures: Sequence[Failure]) -> str:
    return f"rank{'s' * (len(failures) > 1)} {listed(sorted(each.rank for each in failures))}"


def _print_stragglers(reports: Sequence[NodeReport]) -> str:
    """Print the stacks of the ranks that did not come, and return a clause that names them."""
    failed = {failure.rank for report in reports for failure in report.failures}
    statuses = [each for report in reports for each in report.statuses if each.rank not in failed]
    dumps = [report.dump.stacks() for report in reports if report.dump]
    stacks = {rank: frames for dump in dumps for rank, frames in dump.items()}
    groups = hangs.group_by_stack(statuses, stacks)
    say(hangs.stack_lines(groups))
    absent = [group for group in groups if not group.is_blocked] or groups
    return f" while {hangs.summary_line(absent)}" if absent else ""
