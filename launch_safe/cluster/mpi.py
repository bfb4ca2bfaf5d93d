"""Open MPI's mpirun.

The mpirun of MPICH, Intel MPI and MVAPICH.
"""

from __future__ import annotations

import re

from launch_safe.cluster.slurm import step
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Environment, Placement
from launch_safe.topology.hosts import env_number, expand_hostlist


def detect_open_mpi(env: Environment) -> Placement | None:
    """OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0"""
    if "OMPI_COMM_WORLD_RANK" not in env:
        return None
    tasks = env_number(env, "OMPI_COMM_WORLD_SIZE")
    starter, *hosts = _daemon_hosts(env.get("OMPI_MCA_orte_node_regex", "")) or _hosts_in_5(env)
    job = (env.get("PMIX_NAMESPACE"), env.get("OMPI_MCA_orte_precondition_transports"))
    local = "OMPI_COMM_WORLD_LOCAL_RANK"
    return Placement(
        source="Open MPI",
        kind="mpi",
        task=env_number(env, "OMPI_COMM_WORLD_RANK"),
        tasks=tasks,
        job=f"ompi {job}",
        node=env.get("PMIX_HOSTNAME", ""),
        local_task=env_number(env, local) if local in env else None,
        one_node=env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(tasks),
        hosts=tuple(hosts),
        starter=starter or None,
    )


def _hosts_in_5(env: Environment) -> list[str]:
    """PMIX_NAMESPACE=prterun-login-403@1 names mpirun's host. Only Slurm names the others."""
    match = re.fullmatch(r"[^-]+-(.+)-[0-9]+@[0-9]+", env.get("PMIX_NAMESPACE", ""))
    allocation = step.allocation(env)
    return [match[1] if match else "", *(allocation.hosts if allocation else ())]


def _daemon_hosts(regex: str) -> list[str]:
    """login,n[2:1-3,7]@0(5), where 2 is the width of the numbers. mpirun's host comes first.

    Open MPI 4 keeps this for itself, so a spelling that we do not know is no error.
    """

    def pad(match: re.Match[str]) -> str:
        return "[" + re.sub("[0-9]+", lambda n: n[0].zfill(int(match[1])), match[2]) + "]"

    try:
        return expand_hostlist(re.sub(r"\[([0-9]):(.*?)\]", pad, regex.partition("@")[0]))
    except LaunchError:
        return []


# Set by the launcher, from the command line of Hydra's proxy: `login:46137`.
CONTROL_PORT = "HYDRA_CONTROL_PORT"

# Rank, size, local rank, local size. `srun --mpi=pmi2` sets PMI_RANK without the local pair.
_SPELLINGS = (
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    tuple(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
)


def detect_hydra(env: Environment) -> Placement | None:
    """PMI_RANK=1 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2"""
    for rank, size, local_rank, local_size in _SPELLINGS:
        if rank in env and local_rank in env:
            control = env.get(CONTROL_PORT, "")
            return Placement(
                source="MPI",
                kind="mpi",
                task=env_number(env, rank),
                tasks=env_number(env, size),
                job=f"hydra {control} {env[size]}",
                local_task=env_number(env, local_rank),
                one_node=env.get(local_size) == env[size],
                starter=control.rpartition(":")[0] or None,
            )
    return None
