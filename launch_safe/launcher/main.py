"""Decides whether a launcher runs ranks, starts the other launchers, or calls Accelerate."""

from __future__ import annotations

import os
import secrets
import tempfile
from dataclasses import replace

from launch_safe import cluster
from launch_safe.distributed import nested_launch
from launch_safe.launcher import (
    accelerate_cli,
    machine,
    output,
    remote_start,
    worker_spec,
    wrapper_link,
)
from launch_safe.launcher.accelerate_cli import AccelerateArgs, Mode
from launch_safe.launcher.agent import Agent
from launch_safe.launcher.command import Command
from launch_safe.launcher.processes import Spec
from launch_safe.protocol import variables
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Allocation, Environment, Placement, Request
from launch_safe.topology import locate
from launch_safe.util.log import debug
from launch_safe.util.messages import say, warn
from launch_safe.util.polling import poll

# How long a batch script gets to start the other machines itself.
_PEER_START_WAIT = 3.0


def launch(command: Command) -> int:
    if other := command.other:
        request = other.request
        resolved = AccelerateArgs(Mode.SIMPLE if other.is_plain else Mode.TORCHRUN, other.args)
        if output.needs_stock(other.args):
            raise LaunchError("under launch-safe, --tee, --redirects and --log_dir need torch 2.3.")
    else:
        request = accelerate_cli.read_request(command.args)
        resolved = accelerate_cli.resolve(command.args)
    request = wrapper_link.shrunk(request)
    if resolved.mode == Mode.STOCK and accelerate_cli.is_supported():
        return _run_stock(command, resolved)
    if resolved.mode == Mode.STOCK or output.needs_stock(command.args):
        reason = "--tee and --log_dir need torch 2.3"
        if resolved.mode == Mode.STOCK:
            reason = "this Accelerate has changed inside"
        warn(f"{reason}, so the job runs with --via accelerate.")
        command = replace(command, options=replace(command.options, via="accelerate"))

    # A launcher inside a rank is no task of the step that the rank belongs to.
    nested = os.environ.get(variables.STEP) == cluster.step_of(os.environ)
    if nested and variables.guard_is_on(nested_launch.NAME) and not command.options.dry_run:
        _refuse_copies(command, request, resolved)
    env = {} if nested else cluster.corrected_env(os.environ, machine.ancestors())
    if (started := remote_start.started()) and started.nodes:
        place = {"num_machines": started.nodes, "machine_rank": started.node}
        flags = replace(request.flags, main_process_ip=started.address, **place)
        request = replace(request, flags=flags)
    task = cluster.detect(env)
    debug("task: %s; inside a rank: %s; started by a launcher: %s", task, nested, bool(started))
    if command.deepspeed and (starter := command.deepspeed.starter):
        wrapper_link.detach(command.options)
        hosts = command.deepspeed.hosts
        return remote_start.on_hosts(command, request, starter, list(hosts), list(hosts.values()))
    if not started and (launcher := remote_start.hostfile_launcher(resolved, request, task)):
        wrapper_link.detach(command.options)
        if request.flags.machine_rank:
            say(f"machine 0 starts every node with {launcher}; nothing to do on this one")
            return 0
        return remote_start.from_hostfile(command, resolved, request, launcher)

    allocation = cluster.scheduler(env).allocation()
    if started and task:
        located = locate.Located(task)
    elif not other and _torchrun_joins(command, request, resolved.mode, env, task):
        if locate.is_elastic(env, request):
            warn(
                f"PET_NNODES={env['PET_NNODES']} makes the job elastic, so Accelerate runs it, "
                "without guarded checkpoints or reports. For those, set one number of nodes."
            )
            return _run_stock(command, resolved)
        request, located = locate.by_torchrun_variables(env, request)
    else:
        shell = _shell(request, resolved, allocation) if allocation and not task else locate.Shell()
        located = locate.locate(request, task, allocation, shell)
    if located.note:
        warn(located.note)
    placement = located.outcome
    debug("located as %s", placement)
    if placement == locate.LOCAL and not task and (note := locate.unjoined_tasks(env, request)):
        warn(note)
    if isinstance(placement, locate.StartStep):
        assert allocation
        return remote_start.in_allocation(command, allocation, placement.nodes)
    is_whole_step = task and (placement == task or task.tasks == placement.tasks == 1)
    if is_whole_step and not (command.options.dry_run or command.is_doctor):
        wrapper_link.attach(command.options, resolved.args.max_restarts)
    else:
        wrapper_link.detach(command.options)
    slots = started.slots[placement.task or 0] if started and started.slots else None
    if command.deepspeed:
        slots = command.deepspeed.slots
    with wrapper_link.reporting_errors():
        return Agent(command, request, resolved, placement, slots).run()


def _torchrun_joins(
    command: Command, request: Request, mode: Mode, env: Environment, task: Placement | None
) -> bool:
    """Return whether `accelerate launch` would make one job of the nodes that PET_* describes."""
    if task and task.tasks > 1 and "PET_NODE_RANK" not in env:
        return False
    if not locate.torchrun_describes_job(env, request):
        return False
    processes = request.merged.num_processes
    if processes == 1:  # `mode` is for two.
        mode = accelerate_cli.resolve(command.args, tasks=1).mode
    return mode != Mode.SIMPLE or (processes or 1) > 1


def _count_gpus(resolved: AccelerateArgs) -> int:
    gpus = machine.visible_gpus(os.environ, *machine.devices(), resolved.args.gpu_ids)
    return 0 if resolved.on_cpu else len(gpus.labels)


def _refuse_copies(command: Command, request: Request, resolved: AccelerateArgs) -> None:
    processes = request.merged.num_processes or request.machines * max(_count_gpus(resolved), 1)
    if command.deepspeed and command.deepspeed.hosts:
        processes = sum(map(len, command.deepspeed.hosts.values()))
    elif request.counts_per_node and request.merged.num_processes:
        processes *= request.machines
    script = nested_launch.spelled(command.args.module, command.args.no_python, command.script)
    try:
        nested_launch.refuse_copies(nested_launch.outer_job(), script, processes, request.machines)
    except SystemExit:  # It has said why. A launcher ends without Python's own shutdown.
        raise LaunchError("") from None


def _shell(request: Request, resolved: AccelerateArgs, allocation: Allocation) -> locate.Shell:
    host, peers = cluster.scheduler(os.environ).node_name(), None
    if request.machines > 1 and request.merged.machine_rank == 0 and request.merged.main_process_ip:
        peers = poll(lambda: machine.shell_starts_peers(allocation.job), timeout=_PEER_START_WAIT)
    on_node = bool({host, host.partition(".")[0]} & set(allocation.hosts))
    return locate.Shell(_count_gpus(resolved), machine.cores(), on_node, bool(peers))


def _run_stock(command: Command, resolved: AccelerateArgs) -> int:
    """Let Accelerate place the processes of a TPU, SageMaker or elastic job, with our guards."""
    wrapper_link.detach(command.options)
    if command.options.dry_run:
        return remote_start.run(command, [Spec("accelerate launch", command.stock(), {})])
    scratch, env = tempfile.mkdtemp(prefix="launch-safe-"), dict(os.environ)
    worker_spec.add_guards(env, command.options, scratch, secrets.token_hex(8))
    env[variables.OWNER] = variables.NO_RANK
    argv = command.stock(*accelerate_cli.clean_files(command.args, resolved, scratch))
    specs = [Spec("accelerate launch", argv, env)]
    return remote_start.supervise(specs, scratch, on_terminal=os.isatty(0)).code
