"""What the srun and mpirun wrappers share: the setup lines, the dry run, and the start."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
from collections.abc import Mapping, Sequence
from typing import NoReturn

from launch_safe import variables
from launch_safe.messages import LaunchError
from launch_safe.submit import resident, shell, shield, slurm_job
from launch_safe.submit.request import Request

_SCRIPT = variables.PRIVATE_PREFIX + "SETUP"


def show(text: str) -> int:
    with open(1, "wb", closefd=False) as stdout:
        stdout.write(os.fsencode(text))
    return 0


def need(program: str) -> None:
    if not shutil.which(program):
        raise LaunchError(f"{program} is not on the PATH. Run this on a host of the cluster.")


def _become(argv: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited.
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(argv[0], list(argv), env)


def after_setup(request: Request) -> int:
    """The setup lines may bring mpirun, or another Python: so the wrapper starts again."""
    script = (
        f"trap 'export {resident.STOP_ASKED}=1' USR1\n{request.setup_lines()}"
        f"trap '' USR1\nexec {request.again(request.program, request.flags)}\n"
    )
    if request.dry_run:
        return show(script)
    # The lines may hold a token, so they stay off the command line.
    line = f'set -- "${_SCRIPT}"; unset {_SCRIPT}; eval "set --; $1"'
    _become(["bash", "-c", line, "setup"], {**os.environ, _SCRIPT: script})


def environment() -> dict[str, str]:
    if not resident.is_wanted(os.environ):
        return dict(os.environ)
    resident.listen()
    return slurm_job.attended(os.environ)


def as_one_word(command: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """srun and mpirun look for their own `:` and `--mca` even among the script's arguments."""
    # A launcher that has not started yet must outlive a SIGUSR1 to its step.
    guard = 'trap "" USR1; ' if slurm_job.is_attended(env) else ""
    return ["/bin/sh", "-c", f"{guard}exec {shlex.join(command)}"]


def run(
    request: Request, kind: str, argv: list[str], env: Mapping[str, str], more: Mapping[str, str]
) -> int:
    """`more`: variables to add, which hold no secret."""
    if request.dry_run:
        settings = "".join(f"{name}={shell.quote(value)} " for name, value in more.items())
        return show(f"{settings}{shell.join(argv)}\n")
    need(argv[0])
    if resident.is_wanted(env):
        return resident.attend(argv, {**env, **more}, kind)
    _become([*shield.FOR_MPIRUN, *argv] if kind == "open_mpi" else argv, {**env, **more})
