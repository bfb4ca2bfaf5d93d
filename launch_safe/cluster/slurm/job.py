"""The Slurm job around this process: when it ends, which run of it this is, and its requeue.

What Slurm 22.05 does, and this module allows for:

- `scontrol requeue` revives a cancelled job, so the job's state is read first.
- A job that is cancelled, timed out or preempted is COMPLETING until its processes have ended.
- A preempted job that exits within its grace time has just ended: Slurm does not requeue it.
- A requeue sends SIGTERM to the whole job at once, the caller included.

Where a job cannot be requeued, `launch-safe sbatch`'s script submits itself again.

One line of that script says which link of the chain it is. The line ties this to the id of the job
that runs it, so a job that only inherits the variable is no link.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from launch_safe.cluster.slurm import job_logs, scontrol
from launch_safe.cluster.slurm.scontrol import NoAnswer, SlurmError
from launch_safe.protocol import variables
from launch_safe.protocol.variables import SUPERVISED
from launch_safe.topology.devices import DEVICE_VARIABLES
from launch_safe.util.messages import say, warn
from launch_safe.util.textfile import shell_quote

END_TIME = "SLURM_JOB_END_TIME"
_NO_LIMIT = 365 * 86400  # Slurm ends a job without a limit after a year
_LIVE = ("RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING")
_WARNING = re.compile(r"--signal[= ]+\W?(?:[RB]+:)?(?:(?:SIG)?TERM|15)\b(?:@([0-9]+))?", re.I)
_PATIENCE = 100.0  # The other launchers wait two minutes for the lead.
_overtimes: dict[tuple[str, str], str] = {}


@dataclass(frozen=True)
class JobInfo:
    job: str  # the same across requeues and along a chain; each array task has its own
    cluster: str
    requeues: int
    batch: bool


def job_info(env: Mapping[str, str]) -> JobInfo | None:
    if not (job := env.get("SLURM_JOB_ID")):
        return None
    link = Resubmission.read(env)
    # An environment without HOME was cut down by --export, and tells nothing.
    batch = env.get("ENVIRONMENT") == "BATCH" or "HOME" not in env or link is not None
    return JobInfo(
        job=(link and link.first) or job,
        cluster=env.get("SLURM_CLUSTER_NAME", ""),
        requeues=_restarts(env) + (link.requeues if link else 0),
        batch=batch,
    )


def is_supervised(env: Mapping[str, str]) -> bool:
    """Whether a wrapper of this very job waits for ASK_STOPPED and ASK_TERMINATED."""
    return SUPERVISED in env and env[SUPERVISED].partition(" ")[0] == env.get("SLURM_JOB_ID")


def supervised_env(env: Mapping[str, str]) -> dict[str, str]:
    """`env` for the launchers of a wrapper that stays."""
    result = {**env, SUPERVISED: f"{env['SLURM_JOB_ID']} {os.getpid()}"}
    with contextlib.suppress(SlurmError, KeyError, ValueError):
        job = scontrol.show_job(env)
        end = _end_of(env, job)
        # Either may be inherited from the job that submitted this one.
        for name, value in ((END_TIME, int(end or 0)), ("SLURM_RESTART_COUNT", job["Restarts"])):
            result.pop(name, None)
            if int(value):
                result[name] = str(value)
    return result


def end_time(env: Mapping[str, str]) -> float | None:
    """When Slurm will end this job, in seconds since the epoch. None: never, or unknown."""
    if not env.get("SLURM_JOB_ID"):
        return None
    try:
        return _end_of(env, scontrol.show_job(env))
    except (SlurmError, KeyError, ValueError):
        told = env.get(END_TIME, "")
        # A job that has outlived this time has had its limit raised.
        return float(told) if told.isdecimal() and 0 < int(told) - time.time() < _NO_LIMIT else None


def _end_of(env: Mapping[str, str], job: Mapping[str, str]) -> float | None:
    if not job["EndTime"].isdecimal():
        return None
    end = float(job["EndTime"])
    if _is_preempted(job) or job["JobState"] not in _LIVE:
        return end
    if job["TimeLimit"] == "UNLIMITED" or end - int(job["StartTime"]) >= _NO_LIMIT:
        return None
    key = (env.get("SLURM_CONF", ""), job["Partition"])
    if key not in _overtimes:
        with contextlib.suppress(SlurmError):
            own = scontrol.partition(env, job).get("OverTimeLimit", "NONE")
            _overtimes[key] = scontrol.setting(env, "OverTimeLimit") if own == "NONE" else own
    minutes = _overtimes.get(key) or "0"
    return None if minutes == "UNLIMITED" else end + 60 * int(minutes)


def requeue(env: Mapping[str, str], terminated: bool, patience: float = _PATIENCE) -> bool:
    """Make the job run again, and say so.

    `terminated`: the training stopped for a SIGTERM. `patience`: seconds for a slow controller.
    """
    if not (number := env.get("SLURM_JOB_ID")):
        return False
    try:
        with scontrol.patience(patience):
            return _requeue(env, terminated)
    except NoAnswer as error:
        warn(
            f"job {number} may not be requeued: {error}. If squeue shows neither it nor a job "
            "that follows it, submit it again with --resume."
        )
        return False
    except (SlurmError, KeyError, ValueError) as error:
        warn(
            f"job {number} is not requeued: {error}. Submit it again with --resume. In a "
            "container, start it with `launch-safe srun --prefix`, which requeues from outside."
        )
        return False


def _requeue(env: Mapping[str, str], terminated: bool) -> bool:
    job = scontrol.show_job(env)
    name = scontrol.name_of(job)
    if job["BatchFlag"] == "0":
        say(f"job {name} is no batch job, so it cannot be requeued. Start it again with --resume.")
        return False
    if _is_requeued(env, job):
        say(f"Slurm has requeued job {name}")
        job_logs.keep(env, job)
        return True
    if _is_cancelled(env, job):
        say(f"job {name} was cancelled, so it is not requeued")
        return False
    if terminated and job["JobState"] in _LIVE and not (_is_preempted(job) or _is_warned(env, job)):
        say(f"SIGTERM came from neither a preemption nor the time limit: job {name} ends here")
        return False
    refusal = "it has Requeue=0"
    if job["Requeue"] != "0":
        kept = job_logs.keep(env, job)
        try:
            if _ask_for_requeue(env, name):
                return True
            job_logs.put_back(kept)
            say(f"job {name} was cancelled, so it is not requeued")
            return False
        except NoAnswer:  # The requeue may yet happen, so no other job must follow this one.
            raise
        except SlurmError as error:
            if _is_requeued(env, scontrol.show_job(env)):
                return True
            job_logs.put_back(kept)
            refusal = str(error)
    return _chain(env, job, f"Slurm will not requeue job {name} ({refusal})")


def _ask_for_requeue(env: Mapping[str, str], name: str) -> bool:
    """False if the job has been cancelled."""
    while True:
        # Look again, so that only the time of one call is left for a scancel to slip into.
        job = scontrol.show_job(env)
        if _is_cancelled(env, job):
            return False
        if _is_requeued(env, job):
            return True
        say(f"requeueing job {name}")  # Afterwards, nobody may be left to carry our output.
        try:
            scontrol.run(["scontrol", "requeue", name], env)
            return True
        except NoAnswer as error:
            scontrol.pause_or_raise(error)


def _chain(env: Mapping[str, str], job: Mapping[str, str], refusal: str) -> bool:
    link, current = Resubmission.read(env), job_info(env)
    if not link or not current:
        warn(
            f"{refusal}. Submit it again with --resume. To go on by itself, a job needs "
            "`#SBATCH --requeue`, or `launch-safe sbatch` where the site forbids that."
        )
        return False
    successor = _submit_next(env, job, link._replace(first=current.job, requeues=current.requeues))
    with contextlib.suppress(SlurmError):
        if _is_cancelled(env, scontrol.show_job(env)):
            scontrol.run(["scancel", successor], env)
            say(f"job {scontrol.name_of(job)} was cancelled, so no job follows it")
            return False
    say(f"{refusal}, so job {successor} follows it")
    return True


def _restarts(env: Mapping[str, str]) -> int:
    count = env.get("SLURM_RESTART_COUNT", "")
    return int(count) if count.isdecimal() else 0


def _is_preempted(job: Mapping[str, str]) -> bool:
    return job.get("PreemptTime", "").isdecimal()


def _is_requeued(env: Mapping[str, str], job: Mapping[str, str]) -> bool:
    if job["JobState"] == "COMPLETING":
        return int(job["Restarts"]) > _restarts(env) or not job["EndTime"].isdecimal()
    return job["JobState"].startswith(("PENDING", "REQUEUE", "SPECIAL_EXIT"))


def _is_cancelled(env: Mapping[str, str], job: Mapping[str, str]) -> bool:
    """Whether the job is ending for a reason other than its limit or a preemption."""
    if job["JobState"] in (*_LIVE, "TIMEOUT", "PREEMPTED") or _is_requeued(env, job):
        return False
    if job["JobState"] != "COMPLETING":
        return True
    if not _is_preempted(job):
        return job["Reason"] != "TimeLimit"
    # A preemption that ends the job sets both times at once. So may a scancel in the first second
    # of the grace time, which shows where a preemption would have requeued the job.
    if job["EndTime"] != job["PreemptTime"]:
        return True
    return job["Requeue"] != "0" and "REQUEUE" in scontrol.partition(env, job)["PreemptMode"]


def _is_warned(env: Mapping[str, str], job: Mapping[str, str]) -> bool:
    """`#SBATCH --signal=TERM@300` announces the limit, up to 60 s earlier than it says."""
    lines = scontrol.batch_script(env, job).splitlines()
    asked = _WARNING.search("\n".join(line for line in lines if line.startswith("#SBATCH")))
    return bool(asked and int(job["EndTime"]) - time.time() <= int(asked[1] or 60) + 60)


LINK = variables.PRIVATE_PREFIX + "LINK"
_START = f'export {LINK}="$SLURM_JOB_ID "'
# A link is an array of one task, and the script may shard its work by the whole array's size.
_ARRAY = tuple(f"SLURM_ARRAY_TASK_{name}" for name in ("COUNT", "MIN", "MAX", "STEP"))
_FIRST_TIME_ONLY = ("SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_EXPORT")


class Resubmission(NamedTuple):
    flags: list[str]  # sbatch's
    first: str = ""  # the first job's id; empty in that job
    requeues: int = 0  # before this job

    @classmethod
    def read(cls, env: Mapping[str, str]) -> Resubmission | None:
        try:
            job, data = env.get(LINK, "").split(" ", 1)
            return cls(*json.loads(data)) if job == env.get("SLURM_JOB_ID") else None
        except (ValueError, TypeError):
            return None

    def line(self) -> str:
        return _START + shell_quote(json.dumps(self))


def _submit_next(env: Mapping[str, str], job: Mapping[str, str], link: Resubmission) -> str:
    """Submit the job that follows this one, and return its id."""
    name = scontrol.name_of(job)
    flags = ["--parsable", f"--dependency=afterany:{name}", f"--chdir={job['WorkDir']}"]
    flags.append("--open-mode=append")
    for flag, stream in (("output", "StdOut"), ("error", "StdErr")):
        flags.append(f"--{flag}={job_logs.path_of(job, stream).replace('%', '%%')}")
    line = link._replace(requeues=link.requeues + 1).line()
    if "ArrayTaskId" in job:
        flags.append(f"--array={job['ArrayTaskId']}")
        line += "".join(f" {key}={shell_quote(env[key])}" for key in _ARRAY if key in env)
    script = scontrol.batch_script(env, job)
    script = re.sub(f"(?m)^{re.escape(_START)}.*$", lambda _: line, script, count=1)
    clean = outside_job(env)
    for key in _FIRST_TIME_ONLY:
        clean.pop(key, None)
    first = link.flags.index(":") if ":" in link.flags else len(link.flags)
    argv = ["sbatch", *link.flags[:first], *flags, *link.flags[first:]]
    return scontrol.run(argv, clean, script).split()[-1].partition(";")[0]


_RANK_NAMES = (
    "RANK LOCAL_RANK GROUP_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT".split()
)


def outside_job(env: Mapping[str, str]) -> dict[str, str]:
    """`env` for sbatch. A new job would inherit each variable that Slurm does not set anew."""
    if "SLURM_JOB_ID" not in env:
        return dict(env)
    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_TIME_FORMAT")
    stale = ("SLURM", "SRUN_DEBUG", "PMI", "OMPI_COMM_", variables.PRIVATE_PREFIX)
    names = (*DEVICE_VARIABLES, *(_RANK_NAMES if "RANK" in env else ()))
    return {
        name: value
        for name, value in env.items()
        if name in kept or not (name.startswith(stale) or name in names)
    }
