"""PBS Professional, OpenPBS and Torque: the job's id, its count of reruns and its deadline.

mpirun starts the tasks. A job cannot requeue itself, since `qrerun` takes an operator's rights.
Only the id is in the environment, and the rest comes from `qstat -f`. Where that gives no answer,
each launch is a new run, and has no deadline.
"""

from __future__ import annotations

import re
import time

from launch_safe.cluster.base import CommandError, JobInfo, Scheduler, run
from launch_safe.util.log import debug

_ID = re.compile(r"([0-9]+)(?:\[([0-9]+)\])?(\..+)?")  # 12.head, or 12[3].head in an array
_ATTRIBUTE = re.compile(r"^    (\S+) = (.*)$", re.MULTILINE)
_TIMEOUT = 5.0  # The ranks' start waits for this.
# How far resources_used may be behind. By default, OpenPBS samples it at least every 120 s.
_USAGE_LAG = 300.0


class Pbs(Scheduler):
    name = "PBS"
    volatile = "^PBS_JOBCOOKIE"

    def job_id(self) -> str | None:
        """Read PBS_JOBID=12[3].head as 12_3, which is safe in a file's name and in a pattern."""
        match = _ID.fullmatch(self.env.get("PBS_JOBID", ""))
        # Torque can leave the server out. Schedulers that only imitate PBS set no cookie.
        if not match or not (match[3] or "PBS_JOBCOOKIE" in self.env):
            return None
        return f"{match[1]}_{match[2]}" if match[2] else match[1]

    def aliases(self) -> tuple[str, ...]:
        """Return the id with and without its server, and the array's, which is what qsub prints."""
        own = self.env.get("PBS_JOBID", "")
        ids = (own, re.sub(r"\[[0-9]+\]", "[]", own))
        names = (*ids, *(each.partition(".")[0] for each in ids), self.job_id())
        return tuple(dict.fromkeys(filter(None, names)))

    def task_number(self) -> str:
        """Return the number that Cray's mpiexec, Torque's pbsdsh or any pbsdsh gives a task."""
        names = ("PALS_RANKID", "PBS_VNODENUM", "PBS_NODENUM")
        return next((self.env[name] for name in names if name in self.env), "")

    def job(self) -> JobInfo | None:
        if self.env.get("PBS_ENVIRONMENT") == "PBS_INTERACTIVE":  # It is never rerun.
            return None
        attributes, job = self._attributes(), self.job_id()
        runs = attributes.get("run_count") or attributes.get("start_count", "")  # Torque's name
        # To guess 0 would make a rerun look like a newer job with the same id.
        if not job or not runs.isdecimal():
            return None
        server = self.env["PBS_JOBID"].partition(".")[2]
        return JobInfo(job, server, max(int(runs) - 1, 0), batch=False, aliases=self.aliases())

    def start_time(self) -> float | None:
        attributes = self._attributes()
        start = _start(attributes)
        return start and min(start, _start_by_usage(attributes))

    def end_time(self) -> float | None:
        attributes = self._attributes()
        if not (limit := _seconds(attributes.get("Resource_List.walltime", ""))):
            return None
        # The start is exact, but time in suspension does not count, and the time zone is a guess.
        # The usage has neither fault, but lags. So it bounds the start on both sides.
        latest = _start_by_usage(attributes)
        return limit + min(max(_start(attributes) or latest, latest - _USAGE_LAG), latest)

    def _attributes(self) -> dict[str, str]:
        """Ask for the job's attributes. There are none unless it is running."""
        try:
            text = run(["qstat", "-f", self.env["PBS_JOBID"]], self.env, _TIMEOUT)
        except (CommandError, KeyError) as error:
            debug("qstat has not described the job: %s", type(error).__name__)
            return {}
        attributes = dict(_ATTRIBUTE.findall(text))
        return attributes if attributes.get("job_state") == "R" else {}


def _seconds(duration: str) -> int:
    """Read 100:05:00. Anything else is 0."""
    match = re.fullmatch("([0-9]+):([0-9]+):([0-9]+)", duration)
    return int(match[1]) * 3600 + int(match[2]) * 60 + int(match[3]) if match else 0


def _start(attributes: dict[str, str]) -> float | None:
    """Read `Tue Mar  3 09:30:00 2026`, in local time. Torque calls it start_time."""
    try:
        text = attributes.get("stime") or attributes.get("start_time", "")
        return time.mktime(time.strptime(text))
    except (ValueError, OverflowError):
        return None


def _start_by_usage(attributes: dict[str, str]) -> float:
    return time.time() - _seconds(attributes.get("resources_used.walltime", ""))
