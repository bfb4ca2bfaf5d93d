"""Decides what this invocation is, and runs it."""

from __future__ import annotations

import os
import secrets
import socket
import tempfile

from launch_safe import variables
from launch_safe.coordination.waiting import poll
from launch_safe.guards import deaths, hook, nested_launcher
from launch_safe.launcher import hostfiles, machine, rank_env, start
from launch_safe.launcher.output import logs
from launch_safe.launcher.processes import Spec
from launch_safe.launcher.settings import bridge
from launch_safe.launcher.settings.bridge import Resolved
from launch_safe.launcher.settings.command import Command
from launch_safe.launcher.task import TaskLauncher
from launch_safe.messages import LaunchError, say, warn
from launch_safe.topology import locate, slurm, torchrun
from launch_safe.topology.records import Environment, Placement, Request
from launch_safe.topology.slurm import Allocation

# How long a batch script gets to start the other machines itself.
_PEER_START_WAIT = 3.0


def launch(command: Command) -> int:
    request = bridge.read_request(command.args)
    resolved = bridge.resolve(command.args)
    if resolved.mode == bridge.STOCK and bridge.recognised():
        return _run_stock(command, resolved)
    if resolved.mode == bridge.STOCK:
        warn("this Accelerate has changed inside, so the job runs with --via accelerate.")
        command = command.via_accelerate()
    elif logs.needs_stock(command.args):
        warn("--tee and --log_dir need torch 2.3, so the job runs with --via accelerate.")
        command = command.via_accelerate()

    # A launcher inside a rank is no task of the step that the rank belongs to.
    nested = os.environ.get(variables.STEP) == rank_env.step_of(os.environ)
    if nested and hook.is_on(nested_launcher.NAME) and not command.options.dry_run:
        _refuse_copies(command, request, resolved)
    env = {} if nested else machine.scheduler_environment(os.environ)
    started = start.Started.read(os.environ)
    step = locate.detect(env)
    launcher = None if started else hostfiles.hostfile_launcher(resolved, request)
    if launcher and hostfiles.is_given_once(launcher, request, step):
        if request.flags.machine_rank:
            say(f"machine 0 starts every node with {launcher}; nothing to do on this one")
            return 0
        return start.run(command, hostfiles.from_hostfile(command, resolved, request, launcher))

    allocation = slurm.allocation(env)
    if started and step:
        located = locate.Located(step)
    elif _torchrun_joins(command, request, resolved, env, step):
        if torchrun.is_elastic(env, request):
            warn(
                f"PET_NNODES={env['PET_NNODES']} makes the job elastic, so Accelerate runs it, "
                "without guarded checkpoints or reports. For those, set one number of nodes."
            )
            return _run_stock(command, resolved)
        request, located = locate.by_torchrun_variables(env, request)
    else:
        in_shell = allocation and not step
        shell = _shell(request, resolved, allocation) if allocation and in_shell else locate.Shell()
        located = locate.locate(request, step, allocation, shell)
    if located.note:
        warn(located.note)
    placement = located.outcome
    if placement == locate.LOCAL and not step and (note := locate.unjoined_tasks(env, request)):
        warn(note)
    if isinstance(placement, locate.StartStep):
        assert allocation
        return start.run(command, start.step(command, allocation, placement.nodes))
    slots = started.slots[placement.task or 0] if started and started.slots else None
    return TaskLauncher(command, request, resolved, placement, slots).run()


def _torchrun_joins(
    command: Command, request: Request, resolved: Resolved, env: Environment, step: Placement | None
) -> bool:
    """Whether `accelerate launch` would make one job of the nodes that PET_* describes."""
    if step and step.tasks > 1 and "PET_NODE_RANK" not in env:
        return False
    if not torchrun.describes_job(env, request):
        return False
    processes = request.merged.num_processes
    if processes == 1:  # `resolved` is for two.
        resolved = bridge.resolve(command.args, tasks=1)
    return resolved.mode != bridge.SIMPLE or (processes or 1) > 1


def _gpus(resolved: Resolved) -> int:
    gpus = machine.visible_gpus(os.environ, *machine.devices(), resolved.args.gpu_ids)
    return 0 if resolved.on_cpu else len(gpus.labels)


def _refuse_copies(command: Command, request: Request, resolved: Resolved) -> None:
    machines = request.merged.num_machines or 1
    processes = request.merged.num_processes or machines * max(_gpus(resolved), 1)
    script = nested_launcher.spelled(command.args.module, command.args.no_python, command.script)
    try:
        nested_launcher.refuse_copies(nested_launcher.outer_job(), script, processes, machines)
    except SystemExit:  # It has said why. A launcher ends without Python's own shutdown.
        raise LaunchError("") from None


def _shell(request: Request, resolved: Resolved, allocation: Allocation) -> locate.Shell:
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    wiring = request.merged
    peers = None
    if (wiring.num_machines or 1) > 1 and wiring.machine_rank == 0 and wiring.main_process_ip:
        peers = poll(lambda: machine.shell_starts_peers(allocation.job), timeout=_PEER_START_WAIT)
    return locate.Shell(
        gpus=_gpus(resolved),
        cores=machine.cores(),
        on_node=bool({host, host.partition(".")[0]} & set(allocation.hosts)),
        peers_started=bool(peers),
    )


def _run_stock(command: Command, resolved: Resolved) -> int:
    """TPU, SageMaker and elastic jobs: Accelerate places the processes, and we add the guards."""
    if command.options.dry_run:
        return start.run(command, [Spec("accelerate launch", command.stock(), {})])
    scratch, env = tempfile.mkdtemp(prefix="launch-safe-"), dict(os.environ)
    rank_env.add_guards(env, command.options, scratch, secrets.token_hex(8))
    env[variables.OWNER] = deaths.NO_RANK
    argv = command.stock(*bridge.clean_files(command.args, resolved, scratch))
    specs = [Spec("accelerate launch", argv, env)]
    return start.supervise(specs, scratch, on_terminal=os.isatty(0)).code
