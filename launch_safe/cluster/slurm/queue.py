"""Asks Slurm about this user's jobs, for the commands of a login node."""

from __future__ import annotations

import contextlib
import os

from launch_safe.cluster import base
from launch_safe.cluster.slurm import job, requeue
from launch_safe.protocol.plan import Environment
from launch_safe.topology.hosts import number_in

_FORMAT = "%A|%i|%F|%T|%V|%r"  # 14|12_1|12|PENDING|1769851800|Priority


def jobs(env: Environment) -> list[base.QueuedJob]:
    plain = {name: value for name, value in env.items() if not name.startswith("SQUEUE_")}
    argv = ["squeue", "--noheader", "--all", "--array", f"--user={os.getuid()}", "-o", _FORMAT]
    try:
        text = base.run(argv, {**plain, "SLURM_TIME_FORMAT": "%s"})
    except base.CommandError as error:
        raise base.NoAnswer(error) if job.BUSY.search(str(error)) else error from None
    rows = [line.split("|", 5) for line in text.splitlines() if line.count("|") >= 5]
    return [
        base.QueuedJob(
            id=number,
            names=(number, name, array),
            state=state.lower()
            + (f" ({reason})" if state == "PENDING" and reason != "None" else ""),
            waits=state not in job.LIVE,
            submitted=number_in(submitted) or 0,
        )
        for number, name, array, state, submitted, reason in rows
    ]


def first_job(env: Environment, number: str) -> str:
    with contextlib.suppress(base.CommandError):
        script = base.run(["scontrol", "write", "batch_script", number, "-"], env)
        return requeue.first_job(script) or number
    return number
