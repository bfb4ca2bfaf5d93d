"""`launch-safe srun [srun's flags] -- [flags] script [arguments]`. It imports no torch.

`launch-safe mpirun [mpirun's flags] -- [flags] script [arguments]`. It imports no torch.

`launch-safe sbatch [sbatch's flags] -- [flags] script [arguments]`. It imports no torch.

`launch-safe template [NAME]`.

What the srun and mpirun wrappers share: the setup lines, the dry run, and the start.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import NoReturn

from launch_safe.cluster.slurm import job
from launch_safe.protocol import variables
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.submit import batch_supervisor, block_sigterm, mpirun, sbatch, srun
from launch_safe.submit.args import WrapperArgs, parse
from launch_safe.util.textfile import shell_join, shell_quote


def run_srun(argv: list[str]) -> int:
    if not (request := parse("srun", argv)):
        return 0
    components = srun.parse_flags("srun", request.flags)
    if request.setup is not None:
        return _after_setup(request)
    env = _environment()
    in_container = srun.in_container(components, env)
    if not in_container:
        request.check_script(srun.values_of(components[0]).get("chdir", ""))
    command = request.launcher(in_container)
    if ":" in command or job.is_supervised(env):
        command = _as_one_word(command, env)
    flags = srun.step_flags(components, env, request.words)
    return _start(request, "srun", ["srun", *flags, *command], env, {})


def run_mpirun(argv: list[str]) -> int:
    if not (request := parse("mpirun", argv)):
        return 0
    if request.setup is not None:
        return _after_setup(request)
    env = _environment()
    if not {"wdir", "wd"} & {word.lstrip("-") for word in request.flags}:
        request.check_script()
    program, is_open_mpi = mpirun.find()
    if is_open_mpi:
        flags, more = mpirun.open_mpi(request.flags, env, job.is_supervised(env))
    else:
        flags, more = mpirun.hydra(request.flags, env)
    command = _as_one_word(request.launcher(), env)
    kind = "open_mpi" if is_open_mpi else "hydra"
    return _start(request, kind, [program, *flags, *command], env, more)


def run_sbatch(argv: list[str]) -> int:
    if not (request := parse("sbatch", argv)):
        return 0
    script = sbatch.render(request, os.environ)
    said = srun.values_of(srun.parse_flags("sbatch", request.flags)[0])
    if not any(name.startswith("container") for name in said):
        request.check_script(said.get("chdir", ""))
    if request.dry_run:
        return _show(script)
    _need("sbatch")
    env = job.outside_job(os.environ)
    argv = ["sbatch", *request.flags]
    code = subprocess.run(argv, input=os.fsencode(script), env=env, close_fds=False).returncode
    return code if code >= 0 else 128 - code


def template_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "launch-safe template", description="List the job scripts and configs, or print one."
    )
    parser.add_argument("name", nargs="?", help="the one to print, such as ddp")
    return parser


def run_template(argv: list[str]) -> int:
    if name := template_parser().parse_args(argv).name:
        print(sbatch.read_template(name), end="")
        return 0
    names = sbatch.template_names()
    for name in names:
        print(name.ljust(max(map(len, names)) + 1), sbatch.template_purpose(name))
    return 0


_SCRIPT = variables.PRIVATE_PREFIX + "SETUP"


def _show(text: str) -> int:
    with open(1, "wb", closefd=False) as stdout:
        stdout.write(os.fsencode(text))
    return 0


def _need(program: str) -> None:
    if not shutil.which(program):
        raise LaunchError(f"{program} is not on the PATH. Run this on a host of the cluster.")


def _become(argv: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited.
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(argv[0], list(argv), env)


def _after_setup(request: WrapperArgs) -> int:
    """The setup lines may bring mpirun, or another Python: so the wrapper starts again."""
    script = (
        f"trap 'export {batch_supervisor.STOP_ASKED}=1' USR1\n{request.setup_lines()}"
        f"trap '' USR1\nexec {request.again(request.program, request.flags)}\n"
    )
    if request.dry_run:
        return _show(script)
    # The lines may hold a token, so they stay off the command line.
    line = f'set -- "${_SCRIPT}"; unset {_SCRIPT}; eval "set --; $1"'
    _become(["bash", "-c", line, "setup"], {**os.environ, _SCRIPT: script})


def _environment() -> dict[str, str]:
    if not batch_supervisor.is_wanted(os.environ):
        return dict(os.environ)
    batch_supervisor.listen()
    return job.supervised_env(os.environ)


def _as_one_word(command: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """srun and mpirun look for their own `:` and `--mca` even among the script's arguments."""
    # A launcher that has not started yet must outlive a SIGUSR1 to its step.
    guard = 'trap "" USR1; ' if job.is_supervised(env) else ""
    return ["/bin/sh", "-c", f"{guard}exec {shlex.join(command)}"]


def _start(
    request: WrapperArgs,
    kind: str,
    argv: list[str],
    env: Mapping[str, str],
    more: Mapping[str, str],
) -> int:
    """`more`: variables to add, which hold no secret."""
    if request.dry_run:
        settings = "".join(f"{name}={shell_quote(value)} " for name, value in more.items())
        return _show(f"{settings}{shell_join(argv)}\n")
    _need(argv[0])
    if batch_supervisor.is_wanted(env):
        return batch_supervisor.supervise(argv, {**env, **more}, kind)
    _become([*block_sigterm.FOR_MPIRUN, *argv] if kind == "open_mpi" else argv, {**env, **more})
