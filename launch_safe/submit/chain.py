"""Where a job cannot be requeued, `launch-safe sbatch`'s script submits itself again.

One line of that script says which link of the chain it is. The line ties this to the id of the job
that runs it, so a job that only inherits the variable is no link.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from launch_safe import variables
from launch_safe.submit import commands, control, job_logs, shell

LINK = variables.PRIVATE_PREFIX + "LINK"
_START = f'export {LINK}="$SLURM_JOB_ID "'
# A link is an array of one task, and the script may shard its work by the whole array's size.
_ARRAY = tuple(f"SLURM_ARRAY_TASK_{name}" for name in ("COUNT", "MIN", "MAX", "STEP"))
_FIRST_TIME_ONLY = ("SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_EXPORT")


class Link(NamedTuple):
    flags: list[str]  # sbatch's
    first: str = ""  # the first job's id; empty in that job
    requeues: int = 0  # before this job

    @classmethod
    def read(cls, env: Mapping[str, str]) -> Link | None:
        try:
            job, data = env.get(LINK, "").split(" ", 1)
            return cls(*json.loads(data)) if job == env.get("SLURM_JOB_ID") else None
        except (ValueError, TypeError):
            return None

    def line(self) -> str:
        return _START + shell.quote(json.dumps(self))


def extend(env: Mapping[str, str], job: Mapping[str, str], link: Link) -> str:
    """Submit the job that follows this one, and return its id."""
    name = control.name_of(job)
    flags = ["--parsable", f"--dependency=afterany:{name}", f"--chdir={job['WorkDir']}"]
    flags.append("--open-mode=append")
    for flag, stream in (("output", "StdOut"), ("error", "StdErr")):
        flags.append(f"--{flag}={job_logs.path_of(job, stream).replace('%', '%%')}")
    line = link._replace(requeues=link.requeues + 1).line()
    if "ArrayTaskId" in job:
        flags.append(f"--array={job['ArrayTaskId']}")
        line += "".join(f" {key}={shell.quote(env[key])}" for key in _ARRAY if key in env)
    script = control.batch_script(env, job)
    script = re.sub(f"(?m)^{re.escape(_START)}.*$", lambda _: line, script, count=1)
    clean = commands.outside_job(env)
    for key in _FIRST_TIME_ONLY:
        clean.pop(key, None)
    first = link.flags.index(":") if ":" in link.flags else len(link.flags)
    argv = ["sbatch", *link.flags[:first], *flags, *link.flags[first:]]
    return control.run(argv, clean, script).split()[-1].partition(";")[0]
