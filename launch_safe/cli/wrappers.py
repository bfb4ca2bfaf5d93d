"""`launch-safe srun`, `mpirun`, `sbatch` and `template`. They import no torch."""

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Sequence
from typing import NoReturn

from launch_safe import cluster
from launch_safe.cluster import block_sigterm, commands
from launch_safe.cluster.slurm.requeue import outside_job
from launch_safe.protocol import variables
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Environment
from launch_safe.submit import batch_supervisor, limits, mpirun, sbatch, srun
from launch_safe.submit.args import WrapperArgs, parse, shell_join, shell_quote
from launch_safe.submit.batch_supervisor import Program
from launch_safe.submit.step_nodes import StepNodes
from launch_safe.util import streams

_SETUP_SCRIPT = variables.PRIVATE_PREFIX + "SETUP"
_NO_MPIRUN = "mpirun is not on the PATH. Load its module first, or in a --setup file."


def wrapper_parser() -> argparse.ArgumentParser:
    """Describe the wrappers' own flags, for completion. `parse` reads them."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--setup")
    parser.add_argument("--prefix")
    return parser


def run_srun(argv: list[str]) -> int:
    args = parse("srun", argv)
    components = srun.parse_flags("srun", args.flags)
    if args.setup is not None:
        return _run_after_setup(args)
    env = batch_supervisor.prepare()
    in_container = srun.in_container(components, env)
    if not in_container:
        args.check_script(srun.values_of(components[0]).get("chdir", ""))
    command = args.launcher(in_container)
    if ":" in command or cluster.scheduler(env).has_supervisor():
        command = _as_one_word(command, env)

    def step(flags: srun.Components, step_env: Environment) -> list[str]:
        return ["srun", *srun.step_flags(flags, step_env, args.words), *command]

    is_redirected = srun.values_of(components[0]).keys() & {"output", "error"}
    told = {} if is_redirected else _own_output(args)
    asked, job = limits.read(args.words, env), env.get("SLURM_JOB_ID")
    in_job = job and srun.values_of(components[0]).get("jobid", job) == job
    if asked.chooses_nodes and not in_job:
        raise LaunchError(
            f"{limits.BOTH} need an allocation that outlasts a step. Use `launch-safe sbatch`, or "
            "run this under `salloc --no-kill`."
        )
    if not (in_job and (batch_supervisor.is_wanted() or asked.chooses_nodes or asked.max_restarts)):
        return _start(args, Program.SRUN, step(components, env), env | told, {})
    place = StepNodes(components, env, asked)
    if args.dry_run:
        return _start(args, Program.SRUN, step(place.components(place.first), env), env, {})
    _require("srun")
    from launch_safe.submit.steps import Steps  # It imports psutil.

    return Steps(place, step, env | told, asked, contained=in_container or bool(args.prefix)).run()


def run_mpirun(argv: list[str]) -> int:
    args = parse("mpirun", argv)
    if args.setup is not None:
        return _run_after_setup(args)
    env = batch_supervisor.prepare()
    if not {"wdir", "wd"} & {word.lstrip("-") for word in args.flags}:
        args.check_script()
    env |= _own_output(args)
    name = commands.find_mpirun(if_missing=_NO_MPIRUN)
    program = Program.OPEN_MPI if commands.is_open_mpi(name) else Program.HYDRA
    flags, more = (mpirun.hydra if program == Program.HYDRA else mpirun.open_mpi)(args.flags, env)
    return _start(args, program, [name, *flags, *_as_one_word(args.launcher(), env)], env, more)


def _own_output(args: WrapperArgs) -> dict[str, str]:
    """Return the variable that tells the lead where this output goes, for `launch-safe logs`."""
    return {} if args.dry_run else {variables.OUTPUT: json.dumps(streams.of_process(os.getpid()))}


def run_sbatch(argv: list[str]) -> int:
    args = parse("sbatch", argv)
    script = sbatch.render(args, os.environ)
    given = srun.values_of(srun.parse_flags("sbatch", args.flags)[0])
    if not any(name.startswith("container") for name in given):
        args.check_script(given.get("chdir", ""))
    if args.dry_run:
        return _show(script)
    _require("sbatch")
    argv, env = ["sbatch", *args.flags], outside_job(os.environ)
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


def _show(text: str) -> int:
    with open(1, "wb", closefd=False) as stdout:
        stdout.write(os.fsencode(text))
    return 0


def _require(program: str) -> None:
    if not shutil.which(program):
        raise LaunchError(f"{program} is not on the PATH. Run this on a host of the cluster.")


def _exec(argv: list[str], env: Environment) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited.
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(argv[0], argv, env)


def _run_after_setup(args: WrapperArgs) -> int:
    """Run the setup lines, and then the wrapper anew: they may bring mpirun, or another Python."""
    script = (
        f"trap 'export {batch_supervisor.STOP_ASKED}=1' USR1\n{args.setup_lines()}"
        f"trap '' USR1\nexec {args.again(args.program, args.flags)}\n"
    )
    if args.dry_run:
        return _show(script)
    # The lines may hold a token, so they stay off the command line.
    line = f'set -- "${_SETUP_SCRIPT}"; unset {_SETUP_SCRIPT}; eval "set --; $1"'
    _exec(["bash", "-c", line, "setup"], {**os.environ, _SETUP_SCRIPT: script})


def _as_one_word(command: Sequence[str], env: Environment) -> list[str]:
    """Hide a command from srun and mpirun, which look for their `:` and `--mca` even in it."""
    # A launcher that has not started yet must outlive a SIGUSR1 to its step.
    trap = 'trap "" USR1; ' if cluster.scheduler(env).has_supervisor() else ""
    return ["/bin/sh", "-c", f"{trap}exec {shlex.join(command)}"]


def _start(
    args: WrapperArgs, program: Program, argv: list[str], env: dict[str, str], more: dict[str, str]
) -> int:
    """Run or print `argv`. `more` has the variables to add, which hold no secret."""
    if args.dry_run:
        settings = "".join(f"{name}={shell_quote(value)} " for name, value in more.items())
        return _show(f"{settings}{shell_join(argv)}\n")
    _require(argv[0])
    if batch_supervisor.is_wanted():
        return batch_supervisor.supervise(argv, env | more, program)
    _exec([*block_sigterm.FOR_MPIRUN, *argv] if program == Program.OPEN_MPI else argv, env | more)
