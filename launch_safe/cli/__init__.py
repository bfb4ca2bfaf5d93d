"""The `launch-safe` command."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from typing import NoReturn

from launch_safe.messages import LaunchError, say


def main() -> NoReturn:
    from launch_safe.cli import launch

    try:
        code = launch.run(sys.argv[1:])
    except LaunchError as error:
        if str(error):
            say(f"error: {error}")
        code = error.code
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, AttributeError):
            stream.flush()
    # Threads may still be blocked inside torch, which aborts a normal shutdown.
    os._exit(code)
