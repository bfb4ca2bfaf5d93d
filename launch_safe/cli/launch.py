"""`launch-safe [flags] script [arguments]`."""

from __future__ import annotations

import argparse
import os
import signal
from typing import NoReturn

from launch_safe import __version__
from launch_safe.cli import flags
from launch_safe.cluster.block_sigterm import FORWARDED_SIGTERM
from launch_safe.launcher import signals
from launch_safe.launcher.command import Command, Options
from launch_safe.protocol import other_commands
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.util import imports

_USAGE = """launch-safe [flags of accelerate launch] [flags below] script [arguments]
       launch-safe [flags below] torchrun|deepspeed [its flags] script [arguments]
       launch-safe [flags below] trl|axolotl|llamafactory-cli [its arguments]
       launch-safe srun|mpirun|sbatch [its flags] -- [flags] script [arguments]
       launch-safe status|save|stop|logs|report [JOB]
       launch-safe runs|checkpoints|template|doctor|completion   (each has --help)"""
_DESCRIPTION = """\
Type it in place of `accelerate launch`. Under srun or mpirun it needs no rank flags.
Every flag of `accelerate launch --help` works here, with dashes or underscores.
Or type it in front of another launcher, with the flags below and --max-restarts between the two."""
_EPILOG = "Each flag can also be set as a variable: --join-timeout as LAUNCH_SAFE_JOIN_TIMEOUT."


def _own_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "launch-safe",
        _USAGE,
        _DESCRIPTION,
        _EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"launch-safe {__version__}")
    flags.add_to(parser)
    return parser


def _refuse(message: str) -> NoReturn:
    raise LaunchError(f"{message}. See `launch-safe --help` and `accelerate launch --help`.")


def _terminated(number: int, _: object) -> NoReturn:
    raise LaunchError("", 128 + number)


def run(argv: list[str]) -> int:
    own = _own_parser()
    if not argv:
        _refuse("no script was given")
    if argv[0] in ("-h", "--help", "--version"):
        own.parse_args(argv[:1])
    signals.hold_early()
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        signal.signal(FORWARDED_SIGTERM, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with imports.without_collecting():
        _import_torch_quietly()
        signal.signal(signal.SIGTERM, _terminated)

        from launch_safe.launcher import main

        command = _read_other(argv) or _read_accelerate(argv)
    return main.launch(command)


def _read_other(argv: list[str]) -> Command | None:
    """Read a command that names another launcher, or a front end, after our own flags."""
    own, place = _own_parser(), 0
    own.add_argument("--max-restarts", "--max_restarts", type=int)
    while place < len(argv):
        name, equals, _ = argv[place].partition("=")
        if not (action := own._option_string_actions.get(name)):
            break
        place += 1 if equals or action.nargs == 0 else 2
    if place >= len(argv) or not other_commands.is_named(argv[place]):
        return None
    from launch_safe.cli.other_commands import read

    vars(own).update(error=_refuse)
    return read(argv, place, own.parse_args(flags.as_values(argv[:place])), _read_accelerate)


def _read_accelerate(argv: list[str], options: Options | None = None) -> Command:
    """Read Accelerate's flags, and ours among them unless `options` has those."""
    from launch_safe.launcher import accelerate_cli

    own, parser = _own_parser(), accelerate_cli.parser()
    if not options:
        flags.add_to(parser)
    vars(parser).update(error=_refuse, print_help=own.print_help)
    args = parser.parse_args(marked := flags.as_values(argv))
    # argparse may drop a `--` beside the script's name, so count back from the end.
    script = len(argv) - len(args.training_script_args) - 1
    while argv[script] != args.training_script:
        script -= 1
    if marked[script:] != argv[script:]:  # The script's own arguments stay as they are.
        args = parser.parse_args(marked[:script] + argv[script:])
    head = [word for word in marked[:script] if word != "--"]
    theirs = [_with_underscores(word) for word in own.parse_known_args(head)[1]]
    return Command(argv, options or flags.read(args, os.environ), args, theirs, argv[script:])


def _with_underscores(word: str) -> str:
    """Respell a flag for Accelerate 0.25, which takes no dashes."""
    name, equals, value = word.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if word.startswith("--") else word


def _import_torch_quietly() -> None:
    """Keep torch from logging a C++ stack for each port that is not our store."""
    name = "TORCH_CPP_LOG_LEVEL"
    chosen = name in os.environ
    os.environ.setdefault(name, "FATAL")
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise LaunchError(f"cannot import torch: {error}. Install it first.") from error
    finally:
        if not chosen:  # Ranks keep their own level.
            del os.environ[name]
