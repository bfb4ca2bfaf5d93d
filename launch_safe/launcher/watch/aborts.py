"""Finds the C++ exception that aborted a rank in the end of its stderr.

Under NCCL, torch's watchdog thread is what sees a timeout, a lost peer or a CUDA error. It throws,
so the process gets SIGABRT, and Python never has an exception.
"""

from __future__ import annotations

import re
from typing import NamedTuple

_UNCAUGHT = re.compile(r"terminate called after throwing an instance of '(.*)'\s+what\(\): +(.*)")
_WATCHDOG = re.compile(r".*watchdog thread terminated with exception: ")
_ASSERTION = re.compile(r"(?m)^.*thread: \[[0-9,]+\] Assertion .* failed\.")
_LONGEST = 500


class Abort(NamedTuple):
    type: str
    message: str  # its first line
    assertion: str  # the kernel's own line, after a device-side assert


def parse(stderr: str) -> Abort | None:
    if not (found := _UNCAUGHT.findall(stderr)):
        return None
    kind, message = found[-1]
    assertions = _ASSERTION.findall(stderr) if "device-side assert" in message else []
    message = _WATCHDOG.sub("", message).strip()
    return Abort(kind, message[:_LONGEST], assertions[-1][-_LONGEST:] if assertions else "")
