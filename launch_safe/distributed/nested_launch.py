"""Refuses a launcher that every rank starts, which would multiply the job."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
from typing import NoReturn

from launch_safe.distributed.job import Job, current_job
from launch_safe.protocol import ranks, variables
from launch_safe.protocol.exit_codes import EXIT_REFUSED
from launch_safe.util.messages import counted
from launch_safe.util.polling import poll

NAME = "nested_launcher"
# How long the first rank waits for a second. One that comes later is still refused.
_TIMEOUT = 5.0
FRONT_END_FILE = re.compile(r".*/(trl/scripts/\w+|llamafactory/launcher)\.py")
_FRONT_END_MODULES = ("trl.scripts.", "llamafactory.", "axolotl.cli.")


def spelled(is_module: bool | None, no_python: bool | None, script: list[str]) -> list[str]:
    """Return the words with which launch-safe would be told to run it."""
    flag = ["-m"] if is_module else ["--no_python"] if no_python else []
    return flag + script


def outer_job() -> Job | None:
    """Return the job of several ranks, if this process is one of them or was started by one."""
    # `--via accelerate` has no owner, and a job that a rank has submitted has no such folder.
    if variables.OWNER in os.environ and os.path.isdir(os.environ.get(variables.REPORTS, "")):
        return current_job()
    return None


def refuse_copies(job: Job | None, script: list[str], processes: int, launchers: int) -> None:
    """Exit if more ranks start this script than the `launchers` of one inner job."""
    if not job or job.world_size <= launchers:
        return
    script = by_module([str(word) for word in script])
    is_front_end = script[0] == "-m" and script[1].startswith(_FRONT_END_MODULES)
    if processes == 1 and not is_front_end:
        return
    command = shlex.join(script)
    keys = job.next_round(ranks.NESTED_LAUNCH.of(hashlib.sha256(os.fsencode(command)).hexdigest()))
    keys.add(ranks.LAUNCHER_COUNT)
    if not poll(lambda: keys.add(ranks.LAUNCHER_COUNT, 0) > launchers, timeout=_TIMEOUT):
        job.say_once(f"{job.describe([job.rank])} starts a launcher for {command}", topic=NAME)
        return
    cause = (
        f"the ranks each start a launcher of their own for {counted(processes, 'rank')}, which "
        f"would run {job.world_size // launchers} copies of the job"
    )
    refuse(job, cause, command)


def refuse(job: Job, cause: str, command: str) -> NoReturn:
    job.say_once(
        f"error: {cause}. Let launch-safe start the script itself, with the inner launcher's "
        f"settings, such as --config_file:\n  launch-safe {command}\n"
        f"To run it as it is, pass --no-guard {NAME}."
    )
    raise SystemExit(EXIT_REFUSED)


def by_module(script: list[str]) -> list[str]:
    """Name a front end's script as a module, since its path may differ between nodes."""
    found = FRONT_END_FILE.fullmatch(script[0])
    return ["-m", found[1].replace("/", "."), *script[1:]] if found else script
