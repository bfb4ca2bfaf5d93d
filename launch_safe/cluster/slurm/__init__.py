"""Slurm as a scheduler."""

from __future__ import annotations

from launch_safe.cluster.base import JobInfo, Scheduler
from launch_safe.cluster.slurm import job, scontrol


class Slurm(Scheduler):
    name = "Slurm"

    def job_id(self) -> str | None:
        return self.env.get("SLURM_JOB_ID")

    def job(self) -> JobInfo | None:
        env, info = self.env, job.job_info(self.env)
        if not info:
            return None
        aliases = [info.job, env["SLURM_JOB_ID"]]
        if array := env.get("SLURM_ARRAY_JOB_ID"):
            aliases += [array, f"{array}_{env.get('SLURM_ARRAY_TASK_ID')}"]
        return JobInfo(info.job, info.cluster, info.requeues, info.batch, tuple(aliases))

    def start_time(self) -> float | None:
        try:
            told = self.env.get("SLURM_JOB_START_TIME")
            return float(told or scontrol.show_job(self.env)["StartTime"])
        except (scontrol.SlurmError, KeyError, ValueError):
            return None

    def end_time(self) -> float | None:
        return job.end_time(self.env)

    def requeue(self, terminated: bool) -> bool:
        return job.requeue(self.env, terminated)

    def granted_gpus(self) -> tuple[str, ...]:
        return tuple(filter(None, self.env.get("SLURM_STEP_GPUS", "").split(",")))

    def has_supervisor(self) -> bool:
        return job.is_supervised(self.env)

    def request_requeue(self, code: int) -> None:
        from launch_safe.submit import batch_supervisor

        batch_supervisor.send_requeue_request(self.env, code)
