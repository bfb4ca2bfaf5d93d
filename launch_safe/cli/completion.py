"""`launch-safe completion bash`. The script that it prints starts no Python at a Tab."""

import argparse
from importlib import import_module

from launch_safe.cli import SUBCOMMANDS, flags
from launch_safe.guards import GUARDS
from launch_safe.protocol import other_commands
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.submit import sbatch


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "launch-safe completion", description="Print a script that completes commands and flags."
    )
    parser.add_argument("shell", choices=("bash",))
    return parser


def _whole_command() -> argparse.ArgumentParser:
    """Describe all of the command line as one parser."""
    from torch.distributed.run import get_args_parser

    from launch_safe.launcher import accelerate_cli

    whole = argparse.ArgumentParser("launch-safe")
    for action in accelerate_cli.parser()._actions:
        if action.option_strings and action.dest != "help":
            whole._add_action(action)
    flags.add_to(whole)
    for flag in flags.FLAGS:
        metavar = flags.METAVARS.get(flag.read, "")
        choices = [*GUARDS, "all"] if flag.name == "no_guard" else metavar.split("|")
        if len(choices) > 1:
            whole._option_string_actions[flag.spelling].choices = choices
    commands = whole.add_subparsers()
    for name, (module, _, make) in SUBCOMMANDS.items():
        parser = getattr(import_module(f"launch_safe.cli.{module}"), make)()
        if name == "template":
            parser._actions[-1].choices = sbatch.template_names()
        commands.add_parser(name, parents=[parser], add_help=False, help=name)
    for name in other_commands.NAMES:
        parents = [get_args_parser()] if name == "torchrun" else []
        commands.add_parser(name, parents=parents, add_help=False, help=name)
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
