"""The user's command line, taken apart: our options, a launcher's flags, and the script."""

from __future__ import annotations

import argparse
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from launch_safe.protocol import other_commands
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Request
from launch_safe.protocol.resume_words import PLACEHOLDER

DEFAULT_JOIN_TIMEOUT = 900.0
DEFAULT_HANG_WARNING = 300.0
_HINTS = {
    "checkpoint": "To list checkpoints, run `launch-safe checkpoints DIR`.",
    "launch": "launch-safe stands for both words of `accelerate launch`: leave `launch` out.",
    **dict.fromkeys(("python", "python3"), "Name the script alone: launch-safe runs Python."),
    "accelerate": "launch-safe takes that one's place.",
    PLACEHOLDER: "Quote the words of --resume-args together.",
    **dict.fromkeys(("status", "report", "runs", "logs", "save", "stop"), "Put that word first."),
}


@dataclass(frozen=True)
class Options:
    dry_run: bool = False
    json: bool = False
    via: str = "direct"
    join_timeout: float | None = None
    no_guard: tuple[str, ...] = ()
    save_on_each_node: str = "auto"
    checksums: bool = False
    background_saves: str = "auto"
    shard_copies: int = 1
    stop_after: float | None = None
    save_before: float | None = None
    save_every: float | None = None
    requeue: bool = False
    max_requeues: int = 100
    spare_nodes: int | None = None
    min_nodes: int | None = None
    resume: bool = False
    resume_args: tuple[str, ...] | None = None
    hang_warning: float | None = None
    hang_timeout: float | None = None
    state_dir: str | None = None
    preload: bool = False
    raw_output: bool = False
    guards: list[str] = field(default_factory=list)  # those that `no_guard` leaves on


@dataclass(frozen=True)
class DeepSpeedJob:
    passes_local_rank: bool
    log_folder: str | None
    slots: list[int] | None  # this node's devices
    starter: str | None  # the `--launcher` with which this process must start the `hosts`
    hosts: dict[str, list[int]]


@dataclass(frozen=True)
class OtherLauncher:
    """A command line of torchrun or `deepspeed`. Accelerate has no part in such a job."""

    args: argparse.Namespace  # see `settings`
    request: Request
    is_plain: bool = False  # a front end would have started the script with no launcher
    run_id: str = "none"
    deepspeed: DeepSpeedJob | None = None


def settings(**given: object) -> argparse.Namespace:
    """Return another launcher's settings, under the names that Accelerate has for them."""
    logs = {"log_dir": None, "redirects": "0", "tee": "0", "role": "default", "quiet": False}
    rest = {"max_restarts": 0, "rdzv_conf": "", "cpu": False, "gpu_ids": None}
    return argparse.Namespace(**logs | rest | given)


def parse_with(
    name: str, parse: Callable[[list[str]], argparse.Namespace], words: list[str]
) -> argparse.Namespace:
    """Call a launcher's own parser, which prints its help or its error."""
    try:
        return parse(words)
    except SystemExit as end:
        hint = f"{name} refuses this command line. launch-safe's own flags go before `{name}`."
        raise (LaunchError(hint) if end.code else LaunchError("", 0)) from None


def refuse_unknown(
    name: str,
    args: argparse.Namespace,
    defaults: argparse.Namespace,
    known: Sequence[str],
    prefix: str = "",
) -> None:
    """Refuse each setting but the `known` ones, so that no later release's is lost in silence."""
    for flag, value in vars(args).items():
        if flag not in known and value != getattr(defaults, flag):
            variable = prefix + flag.upper()
            source = variable if prefix and variable in os.environ else f"--{flag}"
            raise LaunchError(
                f"launch-safe cannot honour {name}'s {source}. Leave it out, or run this job "
                f"under {name} itself."
            )


@dataclass(frozen=True)
class Command:
    argv: list[str]  # all of it, as typed
    options: Options
    args: argparse.Namespace  # Accelerate's reading of it
    flags: list[str]  # Accelerate's flags alone
    script: list[str]  # the script and its arguments
    other: OtherLauncher | None = None  # then `args` are its settings
    added: frozenset[str] = frozenset()  # the variables that a front end has added to ours

    @property
    def join_timeout(self) -> float:
        rdzv = re.search(r"(?:^|,)\s*(?:join_)?timeout\s*=\s*([0-9]+)", self.args.rdzv_conf)
        return self.options.join_timeout or (float(rdzv[1]) if rdzv else DEFAULT_JOIN_TIMEOUT)

    @property
    def digest(self) -> str:
        return hashlib.sha256(os.fsencode("\0".join(self.script))).hexdigest()

    @property
    def is_doctor(self) -> bool:
        return self.script[0] == "launch_safe.doctor"

    @property
    def deepspeed(self) -> DeepSpeedJob | None:
        return self.other.deepspeed if self.other else None

    def again(self) -> list[str]:
        """Return this command, for another launcher."""
        return [sys.executable, "-m", "launch_safe", *self.argv]

    def stock(self, *more_flags: str) -> list[str]:
        """Return this command, for `accelerate launch`."""
        launch = [sys.executable, "-m", "accelerate.commands.launch"]
        return [*launch, *self.flags, *more_flags, *self.script]

    def check_script(self) -> None:
        """Raise one clear error here, in place of one from every rank."""
        script = self.args.training_script
        if self.args.no_python and not shutil.which(script):
            raise LaunchError(f"{script} is not an executable program. Check its path and mode.")
        if not (self.args.no_python or self.args.module) and other_commands.is_named(script):
            raise LaunchError(
                f"only launch-safe's own flags can stand before `{script}`. Give the others to "
                f"{script}, as it spells them."
            )
        if not (self.args.no_python or self.args.module or script == "-" or os.path.exists(script)):
            raise LaunchError(
                f"there is no script {script} in {os.getcwd()} on {os.uname().nodename}. "
                + _HINTS.get(script, "Check its path, and that every node can see it.")
            )
