"""`launch-safe [flags] torchrun|deepspeed|trl|axolotl|llamafactory-cli [its arguments]`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from dataclasses import replace

from launch_safe.cli import flags
from launch_safe.launcher import front_ends
from launch_safe.launcher.command import Command, Options
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.other_commands import FRONT_ENDS


def read(
    argv: list[str],
    place: int,
    ours: argparse.Namespace,
    read_accelerate: Callable[[list[str], Options], Command],
) -> Command:
    """`argv[place]` names the command, and `ours` is the reading of the flags before it."""
    options, name, words = flags.read(ours, os.environ), argv[place], argv[place + 1 :]
    one_per_gpu, added = False, frozenset[str]()
    if name in FRONT_ENDS:
        found = front_ends.ask(name, words, options.json)
        name, words, one_per_gpu = found.launcher, found.words, found.one_per_gpu
        added = frozenset(found.variables.keys() - os.environ.keys())
        os.environ.update(found.variables)
    restarts = ours.max_restarts
    if name == "accelerate":
        first = [] if restarts is None else [f"--max_restarts={restarts}"]
        return replace(read_accelerate([*first, *words], options), argv=argv, added=added)
    if options.via == "accelerate":
        raise LaunchError(f"--via accelerate cannot start the ranks of {name}. Leave it out.")
    if name == "deepspeed":
        from launch_safe.launcher import deepspeed_cli

        other = deepspeed_cli.read(words)
    else:
        from launch_safe.launcher import torchrun_cli

        other = torchrun_cli.read(words, one_per_gpu, is_plain=name == "python")
    args = other.args
    if args.module and args.no_python:
        raise LaunchError("--module and --no_python exclude each other. Pass one of them.")
    if restarts is not None:
        args.max_restarts = restarts
    if args.max_restarts < 0:
        raise LaunchError(f"--max_restarts {args.max_restarts} is no count. Use 0 or more.")
    script = [args.training_script, *args.training_script_args]
    return Command(argv, options, args, [], script, other, added)
