"""`launch-safe completion bash`. The script that it prints starts no Python at a Tab."""

from __future__ import annotations

import argparse

from launch_safe.cli import SUBCOMMANDS, WRAPPERS, entry_point, flags
from launch_safe.guards import GUARDS
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.submit import sbatch


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "launch-safe completion", description="Print a script that completes commands and flags."
    )
    parser.add_argument("shell", choices=("bash",))
    return parser


def _wrapper_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--setup")
    parser.add_argument("--prefix")
    return parser


def _whole_command() -> argparse.ArgumentParser:
    """All of the command line as one parser, which only describes it."""
    from launch_safe.launcher import accelerate_cli

    whole = argparse.ArgumentParser("launch-safe")
    for action in accelerate_cli.parser()._actions:
        if action.option_strings and action.dest != "help":
            whole._add_action(action)
    flags.add_to(whole)
    for flag in flags.FLAGS:
        choices = [*GUARDS, "all"] if flag.name == "no_guard" else (flag.metavar or "").split("|")
        if len(choices) > 1:
            whole._option_string_actions[flag.spelling].choices = choices
    commands = whole.add_subparsers()
    for name in SUBCOMMANDS:
        parser = _wrapper_parser() if name in WRAPPERS else entry_point(name, "make_parser")()
        if name == "template":
            parser._actions[-1].choices = sbatch.template_names()
        commands.add_parser(name, parents=[parser], add_help=False, help=name)
    return whole


def run(argv: list[str]) -> int:
    shell = make_parser().parse_args(argv).shell
    try:
        import shtab
    except ImportError:
        raise LaunchError("completion needs shtab. Run `pip install shtab`.") from None
    print(shtab.complete(_whole_command(), shell))
    print("compopt -o default launch-safe")  # Any other word is a file's name.
    return 0
