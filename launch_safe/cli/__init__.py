"""The `launch-safe` command."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.util.messages import say
from launch_safe.util.paths import is_script

WRAPPERS = ("srun", "mpirun", "sbatch")
# Each one's module, its function from arguments to an exit code, and the one that makes its parser.
SUBCOMMANDS = {
    "srun": ("wrappers", "run_srun", "wrapper_parser"),
    "mpirun": ("wrappers", "run_mpirun", "wrapper_parser"),
    "sbatch": ("wrappers", "run_sbatch", "wrapper_parser"),
    "template": ("wrappers", "run_template", "template_parser"),
    "checkpoints": ("checkpoints", "run", "make_parser"),
    "doctor": ("doctor", "run", "make_parser"),
    "status": ("runs", "run_status", "status_parser"),
    "report": ("runs", "run_report", "report_parser"),
    "runs": ("runs", "run_runs", "runs_parser"),
    "logs": ("runs", "run_logs", "logs_parser"),
    "save": ("steer", "run_save", "save_parser"),
    "stop": ("steer", "run_stop", "stop_parser"),
    "completion": ("completion", "run", "make_parser"),
}


def main() -> NoReturn:
    argv = sys.argv[1:]
    # A script that has a subcommand's name is still a script, unless a wrapper's `--` follows.
    wraps = "--" in argv and argv[0] in WRAPPERS
    if wraps or (argv and argv[0] in SUBCOMMANDS and not is_script(argv[0])):
        run_subcommand(argv[0], argv[1:])
    run_subcommand(None, argv)


def run_subcommand(name: str | None, argv: list[str]) -> NoReturn:
    """Run a subcommand, or without one a launch, and exit."""
    module, function = SUBCOMMANDS[name][:2] if name else ("launch", "run")
    # Hydra hands its tasks the signal mask that `launch-safe mpirun` gave it.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    try:
        code = getattr(import_module(f"{__name__}.{module}"), function)(argv)
    except LaunchError as error:
        if str(error):
            say(f"error: {error}")
        code = error.code
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except BrokenPipeError:
        if module != "runs":
            raise
        code = 128 + signal.SIGPIPE  # as in `launch-safe logs | head`
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, AttributeError):
            stream.flush()
    # Threads may still be blocked inside torch, which aborts a normal shutdown.
    os._exit(code)
