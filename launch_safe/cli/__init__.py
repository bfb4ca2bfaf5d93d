"""The `launch-safe` command."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from importlib import import_module
from typing import Any, NoReturn

from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.util.messages import say

WRAPPERS = ("srun", "mpirun", "sbatch")
SUBCOMMANDS = (*WRAPPERS, "template", "checkpoints", "doctor", "status", "report", "completion")
_MODULES = dict.fromkeys((*WRAPPERS, "template"), "wrappers") | {"status": "runs", "report": "runs"}


def entry_point(name: str, function: str) -> Any:
    """Import a subcommand's `run` or `make_parser`."""
    module = import_module(f"launch_safe.cli.{_MODULES.get(name, name)}")
    if name in _MODULES:
        function = f"run_{name}" if function == "run" else f"{name}_parser"
    return getattr(module, function)


def main() -> NoReturn:
    argv = sys.argv[1:]
    # A script that has a subcommand's name is still a script, unless a wrapper's `--` follows.
    wraps = "--" in argv and argv[0] in WRAPPERS
    if wraps or (argv and argv[0] in SUBCOMMANDS and not os.path.isfile(argv[0])):
        run_subcommand(argv[0], argv[1:])
    run_subcommand("launch", argv)


def run_subcommand(name: str, argv: list[str]) -> NoReturn:
    # Hydra hands its tasks the mask with which `launch-safe mpirun` shields it.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    try:
        code = entry_point(name, "run")(argv)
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
