"""Finds a requeued job in Slurm's queue, and cancels it there, for `launch-safe stop`."""

from __future__ import annotations

import contextlib

from launch_safe.cluster.slurm.job import ERRORS, Job, restarts
from launch_safe.protocol.plan import Environment
from launch_safe.protocol.steering import BatchJob


def describe(env: Environment) -> BatchJob | None:
    """Return what `find` needs. Called in a batch job."""
    number = env.get("SLURM_JOB_ID")
    return BatchJob(number, env.get("SLURM_CLUSTER_NAME", ""), restarts(env)) if number else None


def find(wanted: BatchJob, env: Environment) -> Job | None:
    """Ask for the job, if it waits for a later run. Another cluster's job may have the same id."""
    own = {"SLURM_JOB_ID": wanted.id, "SLURM_RESTART_COUNT": str(wanted.restarts)}
    with contextlib.suppress(*ERRORS):
        job = Job({**env, **own})
        # The count rises only when the last run's processes have gone.
        is_later = int(job["Restarts"]) > wanted.restarts or job["JobState"] == "COMPLETING"
        if is_later and job.is_requeued() and job.setting("ClusterName") == wanted.cluster:
            return job
    return None


def cancel(job: Job) -> None:
    job.run(["scancel", job.name], job.env)
