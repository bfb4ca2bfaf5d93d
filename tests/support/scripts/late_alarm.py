"""Sends a process SIGTERM, and then SIGALRM as soon as it has no handler for that."""

import contextlib
import os
import re
import signal
import sys
from pathlib import Path

pid = int(sys.argv[1])
status = Path(f"/proc/{pid}/status")
os.kill(pid, signal.SIGTERM)
with contextlib.suppress(FileNotFoundError, ProcessLookupError):
    while (found := re.search(r"State:\s[^Z].*SigCgt:\s(\w+)", status.read_text(), re.S)) and (
        int(found[1], 16) >> (signal.SIGALRM - 1) & 1
    ):
        pass
    os.kill(pid, signal.SIGALRM)
