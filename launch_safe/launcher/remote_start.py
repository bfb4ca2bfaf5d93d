"""Commands that are given once and must start the launchers of the other nodes themselves.

`--mpirun_hostfile` and DeepSpeed's launchers: from a hostfile to the commands that start it.
"""

from __future__ import annotations

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass

from launch_safe.launcher import accelerate_cli, summary
from launch_safe.launcher.accelerate_cli import AccelerateArgs
from launch_safe.launcher.command import Command
from launch_safe.launcher.control import LocalControl
from launch_safe.launcher.processes import Processes, Spec
from launch_safe.launcher.reaper import Reaper
from launch_safe.launcher.signals import Signals
from launch_safe.launcher.supervisor import Supervisor
from launch_safe.protocol import variables
from launch_safe.protocol.attempt import AttemptResult
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Allocation, Placement, Request
from launch_safe.submit import block_sigterm, mpirun, remote
from launch_safe.submit.mpirun import is_open_mpi
from launch_safe.topology.hosts import parse_hostfile
from launch_safe.util import textfile
from launch_safe.util.messages import counted, listed, say, warn


@dataclass(frozen=True)
class RemoteStart:
    """What a launcher learns from the one that started it."""

    slots: list[list[int]] | None = None  # each task's devices, under DeepSpeed's host filters

    @classmethod
    def read(cls, env: Mapping[str, str]) -> RemoteStart | None:
        return cls(**json.loads(env[variables.STARTED])) if variables.STARTED in env else None

    def environment(self) -> dict[str, str]:
        return {**os.environ, variables.STARTED: json.dumps(vars(self))}


def supervise(specs: list[Spec], scratch: str, on_terminal: bool = False) -> AttemptResult:
    """Run programs that are no ranks. `scratch` is removed afterwards."""
    reaper = Reaper(scratch)
    processes = Processes(reaper, on_terminal, deaf=True)
    verdict = Supervisor(processes, LocalControl(), Signals(), socket.gethostname()).run(specs)
    reaper.close()
    return verdict


def run(command: Command, specs: list[Spec]) -> int:
    """Run the programs that start the job, and end as they do."""
    for spec in specs:
        if not shutil.which(spec.argv[0]):
            raise LaunchError(
                f"this command needs {spec.argv[0]} to start the other nodes, and it is not on "
                "the PATH. Install it, or start launch-safe on every node yourself."
            )
    lines = [spec.shown or shlex.join(spec.argv) for spec in specs]
    if command.options.dry_run:
        plan = {
            "version": summary.JSON_VERSION,
            "action": "start",
            "commands": [s.argv for s in specs],
        }
        print(json.dumps(plan) if command.options.json else "\n".join(lines), flush=True)
        return 0
    if len(specs) == 1:
        argv = specs[0].argv
        if argv[0].startswith("mpi") and mpirun.is_open_mpi(argv[0]):
            argv = [*block_sigterm.FOR_MPIRUN, *argv]
        sys.stdout.flush()
        os.execvpe(argv[0], argv, specs[0].env)
    verdict = supervise(specs, tempfile.mkdtemp(prefix="launch-safe-"))
    if verdict.code == 255:
        say(f"error: {verdict.text}. Check that ssh reaches that host without a password.")
    return verdict.code


def srun_step(command: Command, allocation: Allocation, nodes: int) -> list[Spec]:
    say(f"starting srun on {counted(nodes, 'node')} of Slurm job {allocation.job}")
    srun = remote.srun_in_allocation(os.environ, allocation, nodes)
    return [Spec("srun", srun + command.again(), remote.for_srun(RemoteStart().environment()))]


_MAX_FILE = 4_000_000
_HYDRA = ("mpich", "mvapich", "impi")


def hostfile_launcher(resolved: AccelerateArgs, request: Request) -> str | None:
    """The name of the launcher with which Accelerate would start every node from here."""
    args = resolved.args
    if resolved.mode == accelerate_cli.SIMPLE and getattr(args, "mpirun_hostfile", None):
        return "mpirun"
    several = (request.merged.num_machines or 1) > 1
    if resolved.mode == accelerate_cli.DEEPSPEED and args.deepspeed_hostfile and several:
        launcher = args.deepspeed_multinode_launcher or "pdsh"
        return None if launcher in ("standard", "nossh") else launcher
    return None


def is_given_once(launcher: str, request: Request, placement: Placement | None) -> bool:
    """False if a scheduler, or a loop of one-node steps, already runs it on every node."""
    if placement is None:
        return True
    in_loop = placement.kind == "slurm" and request.flags.machine_rank is not None
    return placement.tasks == 1 and not (in_loop and launcher != "pdsh")


def from_hostfile(
    command: Command, resolved: AccelerateArgs, request: Request, name: str
) -> list[Spec]:
    if name == "mpirun":
        return _mpirun_per_rank(command, resolved.args.mpirun_hostfile, request)
    hosts, started = _deepspeed_hosts(resolved, request)
    env = {**_deepspeed_env_files(), **started.environment()}
    if not command.options.dry_run:
        say(f"starting {listed(hosts)} with {name}")
    if name == "pdsh":
        return _over_ssh(command, request, hosts, env)
    if name == "slurm":
        prefix, env = remote.srun_on(hosts), remote.for_srun(env)
    elif name == "openmpi":
        prefix = remote.open_mpi_on(_mpirun(open_mpi=True), hosts, remote.carried(env))
    elif name in _HYDRA:
        prefix = remote.hydra_on(_mpirun(open_mpi=False), hosts)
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
    hosts = list(parse_hostfile(_read(path, "hostfile"), path))
    wiring = request.merged
    machines = wiring.num_machines or 1
    ranks = wiring.num_processes or machines
    if ranks % machines or machines > len(hosts):
        raise LaunchError(
            f"{counted(ranks, 'rank')} cannot be spread evenly over {counted(machines, 'machine')} "
            f"with the {counted(len(hosts), 'host')} of {path}. Correct --num_processes or "
            "--num_machines."
        )
    program, env = _mpirun(), RemoteStart().environment()
    carried = remote.carried(env) if is_open_mpi(program) else None
    prefix = remote.mpirun_per_rank(program, hosts[:machines], ranks // machines, carried)
    return [Spec(program, prefix + command.again(), env)]


def _deepspeed_hosts(resolved: AccelerateArgs, request: Request) -> tuple[list[str], RemoteStart]:
    args, path = resolved.args, resolved.args.deepspeed_hostfile
    slots = parse_hostfile(_read(path, "hostfile"), path)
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
        return list(chosen), RemoteStart(list(chosen.values()))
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
    return list(slots)[:machines], RemoteStart()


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
    return {name: found[name] for name in remote.carried(found) if not name.startswith(stale)}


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
            "env": {name: env[name] for name in remote.carried(env)},
            "cwd": os.getcwd(),
        }
        ssh = remote.ssh_to(host, env, [sys.executable, "-c", _REMOTE])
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
