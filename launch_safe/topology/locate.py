"""Decides what one launcher is: a job of its own, a task of a larger one, or its starter.

Kubeflow describes a job to its pods with torchrun's PET_* variables. For one machine, Accelerate
leaves the node count, the node's number and the address to torchrun's parser, which reads those.
It still sets the ranks per node, the port and the backend.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import (
    Allocation,
    DistributedFlags,
    Environment,
    Placement,
    Request,
    Starter,
)
from launch_safe.topology.hosts import env_number
from launch_safe.util.messages import counted

LOCAL = Placement("this machine", Starter.LOCAL, one_node=True)
_C10D_PORT = 29400
# The variables of starters that we cannot join: MPI's process managers, Cray's PALS and ALPS, Flux,
# jsrun, and Kubernetes operators. Each shows several tasks if it is above this number.
_OTHER_STARTERS = {
    **dict.fromkeys(("PMI_SIZE", "PALS_LOCAL_SIZE", "FLUX_JOB_SIZE", "JSM_NAMESPACE_SIZE"), 1),
    **dict.fromkeys(("PMI_RANK", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE"), 0),
    **dict.fromkeys(("PET_NNODES", "WORLD_SIZE"), 1),
}


@dataclass(frozen=True)
class Shell:
    """What a batch or salloc shell can tell about itself."""

    gpus: int = 0
    cores: int = 1
    on_node: bool = True  # false for salloc on a login host
    peers_started: bool = False  # it runs an srun or ssh that may be starting other machines


@dataclass(frozen=True)
class StartStep:
    """Nobody has started the other nodes: start a step on this many."""

    nodes: int


@dataclass(frozen=True)
class Located:
    outcome: Placement | StartStep
    note: str | None = None


def locate(
    request: Request, step: Placement | None, allocation: Allocation | None, shell: Shell
) -> Located:
    _check_counts(request)
    if step:
        return _in_step(request, step, allocation)
    if allocation:
        return _in_shell(request, allocation, shell)
    if request.machines > 1 and not request.is_one_process:
        return Located(_by_flags(request, None))
    return Located(LOCAL)


def unjoined_tasks(env: Environment, request: Request) -> str | None:
    """Return a warning for a launcher that runs alone, although its starter has more tasks."""
    if request.is_one_process or request.flags.num_machines == 1:
        return None
    nodes, node, address = map(request.flag, ("num_machines", "machine_rank", "main_process_ip"))
    for name, most in _OTHER_STARTERS.items():
        value = env.get(name, "").rpartition(":")[2]
        if value.isdecimal() and int(value) > most:
            return (
                f"{name}={env[name]} says that this is one of several tasks, but launch-safe "
                "does not join them, so each may train its own copy. For one job, pass "
                f"{nodes}, {node} and {address}. If copies are meant, pass {nodes} 1."
            )
    return None


def _check_counts(request: Request) -> None:
    for name in ("num_processes", "num_machines"):
        value = getattr(request.merged, name)
        if value is not None and value < 1:
            raise LaunchError(f"{request.quote(name)} is no count. Use 1 or more, or leave it out.")
    port = request.merged.main_process_port
    if port is not None and not 0 <= port < 2**16:
        raise LaunchError(f"{request.quote('main_process_port')} is no port. Use 0 to 65535.")


def _in_step(request: Request, step: Placement, allocation: Allocation | None) -> Located:
    flags, merged, machines = request.flags, request.merged, request.machines
    # torchrun and `deepspeed` call each of their launchers a node, also on one host.
    is_one_machine = flags.num_machines == 1 and (request.launcher or not step.one_node)
    if request.is_one_process or is_one_machine:
        alone = request.quote("num_processes" if request.is_one_process else "num_machines")
        if request.launcher == "torchrun":
            alone += " or --standalone"
        note = (
            f"{alone}: each of the {step.tasks} tasks of {step.source} "
            "is a job of its own. Leave it out to make them one job."
        )
        return Located(LOCAL, note if step.tasks > 1 and step.task == 0 else None)
    if machines > step.tasks:
        room = allocation is None or machines <= len(allocation.hosts)
        described = merged.main_process_ip and (room or merged.machine_rank)
        if flags.machine_rank is not None or (step.tasks == 1 and described):
            return Located(_by_flags(request, allocation))
    return Located(step)


def _in_shell(request: Request, allocation: Allocation, shell: Shell) -> Located:
    machines, nodes, scheduler = request.machines, len(allocation.hosts), allocation.scheduler
    if request.is_one_process:
        return Located(LOCAL)
    if machines > 1:
        across_allocations = machines > nodes and request.flags.machine_rank is not None
        if request.merged.machine_rank or shell.peers_started or across_allocations:
            return Located(_by_flags(request, allocation))
        if machines > nodes and request.flags.num_machines:
            raise LaunchError(
                f"{request.quote('num_machines')} is more than the {counted(nodes, 'node')} of "
                f"{allocation}. Ask {scheduler} for more nodes, or leave the flag out."
            )
        if nodes > 1 or not shell.on_node:
            return Located(StartStep(min(machines, nodes)))
        note = f"{request.quote('num_machines')}, but {allocation} has 1 node."
        return Located(LOCAL, f"{note} Following {scheduler}.")
    if nodes == 1:
        return Located(LOCAL)
    if request.flags.num_machines is None and (needed := _nodes_for(request, allocation, shell)):
        return Located(StartStep(needed))
    return Located(
        LOCAL,
        f"{allocation} has {nodes} nodes, and this command runs on this host alone. "
        f"To use them all, put srun before it or pass {request.flag('num_machines')} {nodes}.",
    )


def _nodes_for(request: Request, allocation: Allocation, shell: Shell) -> int | None:
    """Return how many nodes --num_processes asks for, if this host alone cannot be meant."""
    ranks, nodes = request.flags.num_processes, len(allocation.hosts)
    if not ranks or request.counts_per_node:
        return None
    fits_cores = ranks <= shell.cores and ranks != allocation.tasks
    if shell.on_node and (ranks <= shell.gpus if shell.gpus else fits_cores):
        return None
    gpus = shell.gpus if shell.on_node else allocation.gpus_per_node
    return min(nodes, ranks // gpus if gpus and ranks % gpus == 0 else ranks)


def _by_flags(request: Request, allocation: Allocation | None) -> Placement:
    merged, machines = request.merged, request.machines
    if not merged.main_process_ip and not allocation:
        raise LaunchError(
            f"{request.quote('num_machines')}, but nothing says where the others are. Start this "
            f"command with srun or mpirun, or give every machine {request.flag('main_process_ip')} "
            f"and its own {request.flag('machine_rank')}."
        )
    task = None if request.by_arrival and merged.main_process_ip else merged.machine_rank
    if task is None and not merged.main_process_ip:
        needed = request.flag("main_process_ip" if request.group else "machine_rank")
        raise LaunchError(f"{request.quote('num_machines')} needs {needed} here.")
    if task is not None and not 0 <= task < machines:
        raise LaunchError(
            f"{request.quote('machine_rank')} does not fit {request.quote('num_machines')}. "
            f"Number the machines from 0 to {machines - 1}."
        )
    # The machines may spell the address differently, and may be in different allocations.
    job = allocation.job if allocation and not merged.main_process_ip else ""
    return Placement(
        source="order of arrival" if task is None else request.flag("machine_rank"),
        kind=Starter.FLAGS,
        task=task,
        tasks=machines,
        job=f"flags {machines} {job}{request.group}",
        hosts=allocation.hosts if allocation else (),
    )


def _node_range(env: Environment) -> tuple[int, int]:
    """Read PET_NNODES=2, or 1:4 for an elastic job."""
    text = env.get("PET_NNODES") or "1"
    if not (match := re.fullmatch(r"\s*([0-9]+)(?::([0-9]+))?\s*", text)):
        raise LaunchError(f"PET_NNODES is {text!r}. Set it to the number of nodes, or unset it.")
    return int(match[1]), int(match[2] or match[1])


def torchrun_describes_job(env: Environment, request: Request) -> bool:
    is_standalone = env.get("PET_STANDALONE", "0") != "0"
    return request.machines <= 1 and not is_standalone and _node_range(env)[1] > 1


def is_elastic(env: Environment, request: Request) -> bool:
    """Return whether torchrun would start with fewer nodes than the most. `static` does not."""
    fewest, most = _node_range(env)
    return fewest < most and request.by_arrival


def by_torchrun_variables(env: Environment, request: Request) -> tuple[Request, Located]:
    """Locate a command that Accelerate would hand to torchrun, if `torchrun_describes_job`.

    It reads PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=job-0.job into the request.
    PET_RDZV_ENDPOINT=job-0.job:29400 takes the place of the address and the port.
    """
    address, port = env.get("PET_MASTER_ADDR") or "127.0.0.1", request.merged.main_process_port
    if match := re.fullmatch(r"\[?(.+?)]?(?::([0-9]+))?", env.get("PET_RDZV_ENDPOINT", "").strip()):
        address, port = match[1], int(match[2] or _C10D_PORT)
    fewest, nodes = _node_range(env)
    node = env_number(env, "PET_NODE_RANK") if "PET_NODE_RANK" in env else 0
    if node >= nodes:
        raise LaunchError(
            f"PET_NODE_RANK={node} does not fit PET_NNODES={env['PET_NNODES']}. "
            f"Number the nodes from 0 to {nodes - 1}."
        )
    flags = DistributedFlags(request.flags.num_processes, nodes, node, address, port)
    # An elastic job gives its nodes an endpoint and no numbers.
    by_arrival = request.by_arrival or ("PET_NODE_RANK" not in env and match is not None)
    request = Request(flags, request.config, by_arrival, counts_per_node=True)
    _check_counts(request)
    note = f"PET_NNODES is {fewest}:{nodes}. The job is not elastic, and waits for {nodes} nodes."
    placement = replace(_by_flags(request, None), source="torchrun's PET_* variables")
    return request, Located(placement, note if fewest < nodes else None)
