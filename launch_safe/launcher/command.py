"""The user's command line, taken apart: our options, Accelerate's flags, and the script."""

from __future__ import annotations

import argparse
import hashlib
import os
import re
import shutil
import sys
from dataclasses import dataclass, field

from launch_safe.protocol.exit_codes import LaunchError

DEFAULT_JOIN_TIMEOUT = 900.0
DEFAULT_HANG_WARNING = 300.0
_HINTS = {
    "checkpoint": "To list checkpoints, run `launch-safe checkpoints DIR`.",
    "launch": "launch-safe stands for both words of `accelerate launch`: leave `launch` out.",
    **dict.fromkeys(("python", "python3"), "Name the script alone: launch-safe runs Python."),
    **dict.fromkeys(("accelerate", "torchrun", "deepspeed"), "launch-safe takes that one's place."),
    "trl": "For `trl sft`, run `launch-safe -m trl.scripts.sft`.",
    "axolotl": "For `axolotl train`, run `launch-safe -m axolotl.cli.train`.",
    "llamafactory-cli": "For its `train`, run `launch-safe -m llamafactory.launcher`.",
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
class Command:
    argv: list[str]  # all of it, as typed
    options: Options
    args: argparse.Namespace  # Accelerate's reading of it
    flags: list[str]  # Accelerate's flags alone
    script: list[str]  # the script and its arguments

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

    def again(self, *more_flags: str) -> list[str]:
        """Return this command, for another launcher."""
        flags = self.argv[: -len(self.script)]
        return [sys.executable, "-m", "launch_safe", *flags, *more_flags, *self.script]

    def stock(self, *more_flags: str) -> list[str]:
        """Return this command, for `accelerate launch`."""
        launch = [sys.executable, "-m", "accelerate.commands.launch"]
        return [*launch, *self.flags, *more_flags, *self.script]

    def check_script(self) -> None:
        """Raise one clear error here, in place of one from every rank."""
        script = self.args.training_script
        if self.args.no_python and not shutil.which(script):
            raise LaunchError(f"{script} is not an executable program. Check its path and mode.")
        if not (self.args.no_python or self.args.module or script == "-" or os.path.exists(script)):
            raise LaunchError(
                f"there is no script {script} in {os.getcwd()} on {os.uname().nodename}. "
                + _HINTS.get(script, "Check its path, and that every node can see it.")
            )
