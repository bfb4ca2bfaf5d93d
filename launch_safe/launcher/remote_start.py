"""Starts the launchers of all nodes, for a command that is given once.

It runs in an allocation without srun, or has `--mpirun_hostfile` or a DeepSpeed hostfile.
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

from launch_safe import cluster
from launch_safe.cluster import block_sigterm, commands
from launch_safe.cluster.base import Start
from launch_safe.launcher import signals, summary
from launch_safe.launcher.accelerate_cli import AccelerateArgs, Mode
from launch_safe.launcher.command import Command
from launch_safe.launcher.control import LocalControl
from launch_safe.launcher.processes import Processes, Spec
from launch_safe.launcher.reaper import Reaper
from launch_safe.launcher.supervisor import Supervisor
from launch_safe.protocol import codec, variables
from launch_safe.protocol.attempt import AttemptResult
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Allocation, Placement, RemoteStart, Request, Starter
from launch_safe.topology.hosts import parse_hostfile
from launch_safe.util import textfile
from launch_safe.util.log import debug
from launch_safe.util.messages import counted, listed, say, warn

_MAX_FILE = 4_000_000
# Runs on the far side of ssh. That passes on no signals, so the end of stdin tells it to stop.
_REMOTE = """
import json, os, subprocess, sys, threading
argv, env, cwd = json.loads(sys.stdin.readline())
child = subprocess.Popen(argv, env={**os.environ, **env}, cwd=cwd, stdin=subprocess.DEVNULL)
threading.Thread(target=lambda: (os.read(0, 1), child.terminate()), daemon=True).start()
code = child.wait()
sys.exit(code if code >= 0 else 128 - code)
"""


def supervise(specs: list[Spec], scratch: str, on_terminal: bool = False) -> AttemptResult:
    """Run programs that are no ranks. `scratch` is removed afterwards."""
    reaper = Reaper(scratch)
    signals.handle_all()
    processes = Processes(reaper, on_terminal, ignores_requests=True)
    result = Supervisor(processes, LocalControl(), socket.gethostname()).run(specs)
    reaper.close()
    return result


def run(command: Command, specs: list[Spec]) -> int:
    """Run the programs that start the job, and end as they do."""
    argv = specs[0].argv
    if not shutil.which(argv[0]):
        raise LaunchError(
            f"this command needs {argv[0]} to start the other nodes, and it is not on the PATH. "
            "Install it, or start launch-safe on every node yourself."
        )
    if command.options.dry_run:
        plan = {"version": summary.JSON_VERSION, "action": "start"}
        text = "\n".join(spec.shown or shlex.join(spec.argv) for spec in specs)
        if command.options.json:
            text = json.dumps(plan | {"commands": [spec.argv for spec in specs]})
        print(text, flush=True)
        return 0
    debug("starting the other launchers with %d of %s", len(specs), argv[0])
    if len(specs) == 1 and not specs[0].feed:
        if argv[0].startswith("mpi") and commands.is_open_mpi(argv[0]):
            argv = [*block_sigterm.FOR_MPIRUN, *argv]
        sys.stdout.flush()
        os.execvpe(argv[0], argv, specs[0].env)
    result = supervise(specs, tempfile.mkdtemp(prefix="launch-safe-"))
    if result.code == 255:
        say(f"error: {result.text}. Check that ssh reaches that host without a password.")
    return result.code


def _run_behind(start: Start, command: Command) -> int:
    """Run the command again, behind srun, mpirun or the like."""
    prefix, env = start
    return run(command, [Spec(prefix[0], prefix + command.again(), env)])


def started() -> RemoteStart | None:
    """Return what this launcher was told, if another one has started it."""
    text = os.environ.get(variables.STARTED)
    return None if text is None else codec.loads(RemoteStart, text)


def _environment(command: Command, slots: list[list[int]] | None = None) -> dict[str, str]:
    """Return the other launchers' variables. Each asks the front end for its own."""
    env = {name: value for name, value in os.environ.items() if name not in command.added}
    return {**env, variables.STARTED: codec.dumps(RemoteStart(slots))}


def in_allocation(command: Command, allocation: Allocation, nodes: int) -> int:
    prefix, env = cluster.scheduler(_environment(command)).start_step(allocation, nodes)
    say(f"starting {prefix[0]} on {counted(nodes, 'node')} of {allocation}")
    return _run_behind((prefix, env), command)


def hostfile_launcher(
    resolved: AccelerateArgs, request: Request, task: Placement | None
) -> str | None:
    """Return the launcher with which Accelerate would start every node from here.

    There is none if a scheduler, or a loop of one-node steps, runs the command on every node.
    """
    launcher = resolved.deepspeed_launcher if request.machines > 1 else None
    if resolved.mode == Mode.SIMPLE and getattr(resolved.args, "mpirun_hostfile", None):
        launcher = "mpirun"
    in_loop = task and task.kind == Starter.STEP and request.flags.machine_rank is not None
    is_everywhere = (task and task.tasks != 1) or (in_loop and launcher != "pdsh")
    return None if is_everywhere or launcher == "nossh" else launcher


def from_hostfile(
    command: Command, resolved: AccelerateArgs, request: Request, launcher: str
) -> int:
    if launcher == "mpirun":
        start = _mpirun_per_rank(resolved.args.mpirun_hostfile, request, _environment(command))
        return _run_behind(start, command)
    hosts, slots = _deepspeed_hosts(resolved, request)
    # Accelerate appends the whole environment to that file on each launch. So the shell's
    # values win, and its own settings from earlier launches are left out.
    found = deepspeed_env_files()
    for name in commands.carried(found):
        if not name.startswith(("ACCELERATE_", variables.PRIVATE_PREFIX)):
            os.environ.setdefault(name, found[name])
    return on_hosts(command, request, launcher, hosts, slots)


def on_hosts(
    command: Command,
    request: Request,
    launcher: str,
    hosts: list[str],
    slots: list[list[int]] | None,
) -> int:
    """Start a launcher on each host. `launcher` is DeepSpeed's name for the program that does."""
    env = _environment(command, slots)
    if not command.options.dry_run:
        say(f"starting {listed(hosts)} with {launcher}")
    if launcher == "pdsh":
        return run(command, _over_ssh(command, request, hosts, slots, env))
    return _run_behind(commands.per_host(launcher, hosts, env), command)


def read_hostfile(path: str) -> dict[str, int]:
    return parse_hostfile(textfile.read(path, "the hostfile", _MAX_FILE), path)


def _mpirun_per_rank(path: str, request: Request, env: dict[str, str]) -> Start:
    """Start one MPI task per rank, as Accelerate does, so that scripts can use `COMM_WORLD`."""
    hosts, machines = list(read_hostfile(path)), request.machines
    ranks = request.merged.num_processes or machines
    if ranks % machines or machines > len(hosts):
        raise LaunchError(
            f"{counted(ranks, 'rank')} cannot be spread evenly over {counted(machines, 'machine')} "
            f"with the {counted(len(hosts), 'host')} of {path}. Correct --num_processes or "
            "--num_machines."
        )
    return commands.per_rank(hosts[:machines], ranks // machines, env)


def _deepspeed_hosts(
    resolved: AccelerateArgs, request: Request
) -> tuple[list[str], list[list[int]] | None]:
    """Return the hosts and, under a host filter, the devices of each."""
    args, path = resolved.args, resolved.args.deepspeed_hostfile
    slots = read_hostfile(path)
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
        return list(chosen), list(chosen.values())
    asked, has = request.quote("num_machines"), f"{path} has {counted(len(slots), 'host')}"
    if len(slots) < request.machines:
        raise LaunchError(f"{asked}, but {has}. Add the others to it.")
    if len(slots) > request.machines:
        warn(f"{has}; {asked} takes the first ones.")
    return list(slots)[: request.machines], None


def deepspeed_env_files() -> dict[str, str]:
    """Read the user's own `.deepspeed_env`, which DeepSpeed's launchers export on every host."""
    found: dict[str, str] = {}
    for folder in (os.path.expanduser("~"), os.curdir):
        path = os.path.join(folder, os.environ.get("DS_ENV_FILE", ".deepspeed_env"))
        text = textfile.read(path, "the variable file", _MAX_FILE) if os.path.isfile(path) else ""
        found.update(line.strip().partition("=")[::2] for line in text.splitlines() if "=" in line)
    return found


def _over_ssh(
    command: Command,
    request: Request,
    hosts: list[str],
    slots: list[list[int]] | None,
    env: dict[str, str],
) -> list[Spec]:
    """Do pdsh's work. The environment goes through stdin, to keep tokens off command lines."""
    address = request.merged.main_process_ip or ssh_host_name(hosts[0])
    carried = {name: env[name] for name in commands.carried(env)}
    ssh = ["ssh", "-T", "-o", "BatchMode=yes", *shlex.split(env.get("PDSH_SSH_ARGS_APPEND", ""))]
    remote, specs = shlex.join([sys.executable, "-c", _REMOTE]), []
    for index, host in enumerate(hosts):
        argv = command.again()
        carried[variables.STARTED] = codec.dumps(RemoteStart(slots, index, len(hosts), address))
        feed = codec.dumps([argv, carried, os.getcwd()]).encode() + b"\n"
        shown = f"over ssh on {host}, as node {index}: {shlex.join(argv)}"
        over_ssh = [*ssh, "--", host, remote]
        specs.append(Spec(f"ssh to {host}", over_ssh, env, feed=feed, shown=shown))
    return specs


def ssh_host_name(host: str) -> str:
    """Resolve an alias from the user's ssh config, which a hostfile may name."""
    if shutil.which("ssh"):
        for line in subprocess.run(["ssh", "-G", host], capture_output=True).stdout.splitlines():
            if line.startswith(b"hostname "):
                return os.fsdecode(line.split()[1])
    return host
