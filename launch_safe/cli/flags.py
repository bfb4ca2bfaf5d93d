"""launch-safe's own flags. Each can also be set as a `LAUNCH_SAFE_*` variable."""

import argparse
import contextlib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from launch_safe.guards import GUARDS
from launch_safe.launcher.command import DEFAULT_HANG_WARNING, DEFAULT_JOIN_TIMEOUT, Options
from launch_safe.protocol import resume_words, variables
from launch_safe.protocol.exit_codes import LaunchError

_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_AMOUNT = r"([0-9]+(?:\.[0-9]+)?) ?([dhms])(?:(?<=m)in|(?<=s)ec)? ?"
# The guards without which a flag would do nothing.
_NEEDS = {
    **dict.fromkeys(("stop_after", "save_before", "save_every"), "stop"),
    "resume": "resume",
    "resume_args": "loop checkpoint resume",
    **dict.fromkeys(("hang_warning", "hang_timeout"), "progress"),
}


def _switch(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise ValueError("use true or false")
    return text.lower() in _TRUE


def _one_of(text: str, *choices: str) -> str:
    if text.lower() not in choices:
        raise ValueError(f"use one of {', '.join(choices)}")
    return text.lower()


def _via(text: str) -> str:
    return _one_of(text, "direct", "accelerate")


def _auto_or_switch(text: str) -> str:
    known = str(_switch(text)) if text.lower() in _TRUE + _FALSE else text
    return _one_of(known, "auto", "true", "false")


def _auto_on_off(text: str) -> str:
    known = ("on" if _switch(text) else "off") if text.lower() in _TRUE + _FALSE else text
    return _one_of(known, "auto", "on", "off")


def above_zero(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ValueError("use a number of seconds above 0")


def _duration(text: str) -> float:
    """Read a time with its unit. A bare number is minutes to sbatch, and seconds to others."""
    if match := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+):([0-5]?[0-9]):([0-5]?[0-9])", text):
        parts = zip((number or "0" for number in match.groups()), "dhms")
        text = "".join(number + unit for number, unit in parts)
    amounts = re.findall(_AMOUNT, text.lower())
    seconds = sum(float(number) * _UNITS[unit] for number, unit in amounts)
    if re.sub(_AMOUNT, "", text.lower()) or not 0 < seconds < 1e10:
        raise ValueError("use a time above 0 with its unit, such as 90s, 15m, 3h30m or 3:30:00")
    return seconds


def _count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise ValueError("use a whole number, 0 or more")
    return int(text)


def _guards(text: str) -> tuple[str, ...]:
    names = (name.strip().replace("-", "_") for name in text.split(","))
    return tuple(dict.fromkeys(_one_of(name, *GUARDS, "all") for name in names if name))


@dataclass(frozen=True)
class Flag:
    name: str
    read: Callable[[str], object]
    help: str

    @property
    def spelling(self) -> str:
        return "--" + self.name.replace("_", "-")


# The value's name in the help, by the function that reads it. A switch has none.
METAVARS: dict[object, str] = {
    **{above_zero: "SECONDS", _duration: "DURATION", _count: "N", _guards: "NAME", str: "DIR"},
    **{_via: "direct|accelerate", _auto_or_switch: "auto|true|false", _auto_on_off: "auto|on|off"},
    resume_words.split: "WORDS",
}
FLAGS = (
    Flag("dry_run", _switch, "print the plan and start no rank"),
    Flag("json", _switch, "with --dry-run: print the plan as JSON"),
    Flag(
        "via",
        _via,
        "who starts the ranks: launch-safe (default), or `accelerate launch` with corrected flags",
    ),
    Flag(
        "join_timeout",
        above_zero,
        f"how long to wait for the other nodes (default {DEFAULT_JOIN_TIMEOUT:g})",
    ),
    Flag("no_guard", _guards, f"turn a guard off; repeatable: {', '.join(GUARDS)} or all"),
    Flag(
        "save_on_each_node",
        _auto_or_switch,
        "auto (default) fits the script's setting to the file systems; true and false force it",
    ),
    Flag(
        "checksums", _switch, "record a SHA-256 of each checkpoint file, and check it at a resume"
    ),
    Flag(
        "background_saves",
        _auto_on_off,
        "train on while a checkpoint is written; auto (default) does so for Trainer's large ones",
    ),
    Flag(
        "shard_copies",
        _count,
        f"on private disks, keep each ZeRO shard on N other nodes (default {Options.shard_copies})",
    ),
    Flag("stop_after", _duration, "save and stop within this time, such as 3h50m"),
    Flag(
        "save_before",
        _duration,
        "begin the last save this long before the deadline (default: from the measured times)",
    ),
    Flag("save_every", _duration, "also save whenever this long has passed"),
    Flag("requeue", _switch, "after a stop, put the job back in the queue"),
    Flag("max_requeues", _count, f"at most this often (default {Options.max_requeues})"),
    Flag(
        "spare_nodes", _count, "under the sbatch and srun wrappers: hold N of the job's nodes back"
    ),
    Flag("min_nodes", _count, "likewise: after a lost node, go on with as few as N"),
    Flag("resume", _switch, "resume from the newest checkpoint in the output folder"),
    Flag(
        "resume_args",
        resume_words.split,
        "the script's own option to resume a hand-written loop, such as '--from {checkpoint}'",
    ),
    Flag(
        "hang_warning",
        above_zero,
        f"print the stacks after this long without progress (default {DEFAULT_HANG_WARNING:g})",
    ),
    Flag("hang_timeout", above_zero, "end or restart a job that hangs this long"),
    Flag("state_dir", str, "where runs are recorded (default ~/.local/state/launch-safe)"),
    Flag("preload", _switch, "import the libraries once per node, and fork the ranks"),
    Flag("raw_output", _switch, "let ranks write straight to the launcher's streams"),
)


def add_to(parser: argparse.ArgumentParser) -> None:
    for flag in FLAGS:
        kind: dict[str, Any] = {"action": "append", "metavar": METAVARS.get(flag.read)}
        if flag.read is _switch:
            kind = {"action": "append_const", "const": "true"}
        action = parser.add_argument(flag.spelling, dest=f"our_{flag.name}", help=flag.help, **kind)
        known = parser._option_string_actions
        known.setdefault(f"--{flag.name}", action or known[flag.spelling])


def as_values(argv: list[str]) -> list[str]:
    """Put a space before the value of --resume-args, which argparse could take for a flag."""
    names = ("--resume-args", "--resume_args")
    return [" " * (before in names) + word for before, word in zip(["", *argv], argv)]


def read(args: argparse.Namespace, env: Mapping[str, str]) -> Options:
    values: dict[str, Any] = {}
    for flag in FLAGS:
        given = getattr(args, f"our_{flag.name}")
        source = flag.spelling if given else variables.PREFIX + flag.name.upper()
        if given:
            text = ",".join(given) if flag.read is _guards else given[-1]
        elif not (text := env.get(source, "")):
            continue
        try:
            values[flag.name] = flag.read(text.strip())
        except ValueError as error:
            raise LaunchError(f"{source} is {text.strip()!r}: {error}.") from None
    off = set(values.get("no_guard", ()))
    options = Options(**values, guards=[name for name in GUARDS if not {name, "all"} & off])
    if args.our_json and not options.dry_run:
        raise LaunchError("--json prints the plan of a dry run. Add --dry-run.")
    for name, guards in _NEEDS.items():
        guard = next((each for each in guards.split() if each not in options.guards), None)
        if getattr(options, name) and guard:
            raise LaunchError(f"--{name.replace('_', '-')} needs the guard {guard}. Turn it on.")
    return options
