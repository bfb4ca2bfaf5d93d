"""Finds the scheduler whose job this is, and the program that has started this task.

That is the scheduler itself, Open MPI, or Hydra, the mpirun of MPICH, Intel MPI and MVAPICH.
"""

from __future__ import annotations

import re

from launch_safe.cluster.base import Ancestors, Scheduler
from launch_safe.cluster.pbs import Pbs
from launch_safe.cluster.slurm import Slurm
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Environment, Placement, Starter
from launch_safe.topology.hosts import env_number, expand_hostlist

# The first that is present counts. A scheduler comes before those whose variables it imitates.
SCHEDULERS: tuple[type[Scheduler], ...] = (Slurm, Pbs)
_CONTROL_PORT = "HYDRA_CONTROL_PORT"  # not Hydra's own: `corrected_env` gives it
# Rank, size, local rank, local size. `srun --mpi=pmi2` sets PMI_RANK without the local pair.
_HYDRA_SPELLINGS = (
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    tuple(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
)


def scheduler(env: Environment) -> Scheduler:
    """Return the scheduler whose job this process is in."""
    candidates = (kind(env) for kind in SCHEDULERS)
    return next((each for each in candidates if each.is_present()), Scheduler(env))


def corrected_env(env: Environment, ancestors: Ancestors) -> dict[str, str]:
    """Return `env` for `detect`, with what only the parent processes can tell."""
    result = scheduler(env).without_inherited_step(ancestors)
    for argv in ancestors.values():  # Hydra's proxy is told mpirun's address: `login:46137`.
        if "PMI_RANK" in env and "--control-port" in argv[:-1]:
            return result | {_CONTROL_PORT: argv[argv.index("--control-port") + 1]}
    return result


def detect(env: Environment) -> Placement | None:
    """Return this task's place among those that were started with it, or None if it is no task."""
    # MPI comes first: inside an allocation its tasks inherit the step of its daemons.
    task = _detect_open_mpi(env) or _detect_hydra(env) or scheduler(env).placement()
    if task and task.task is not None and task.task >= task.tasks:
        raise LaunchError(
            f"{task.source} says that this is task {task.task} of {task.tasks}. "
            "Unset the variables that are left over from another job."
        )
    return task


def task_number(env: Environment) -> str:
    """Return this task's number as its starter gives it, or nothing."""
    return env.get("OMPI_COMM_WORLD_RANK") or env.get("PMI_RANK") or scheduler(env).task_number()


def job_aliases(env: Environment) -> list[str]:
    """Return the names of a job that has no `JobInfo`. LSF has no `Scheduler`."""
    aliases = [alias for kind in SCHEDULERS for alias in kind(env).aliases()]
    return list(filter(None, [*aliases, env.get("LSB_JOBID")]))


def step_of(env: Environment) -> str:
    """Return a text that changes when a rank submits or starts a job of its own."""
    own = scheduler(env)
    return f"{own.job_id() or ''} {own.step_id()} {env.get('PMIX_NAMESPACE', '')}"


def _detect_open_mpi(env: Environment) -> Placement | None:
    """Read OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0."""
    if "OMPI_COMM_WORLD_RANK" not in env:
        return None
    tasks = env_number(env, "OMPI_COMM_WORLD_SIZE")
    starter, *hosts = _open_mpi_4_hosts(env) or _open_mpi_5_hosts(env)
    job = (env.get("PMIX_NAMESPACE"), env.get("OMPI_MCA_orte_precondition_transports"))
    local = "OMPI_COMM_WORLD_LOCAL_RANK"
    return Placement(
        source="Open MPI",
        kind=Starter.MPI,
        task=env_number(env, "OMPI_COMM_WORLD_RANK"),
        tasks=tasks,
        job=f"ompi {job}",
        node=env.get("PMIX_HOSTNAME", ""),
        local_task=env_number(env, local) if local in env else None,
        one_node=env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(tasks),
        hosts=tuple(hosts),
        starter=starter or None,
    )


def _open_mpi_4_hosts(env: Environment) -> list[str]:
    """Read login,n[2:1-3,7]@0(5), where 2 is the width of the numbers. mpirun's host is first."""

    def pad(match: re.Match[str]) -> str:
        return "[" + re.sub("[0-9]+", lambda n: n[0].zfill(int(match[1])), match[2]) + "]"

    regex = env.get("OMPI_MCA_orte_node_regex", "").partition("@")[0]
    try:
        return expand_hostlist(re.sub(r"\[([0-9]):(.*?)\]", pad, regex))
    except LaunchError:  # The variable is Open MPI's private one, so its spelling may change.
        return []


def _open_mpi_5_hosts(env: Environment) -> list[str]:
    """Read mpirun's host from prterun-login-403@1. Only the scheduler names the others."""
    match = re.fullmatch(r"[^-]+-(.+)-[0-9]+@[0-9]+", env.get("PMIX_NAMESPACE", ""))
    allocation = scheduler(env).allocation()
    return [match[1] if match else "", *(allocation.hosts if allocation else ())]


def _detect_hydra(env: Environment) -> Placement | None:
    """Read PMI_RANK=1 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2."""
    for rank, size, local_rank, local_size in _HYDRA_SPELLINGS:
        if rank in env and local_rank in env:
            control = env.get(_CONTROL_PORT, "")
            return Placement(
                source="MPI",
                kind=Starter.MPI,
                task=env_number(env, rank),
                tasks=env_number(env, size),
                job=f"hydra {control} {env[size]}",
                local_task=env_number(env, local_rank),
                one_node=env.get(local_size) == env[size],
                starter=control.rpartition(":")[0] or None,
            )
    return None
