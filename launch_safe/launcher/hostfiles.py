"""`--mpirun_hostfile` and DeepSpeed's launchers: from a hostfile to the commands that start it."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys

from launch_safe import textfile, variables
from launch_safe.launcher.processes import Spec
from launch_safe.launcher.settings import bridge
from launch_safe.launcher.settings.bridge import Resolved
from launch_safe.launcher.settings.command import Command
from launch_safe.launcher.start import Started
from launch_safe.messages import LaunchError, counted, listed, say, warn
from launch_safe.submit import commands
from launch_safe.submit.mpirun import is_open_mpi
from launch_safe.topology import hostfile
from launch_safe.topology.records import Placement, Request

_MAX_FILE = 4_000_000
_HYDRA = ("mpich", "mvapich", "impi")


def hostfile_launcher(resolved: Resolved, request: Request) -> str | None:
    """The name of the launcher with which Accelerate would start every node from here."""
    args = resolved.args
    if resolved.mode == bridge.SIMPLE and getattr(args, "mpirun_hostfile", None):
        return "mpirun"
    several = (request.merged.num_machines or 1) > 1
    if resolved.mode == bridge.DEEPSPEED and args.deepspeed_hostfile and several:
        launcher = args.deepspeed_multinode_launcher or "pdsh"
        return None if launcher in ("standard", "nossh") else launcher
    return None


def is_given_once(launcher: str, request: Request, placement: Placement | None) -> bool:
    """False if a scheduler, or a loop of one-node steps, already runs it on every node."""
    if placement is None:
        return True
    in_loop = placement.kind == "slurm" and request.flags.machine_rank is not None
    return placement.tasks == 1 and not (in_loop and launcher != "pdsh")


def from_hostfile(command: Command, resolved: Resolved, request: Request, name: str) -> list[Spec]:
    if name == "mpirun":
        return _mpirun_per_rank(command, resolved.args.mpirun_hostfile, request)
    hosts, started = _deepspeed_hosts(resolved, request)
    env = {**_deepspeed_env_files(), **started.environment()}
    if not command.options.dry_run:
        say(f"starting {listed(hosts)} with {name}")
    if name == "pdsh":
        return _over_ssh(command, request, hosts, env)
    if name == "slurm":
        prefix, env = commands.srun_on(hosts), commands.for_srun(env)
    elif name == "openmpi":
        prefix = commands.open_mpi_on(_mpirun(open_mpi=True), hosts, commands.carried(env))
    elif name in _HYDRA:
        prefix = commands.hydra_on(_mpirun(open_mpi=False), hosts)
    else:
        known = listed(("pdsh", "standard", "openmpi", *_HYDRA, "slurm", "nossh"))
        raise LaunchError(f"--deepspeed_multinode_launcher {name} is not one of {known}.")
    return [Spec(name, prefix + command.again(), env)]


def _read(path: str, what: str) -> str:
    return textfile.read(path, f"the {what}", _MAX_FILE).decode(errors="replace")


def _mpirun(open_mpi: bool | None = None) -> str:
    """Debian installs both families side by side, each under a suffix."""
    names = ("mpirun", "mpiexec", "mpirun.openmpi", "mpiexec.hydra")
    for name in filter(shutil.which, names):
        if open_mpi in (None, is_open_mpi(name)):
            return name
    family = {None: "", True: " of Open MPI", False: " of MPICH, MVAPICH or Intel MPI"}[open_mpi]
    raise LaunchError(f"this command needs the mpirun{family}, and it is not on the PATH.")


def _mpirun_per_rank(command: Command, path: str, request: Request) -> list[Spec]:
    """One MPI task per rank, as under Accelerate, so that scripts can use `MPI.COMM_WORLD`."""
    hosts = list(hostfile.parse(_read(path, "hostfile"), path))
    wiring = request.merged
    machines = wiring.num_machines or 1
    ranks = wiring.num_processes or machines
    if ranks % machines or machines > len(hosts):
        raise LaunchError(
            f"{counted(ranks, 'rank')} cannot be spread evenly over {counted(machines, 'machine')} "
            f"with the {counted(len(hosts), 'host')} of {path}. Correct --num_processes or "
            "--num_machines."
        )
    program, env = _mpirun(), Started().environment()
    carried = commands.carried(env) if is_open_mpi(program) else None
    prefix = commands.mpirun_per_rank(program, hosts[:machines], ranks // machines, carried)
    return [Spec(program, prefix + command.again(), env)]


def _deepspeed_hosts(resolved: Resolved, request: Request) -> tuple[list[str], Started]:
    args, path = resolved.args, resolved.args.deepspeed_hostfile
    slots = hostfile.parse(_read(path, "hostfile"), path)
    exclude = args.deepspeed_exclusion_filter or ""
    include = "" if exclude else args.deepspeed_inclusion_filter or ""
    if include or exclude:
        from deepspeed.launcher.runner import parse_inclusion_exclusion

        try:
            chosen = parse_inclusion_exclusion(slots, include, exclude)
        except ValueError as error:
            raise LaunchError(f"the host filter does not fit {path}: {error}") from error
        if not chosen:
            raise LaunchError(f"the host filter leaves none of the hosts of {path}.")
        return list(chosen), Started(list(chosen.values()))
    machines = request.merged.num_machines or 1
    if len(slots) < machines:
        raise LaunchError(
            f"{request.quote('num_machines')}, but {path} has {counted(len(slots), 'host')}. "
            "Add the others to it."
        )
    if len(slots) > machines:
        warn(
            f"{path} has {len(slots)} hosts; {request.quote('num_machines')} takes the first ones."
        )
    return list(slots)[:machines], Started()


def _deepspeed_env_files() -> dict[str, str]:
    """The user's own `.deepspeed_env`, which DeepSpeed's launchers export on every host."""
    found = {}
    for folder in (os.path.expanduser("~"), os.curdir):
        path = os.path.join(folder, os.environ.get("DS_ENV_FILE", ".deepspeed_env"))
        for line in _read(path, "variable file").splitlines() if os.path.isfile(path) else ():
            name, equals, value = line.strip().partition("=")
            if equals and name.isidentifier():
                found[name] = value
    # Accelerate appends the whole environment to that file on each launch. So the shell's
    # values win, and its own settings from earlier launches are left out.
    stale = ("ACCELERATE_", variables.PRIVATE_PREFIX)
    return {name: found[name] for name in commands.carried(found) if not name.startswith(stale)}


def _over_ssh(
    command: Command, request: Request, hosts: list[str], env: dict[str, str]
) -> list[Spec]:
    """pdsh's job. The environment goes through stdin, to keep tokens off command lines."""
    address = request.merged.main_process_ip or _ssh_host_name(hosts[0])
    specs = []
    for index, host in enumerate(hosts):
        wiring = [f"--num_machines={len(hosts)}", f"--machine_rank={index}"]
        argv = command.again()
        split = len(argv) - len(command.script)
        argv[split:split] = [*wiring, f"--main_process_ip={address}"]
        order = {
            "argv": argv,
            "env": {name: env[name] for name in commands.carried(env)},
            "cwd": os.getcwd(),
        }
        ssh = commands.ssh_to(host, env, [sys.executable, "-c", _REMOTE])
        feed, shown = json.dumps(order).encode() + b"\n", f"over ssh on {host}: {shlex.join(argv)}"
        specs.append(Spec(f"ssh to {host}", ssh, env, feed=feed, shown=shown))
    return specs


def _ssh_host_name(host: str) -> str:
    """A hostfile may name an alias from the user's ssh config."""
    if shutil.which("ssh"):
        for line in subprocess.run(["ssh", "-G", host], capture_output=True).stdout.splitlines():
            if line.startswith(b"hostname "):
                return os.fsdecode(line.split()[1])
    return host


# ssh passes on no signals, so the end of stdin tells the far side to stop.
_REMOTE = """
import json, os, subprocess, sys, threading
order = json.loads(sys.stdin.readline())
child = subprocess.Popen(
    order["argv"], env={**os.environ, **order["env"]}, cwd=order["cwd"], stdin=subprocess.DEVNULL
)
threading.Thread(target=lambda: (os.read(0, 1), child.terminate()), daemon=True).start()
code = child.wait()
sys.exit(code if code >= 0 else 128 - code)
"""
