"""Starts one rank of the doctor's job."""

import os
import signal
import sys

# `-m` puts the working folder first, where a script's `queue.py` would hide the standard one.
if sys.path[0] == os.getcwd():
    sys.path.append(sys.path.pop(0))

# Libraries print to stdout, also on import, and it must hold the report alone.
with os.fdopen(os.dup(1), "w", errors="backslashreplace") as stdout:
    os.dup2(2, 1)
    # Unwind, so that the checks remove their files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    from launch_safe.doctor import runner

    sys.exit(runner.run(sys.argv[1], stdout))
