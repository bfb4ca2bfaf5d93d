"""launch-safe's own flags. Each can also be set as a `LAUNCH_SAFE_*` variable."""

from __future__ import annotations

import argparse
import contextlib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from launch_safe.guards import GUARDS
from launch_safe.launcher.command import (
    DEFAULT_HANG_WARNING,
    DEFAULT_JOIN_TIMEOUT,
    DEFAULT_MAX_REQUEUES,
    Options,
)
from launch_safe.protocol import variables
from launch_safe.protocol.exit_codes import LaunchError

_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_AMOUNT = r"([0-9]+(?:\.[0-9]+)?) ?([dhms])(?:(?<=m)in|(?<=s)ec)? ?"


def _switch(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise ValueError("use true or false")
    return _TRUTH[text.lower()]


def _one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"use one of {', '.join(choices)}")
        return text.lower()

    return read


def _auto_or_switch(text: str) -> str:
    known = _TRUTH.get(text.lower(), text)
    return _one_of("auto", "true", "false")(str(known))


def above_zero(text: str) -> float | None:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    return None


def _seconds(text: str) -> float:
    if seconds := above_zero(text):
        return seconds
    raise ValueError("use a number of seconds above 0")


def _duration(text: str) -> float:
    """A bare number is refused: Slurm's users mean minutes by it, and others seconds."""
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
    return tuple(dict.fromkeys(map(_one_of(*GUARDS, "all"), filter(None, names))))


@dataclass(frozen=True)
class Flag:
    name: str
    read: Callable[[str], Any]
    metavar: str | None  # None for a switch
    help: str

    @property
    def spelling(self) -> str:
        return "--" + self.name.replace("_", "-")


FLAGS = (
    Flag("dry_run", _switch, None, "print the plan and start no rank"),
    Flag("json", _switch, None, "with --dry-run: print the plan as JSON"),
    Flag(
        "via",
        _one_of("direct", "accelerate"),
        "direct|accelerate",
        "who starts the ranks: launch-safe (default), or `accelerate launch` with corrected flags",
    ),
    Flag(
        "join_timeout",
        _seconds,
        "SECONDS",
        f"how long to wait for the other nodes (default {DEFAULT_JOIN_TIMEOUT:g})",
    ),
    Flag("no_guard", _guards, "NAME", f"turn a guard off; repeatable: {', '.join(GUARDS)} or all"),
    Flag(
        "save_on_each_node",
        _auto_or_switch,
        "auto|true|false",
        "auto (default) fits the script's setting to the disks; true and false force it",
    ),
    Flag(
        "checksums",
        _switch,
        None,
        "record a SHA-256 of each checkpoint file, and check it at a resume",
    ),
    Flag("stop_after", _duration, "DURATION", "save and stop within this time, such as 3h50m"),
    Flag(
        "save_before",
        _duration,
        "DURATION",
        "begin the last save this long before the deadline (default: from the measured times)",
    ),
    Flag("save_every", _duration, "DURATION", "also save whenever this long has passed"),
    Flag("requeue", _switch, None, "after a stop, put the Slurm job back in the queue"),
    Flag("max_requeues", _count, "N", f"at most this often (default {DEFAULT_MAX_REQUEUES})"),
    Flag("resume", _switch, None, "go on from the newest checkpoint in the output folder"),
    Flag(
        "hang_warning",
        _seconds,
        "SECONDS",
        f"print the stacks after this long without progress (default {DEFAULT_HANG_WARNING:g})",
    ),
    Flag("hang_timeout", _seconds, "SECONDS", "end or restart a job that stands still this long"),
    Flag("state_dir", str, "DIR", "where runs are recorded (default ~/.local/state/launch-safe)"),
    Flag("preload", _switch, None, "import the libraries once per node, and fork the ranks"),
    Flag("raw_output", _switch, None, "let ranks write straight to the launcher's streams"),
)
# The guard without which a flag would do nothing.
_NEEDS = {
    "stop": ("stop_after", "save_before", "save_every"),
    "resume": ("resume",),
    "progress": ("hang_warning", "hang_timeout"),
}


def add_to(parser: argparse.ArgumentParser) -> None:
    for flag in FLAGS:
        kind: dict[str, Any] = {"action": "append", "metavar": flag.metavar}
        if flag.metavar is None:
            kind = {"action": "append_const", "const": "true"}
        action = parser.add_argument(flag.spelling, dest=f"our_{flag.name}", help=flag.help, **kind)
        known = parser._option_string_actions
        known.setdefault(f"--{flag.name}", action or known[flag.spelling])


def read(args: argparse.Namespace, env: Mapping[str, str]) -> Options:
    values = {}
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
            raise LaunchError(f"{source} is {text!r}: {error}.") from None
    options = Options(**values)
    if args.our_json and not options.dry_run:
        raise LaunchError("--json prints the plan of a dry run. Add --dry-run.")
    for guard, names in _NEEDS.items():
        for name in names:
            if getattr(options, name) and guard not in options.guards:
                raise LaunchError(
                    f"--{name.replace('_', '-')} needs the guard {guard}. Turn it on."
                )
    return options
