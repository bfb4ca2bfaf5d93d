"""Makes a Slurm job run again: by a requeue or, where that is refused, by a resubmission.

What Slurm 22.05 does, and this module allows for:

- `scontrol requeue` revives a cancelled job, so the job's state is read first.
- A preempted job that exits within its grace time has just ended: Slurm does not requeue it.
- A requeue sends SIGTERM to the whole job at once, the caller included.
- Only a pending job's excluded nodes can be changed. It cannot start while the caller runs.
- The next run truncates the logs, and a running job's open mode cannot be changed.

Only a script from `launch-safe sbatch` is resubmitted. One of its lines exports a `Resubmission`,
tied to the id of the job that runs it, so it counts in no job that only inherits the variable.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence

from launch_safe.cluster.base import CommandError, NoAnswer
from launch_safe.cluster.slurm import nodes
from launch_safe.cluster.slurm.job import ERRORS, Job, restarts
from launch_safe.protocol import codec, variables
from launch_safe.protocol.plan import Environment, Resubmission
from launch_safe.topology.planner import DEVICE_VARIABLES
from launch_safe.util import procfs
from launch_safe.util.messages import listed, say, warn

_RESUBMISSION = variables.PRIVATE_PREFIX + "LINK"
_EXPORT = f'export {_RESUBMISSION}="$SLURM_JOB_ID "'
# A resubmitted array has one task, and the script may shard its work by the whole array's size.
_ARRAY = tuple(f"SLURM_ARRAY_TASK_{name}" for name in ("COUNT", "MIN", "MAX", "STEP"))
_FIRST_TIME_ONLY = ("SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_EXPORT")
_OF_RANK = "RANK LOCAL_RANK GROUP_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT".split()
_OF_JOB = ("SLURM", "SRUN_DEBUG", "PMI", "OMPI_COMM_", variables.PRIVATE_PREFIX)
_OF_SITE = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_TIME_FORMAT")
_STARTERS = ("srun\n", "mpirun\n", "mpiexec\n", "orterun\n", "prterun\n")


def requeue(env: Environment, terminated: bool, timeout: float, avoid: Sequence[str] = ()) -> bool:
    try:
        return _requeue(Job(env, timeout), terminated, avoid)
    except NoAnswer as error:
        warn(
            f"job {env['SLURM_JOB_ID']} may not be requeued: {error}. If squeue shows neither it "
            "nor a job that follows it, submit it again with --resume."
        )
    except ERRORS as error:
        warn(
            f"job {env['SLURM_JOB_ID']} is not requeued: {error}. Submit it again with --resume. "
            "In a container, start it with `launch-safe srun --prefix`, which requeues from "
            "outside."
        )
    return False


def _requeue(job: Job, terminated: bool, avoid: Sequence[str]) -> bool:
    name = job.name
    if job["BatchFlag"] == "0":
        say(f"job {name} is no batch job, so it cannot be requeued. Start it again with --resume.")
        return False
    if job.is_superseded():
        say(f"job {name} has been requeued already, and runs again")
        return True
    bad = nodes.replaceable(job, avoid)
    if job.is_requeued():
        say(f"Slurm has requeued job {name}")
        rename_logs(job)
        _exclude(job, bad)
        return True
    if job.is_cancelled():
        say(f"job {name} was cancelled, so it is not requeued")
        return False
    if terminated and not job.explains_sigterm():
        say(f"SIGTERM came from neither a preemption nor the time limit: job {name} ends here")
        return False
    if job["Requeue"] == "0":
        return _resubmit(job, "it has Requeue=0", bad)
    renamed = rename_logs(job)
    try:
        if _ask_for_requeue(job):
            _exclude(job, bad)
            return True
    except NoAnswer:  # The requeue may yet happen, so no other job must follow this one.
        raise
    except CommandError as error:
        if job.refresh().is_requeued():
            return True
        _restore_logs(renamed)
        return _resubmit(job, str(error), bad)
    _restore_logs(renamed)
    say(f"job {name} was cancelled, so it is not requeued")
    return False


def _ask_for_requeue(job: Job) -> bool:
    """Run `scontrol requeue` until it answers. Return False if the job has been cancelled."""
    # Look again, so that only the time of one call is left for a scancel to slip into.
    while not job.refresh().is_cancelled():
        if job.is_requeued():
            return True
        say(f"requeueing job {job.name}")  # Afterwards, nobody may be left to carry our output.
        try:
            job.run(["scontrol", "requeue", job.name], job.env)
            return True
        except NoAnswer as error:
            job.pause_or_raise(error)
    return False


def _exclude(job: Job, bad: Sequence[str]) -> None:
    if not bad:
        return
    names = ",".join([*nodes.listed_in(job, "ExcNodeList"), *bad])
    try:
        job.run(["scontrol", "update", f"JobId={job.name}", f"ExcNodeList={names}"], job.env)
        say(f"job {job.name} will not run on {listed(bad)} again")
    except CommandError as error:
        warn(f"job {job.name} may run on {listed(bad)} again: {error}.")


def resubmission(env: Environment) -> Resubmission | None:
    job, _, text = env.get(_RESUBMISSION, "").partition(" ")
    if job == env.get("SLURM_JOB_ID"):
        with contextlib.suppress(ValueError, TypeError):
            return Resubmission(*codec.loads(tuple[list[str], str, int], text))
    return None


def resubmission_line(record: Resubmission) -> str:
    return _EXPORT + shlex.quote(json.dumps(record))


def first_job(script: str) -> str:
    """Return the id of the job that a resubmitted batch script goes back to, or nothing."""
    with contextlib.suppress(ValueError, IndexError):
        line = re.findall(f"(?m)^{re.escape(_EXPORT)}(.*)$", script)[0]
        return codec.loads(tuple[list[str], str, int], shlex.split(line)[0])[1]
    return ""


def _resubmit(job: Job, cause: str, bad: Sequence[str]) -> bool:
    refusal = f"Slurm will not requeue job {job.name} ({cause})"
    if not (own := resubmission(job.env)):
        warn(
            f"{refusal}. Submit it again with --resume. To resume by itself, a job needs "
            "`#SBATCH --requeue`, or `launch-safe sbatch` where the site forbids that."
        )
        return False
    requeues = own.requeues + restarts(job.env) + 1
    successor = _submit(job, Resubmission(own.flags, own.first or job["JobId"], requeues), bad)
    with contextlib.suppress(CommandError):
        if job.refresh().is_cancelled():
            job.run(["scancel", successor], job.env)
            say(f"job {job.name} was cancelled, so no job follows it")
            return False
    say(f"{refusal}, so job {successor} follows it")
    return True


def _submit(job: Job, record: Resubmission, bad: Sequence[str]) -> str:
    """Submit the job that follows this one, and return its id."""
    flags = ["--parsable", f"--dependency=afterany:{job.name}", f"--chdir={job['WorkDir']}"]
    flags.append("--open-mode=append")
    if "HetJobId" not in job and (excluded := [*nodes.listed_in(job, "ExcNodeList"), *bad]):
        flags.append(f"--exclude={','.join(excluded)}")
    for flag, stream in (("output", "StdOut"), ("error", "StdErr")):
        flags.append(f"--{flag}={log_path(job, stream).replace('%', '%%')}")
    line = resubmission_line(record)
    if "ArrayTaskId" in job:
        flags.append(f"--array={job['ArrayTaskId']}")
        line += "".join(f" {key}={shlex.quote(job.env[key])}" for key in _ARRAY if key in job.env)
    script = re.sub(f"(?m)^{re.escape(_EXPORT)}.*$", lambda _: line, job.batch_script(), count=1)
    env = {k: v for k, v in outside_job(job.env).items() if k not in _FIRST_TIME_ONLY}
    first = record.flags.index(":") if ":" in record.flags else len(record.flags)
    argv = ["sbatch", *record.flags[:first], *flags, *record.flags[first:]]
    return job.run(argv, env, script).split()[-1].partition(";")[0]


def outside_job(env: Environment) -> dict[str, str]:
    """Return `env` for sbatch. A new job would inherit each variable that Slurm does not set."""
    if "SLURM_JOB_ID" not in env:
        return dict(env)
    stale = {name for name in env if name.startswith(_OF_JOB) and name not in _OF_SITE}
    stale.update(DEVICE_VARIABLES, _OF_RANK if "RANK" in env else ())
    return {name: value for name, value in env.items() if name not in stale}


def rename_logs(job: Job) -> dict[str, str]:
    """Rename the logs that the next run would truncate, and return the new name of each.

    Unlike a copy, that also keeps the lines which the job has yet to write.
    """
    paths = list(_redirections(job["JobId"]))
    if not appends(job):
        paths += (log_path(job, stream) for stream in ("StdOut", "StdErr"))
    renamed = {}
    for path in filter(os.path.isfile, dict.fromkeys(map(os.path.realpath, paths))):
        names = (f"{path}.{number}" for number in itertools.count(1))
        name = next(itertools.filterfalse(os.path.lexists, names))
        try:
            os.rename(path, name)
        except OSError as error:
            warn(f"the next run will overwrite {path}, which cannot be renamed: {error.strerror}.")
            continue
        renamed[path] = name
        note = f"the next run would overwrite {path}, so this run's log is now {name}"
        say(f"{note}. For a single log, use `#SBATCH --open-mode=append` and `tee -a`.")
        with contextlib.suppress(OSError), open(path, "x", errors="backslashreplace") as file:
            file.write(f"launch-safe: {note}\n")
    return renamed


def _restore_logs(renamed: dict[str, str]) -> None:
    for path, name in renamed.items():
        with contextlib.suppress(OSError):
            os.replace(name, path)
            say(f"the log is {path} again")


def appends(job: Job) -> bool:
    if mode := job.env.get("SLURM_OPEN_MODE"):
        return mode.startswith("a")
    with contextlib.suppress(CommandError):
        return job.setting("JobFileAppend").lower() in ("1", "yes")
    return False


def log_path(job: Job, stream: str) -> str:
    """Return a log's path, with the patterns filled in that scontrol leaves as they are."""
    values = {
        **dict.fromkeys("jJ", job["JobId"]),
        **{"A": job.get("ArrayJobId", job["JobId"]), "a": job.get("ArrayTaskId", "4294967294")},
        **{"N": job.get("BatchHost", ""), "s": "batch", "n": "0", "t": "0"},
    }

    def fill(match: re.Match[str]) -> str:
        value = values.get(match[2], "%")
        return value.zfill(int(match[1] or 0)) if value.isdecimal() else value

    default = "slurm-%A_%a.out" if "ArrayTaskId" in job else "slurm-%j.out"
    # From Slurm 25.11, StdErr is empty unless --error was given.
    path = os.path.join(job.get("WorkDir", ""), job.get(stream) or job.get("StdOut") or default)
    return path if os.path.exists(path) else re.sub(r"%([0-9]*)([jJAaNsnt%])", fill, path)


def _redirections(job_id: str) -> Iterator[str]:
    """Yield the files of the batch script's `| tee FILE` and `> FILE`, if it runs on this host."""
    for pid in procfs.having("SLURM_JOB_ID", job_id):
        program, in_step = procfs.read(pid, "comm"), "SLURM_STEP_ID" in procfs.environment(pid)
        # Another program's `> FILE` may be data, which must keep its name.
        if pid != os.getpid() and (in_step or program not in ("tee\n", *_STARTERS)):
            continue
        with contextlib.suppress(OSError, ValueError):
            for fd in os.listdir(f"/proc/{pid}/fd") if program == "tee\n" else ("1", "2"):
                flags = int(procfs.field(pid, f"fdinfo/{fd}", "flags"), 8)
                if flags & os.O_WRONLY and not flags & os.O_APPEND:
                    yield os.readlink(f"/proc/{pid}/fd/{fd}")
