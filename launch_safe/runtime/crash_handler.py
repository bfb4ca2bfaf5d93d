"""Lets the launcher say what a rank died of, and where a living one is.

The stub runs this in every Python process of a job, so it imports nothing heavy. Only the first
Python process of a rank *is* the rank: it says so in the environment that its children inherit.
"""

from __future__ import annotations

import atexit
import os
import sys

from launch_safe.protocol import reports, variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType
_LONGEST_TRACEBACK = 200_000


def install(fully: bool) -> None:
    """Install the handlers, if this process is a rank.

    `fully`: with the `progress` guard. Without it, the launcher only learns which rank failed.
    """
    if is_rank():
        report_exceptions(quietly=fully)
        if fully:
            allow_stacks()
        reports.send(reports.STUB_RAN, str(os.getpid()))


def is_rank() -> bool:
    owner = os.environ.setdefault(variables.OWNER, str(os.getpid()))
    if owner == variables.NO_RANK:
        del os.environ[variables.OWNER]
    return owner == str(os.getpid())


def allow_stacks() -> None:
    import faulthandler

    try:
        path = reports.stack_file(os.environ[variables.REPORTS], os.environ.get("RANK", 0))
        file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    except (KeyError, OSError):
        return
    if not faulthandler.is_enabled():
        faulthandler.enable(file)
    if reports.STACK_SIGNAL:
        # Walking the frames of other threads, which keep running, could crash a healthy rank.
        faulthandler.register(reports.STACK_SIGNAL, file, all_threads=False)


def report_exceptions(quietly: bool) -> None:
    """Report a fatal exception. `quietly`: the launcher prints it, once for the job."""
    previous, pid, reported = sys.excepthook, os.getpid(), []
    plain = previous is sys.__excepthook__
    quietly = quietly and plain and os.environ.get(variables.PARENT) == str(os.getppid())

    def excepthook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        # Qt, loggers and consoles call the hook too, for errors that the process outlives.
        fatal = os.getpid() == pid and getattr(sys, "last_value", None) is error and _is_over()
        if fatal:
            reported.append(error)
        if not (fatal and _report(error, printed=not quietly) and quietly):
            previous(kind, error, traceback)

    @atexit.register
    def after_another_hook() -> None:
        error = getattr(sys, "last_value", None)
        frame = error and error.__traceback__ and error.__traceback__.tb_frame
        if frame and not frame.f_back and os.getpid() == pid and not reported:
            _report(error, printed=True)  # type: ignore[arg-type]

    sys.excepthook = excepthook


def _is_over() -> bool:
    """Return whether the exception has left the whole script, and no prompt follows."""
    traceback = sys.last_traceback
    top = traceback.tb_frame if traceback else None
    interactive = sys.flags.inspect or hasattr(sys, "ps1")
    return not interactive and (top is None or top.f_back is None)


def _report(error: BaseException, printed: bool) -> bool:
    import contextlib
    import traceback

    from launch_safe.protocol import codec
    from launch_safe.protocol.attempt import ExceptionReport
    from launch_safe.util.stacks import is_ours

    formatted = traceback.TracebackException.from_exception(error)
    frames = formatted.stack
    # The guards' wrappers would double its length. Those at its end may be the cause, and stay.
    hidden = [False]
    for frame in frames:
        hidden.append(
            is_ours(frame.filename) or (hidden[-1] and frame.filename == contextlib.__file__)
        )
    last = max((n for n, is_hidden in enumerate(hidden[1:]) if not is_hidden), default=0)
    frames[:last] = [frame for frame, is_hidden in zip(frames[:last], hidden[1:]) if not is_hidden]
    text = "".join(formatted.format())
    summary = [line for line in formatted.format_exception_only() if line[0] != " "]
    record = ExceptionReport(
        type=type(error).__name__,
        summary=(summary or [""])[0].partition("\n")[0][:500],
        place=f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "",
        traceback="" if printed else text[-_LONGEST_TRACEBACK:],
        collateral=reports.is_collateral(error),
        timed_out=reports.is_timeout(error),
        is_final=getattr(error, "is_final", None) is True,
    )
    return reports.send(reports.EXCEPTION, codec.dumps(record))
