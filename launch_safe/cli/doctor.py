"""`launch-safe doctor`. It launches `launch_safe.doctor` as it would any script."""

import argparse
import contextlib
import os
import re

from launch_safe import cluster
from launch_safe.cli import launch
from launch_safe.cli.flags import above_zero
from launch_safe.doctor import report, result_file
from launch_safe.doctor.findings import PROBLEM, Finding
from launch_safe.protocol import codec, variables
from launch_safe.protocol.doctor import Report, Settings
from launch_safe.protocol.exit_codes import EXIT_REFUSED, LaunchError

_USAGE = "launch-safe doctor [flags below] [flags of launch-safe, such as --num_processes]"
_DESCRIPTION = """Check the ranks, network, file systems and libraries of a job before it trains.
Start it as you start the job: under srun or mpirun, or alone."""


def _amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        return above_zero(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("launch-safe doctor", _USAGE, _DESCRIPTION, allow_abbrev=False)
    parser.add_argument(
        "--output-dir",
        metavar="DIR",
        help="where the job will save (default: the working folder); it need not exist",
    )
    parser.add_argument(
        "--drill",
        action="store_true",
        help="also train a tiny model, kill a rank in mid-save, resume, and compare",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--min-free",
        type=_amount,
        metavar="GB",
        help="the room that the output folder needs (default %(default)g)",
    )
    parser.add_argument(
        "--timeout",
        type=_amount,
        metavar="SECONDS",
        help="how long a node, a mount or the all-reduce may take to answer (default %(default)g)",
    )
    parser.set_defaults(**vars(Settings()))
    known = parser._option_string_actions
    known.update({"--output_dir": known["--output-dir"], "--min_free": known["--min-free"]})
    return parser


def _launch_flags(words: list[str]) -> list[str]:
    """Join each value to its flag, so that no stray word can be taken for a script and run."""
    flags: list[str] = []
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            flags.append(word)
        elif flags and "=" not in flags[-1]:
            flags[-1] += f"={word}"
        else:
            raise LaunchError(
                f"doctor takes flags alone, and {word!r} is none. Name a folder with --output-dir."
            )
    return flags


def _report_failed_launch(settings: Settings, code: int) -> None:
    step = cluster.detect(os.environ)
    if not step or not step.task:
        text = f"the job ended with code {code} before the checks did"
        fix = (
            "The launcher's message on stderr gives the cause. If a node did not reach the lead, "
            "check that it is up and that no firewall is between them, or raise --timeout."
        )
        findings = [Finding(PROBLEM, "launch", text, fix)]
        print(report.render(Report(), findings, settings.json), flush=True)


def run(argv: list[str]) -> int:
    args, rest = make_parser().parse_known_args(argv)
    settings, flags = Settings(**vars(args)), _launch_flags(rest)
    os.environ.setdefault(variables.PREFIX + "JOIN_TIMEOUT", str(settings.timeout))
    flags.append(f"--max_restarts={int(settings.drill)}")
    path, failure = result_file.announce(), None
    try:
        code = launch.run([*flags, "--module", "launch_safe.doctor", codec.dumps(settings)])
    except LaunchError as error:
        code, failure = error.code, error
    finally:
        reported = result_file.collect(path)
    if code and code != EXIT_REFUSED and reported is None:
        _report_failed_launch(settings, code)
    if failure:
        raise failure
    return code or reported or 0
