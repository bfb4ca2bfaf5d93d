"""Open MPI's mpirun."""

from __future__ import annotations

import re

from launch_safe.messages import LaunchError
from launch_safe.topology import hostlist, slurm
from launch_safe.topology.records import Environment, Placement, number


def detect(env: Environment) -> Placement | None:
    """OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0"""
    if "OMPI_COMM_WORLD_RANK" not in env:
        return None
    tasks = number(env, "OMPI_COMM_WORLD_SIZE")
    starter, *hosts = _daemon_hosts(env.get("OMPI_MCA_orte_node_regex", "")) or _hosts_in_5(env)
    job = (env.get("PMIX_NAMESPACE"), env.get("OMPI_MCA_orte_precondition_transports"))
    local = "OMPI_COMM_WORLD_LOCAL_RANK"
    return Placement(
        source="Open MPI",
        kind="mpi",
        task=number(env, "OMPI_COMM_WORLD_RANK"),
        tasks=tasks,
        job=f"ompi {job}",
        node=env.get("PMIX_HOSTNAME", ""),
        local_task=number(env, local) if local in env else None,
        one_node=env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(tasks),
        hosts=tuple(hosts),
        starter=starter or None,
    )


def _hosts_in_5(env: Environment) -> list[str]:
    """PMIX_NAMESPACE=prterun-login-403@1 names mpirun's host. Only Slurm names the others."""
    match = re.fullmatch(r"[^-]+-(.+)-[0-9]+@[0-9]+", env.get("PMIX_NAMESPACE", ""))
    allocation = slurm.allocation(env)
    return [match[1] if match else "", *(allocation.hosts if allocation else ())]


def _daemon_hosts(regex: str) -> list[str]:
    """login,n[2:1-3,7]@0(5), where 2 is the width of the numbers. mpirun's host comes first.

    Open MPI 4 keeps this for itself, so a spelling that we do not know is no error.
    """

    def pad(match: re.Match[str]) -> str:
        return "[" + re.sub("[0-9]+", lambda n: n[0].zfill(int(match[1])), match[2]) + "]"

    try:
        return hostlist.expand(re.sub(r"\[([0-9]):(.*?)\]", pad, regex.partition("@")[0]))
    except LaunchError:
        return []
