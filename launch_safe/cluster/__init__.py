"""Finds the scheduler whose job this is, and the program that has started this task."""

from __future__ import annotations

from launch_safe.cluster import mpi
from launch_safe.cluster.base import Scheduler
from launch_safe.cluster.slurm import Slurm, step
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Environment, Placement

SCHEDULERS = (Slurm,)
# MPI comes first: inside an allocation its tasks inherit the Slurm variables of its daemons.
DETECTORS = (mpi.detect_open_mpi, mpi.detect_hydra, step.detect)


def detect(env: Environment) -> Placement | None:
    for detector in DETECTORS:
        if task := detector(env):
            if task.task is not None and task.task >= task.tasks:
                raise LaunchError(
                    f"{task.source} says that this is task {task.task} of {task.tasks}. "
                    "Unset the variables that are left over from another job."
                )
            return task
    return None


def scheduler(env: Environment) -> Scheduler:
    """Return the scheduler whose job this process is in."""
    candidates = (kind(env) for kind in SCHEDULERS)
    return next((each for each in candidates if each.job_id()), Scheduler(env))


def task_number(env: Environment) -> str:
    """Return this task's number as its starter gives it, or nothing."""
    return env.get("OMPI_COMM_WORLD_RANK") or env.get("PMI_RANK") or env.get("SLURM_PROCID", "")


def job_aliases(env: Environment) -> list[str]:
    """Return the job's ids under schedulers that have no `Scheduler`."""
    return [env[name] for name in ("PBS_JOBID", "LSB_JOBID") if env.get(name)]


def step_of(env: Environment) -> str:
    """Changes when a rank submits or starts a job of its own, which inherits its variables."""
    return " ".join(
        env.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")
    )
