"""The mpirun of MPICH, Intel MPI and MVAPICH."""

from __future__ import annotations

from launch_safe.topology.records import Environment, Placement, number

# Set by the launcher, from the command line of Hydra's proxy: `login:46137`.
CONTROL_PORT = "HYDRA_CONTROL_PORT"

# Rank, size, local rank, local size. `srun --mpi=pmi2` sets PMI_RANK without the local pair.
_SPELLINGS = (
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    tuple(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
)


def detect(env: Environment) -> Placement | None:
    """PMI_RANK=1 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2"""
    for rank, size, local_rank, local_size in _SPELLINGS:
        if rank in env and local_rank in env:
            control = env.get(CONTROL_PORT, "")
            return Placement(
                source="MPI",
                kind="mpi",
                task=number(env, rank),
                tasks=number(env, size),
                job=f"hydra {control} {env[size]}",
                local_task=number(env, local_rank),
                one_node=env.get(local_size) == env[size],
                starter=control.rpartition(":")[0] or None,
            )
    return None
