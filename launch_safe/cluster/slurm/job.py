"""Asks Slurm's controller about the running job, through scontrol."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Sequence

from launch_safe.cluster import base
from launch_safe.protocol.plan import Environment
from launch_safe.topology.hosts import number_in
from launch_safe.util.messages import say

ERRORS = (base.CommandError, KeyError, ValueError)  # no answer, or one without a field or number
NO_LIMIT = 365 * 86400  # Slurm ends a job without a limit after a year.
LIVE = ("RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING")
_FIELD = re.compile(r"(?:^|\s)(\w+)=(\S*)")
# These have a line to themselves, and may hold spaces.
_PATH_FIELD = re.compile(r"^   (WorkDir|StdOut|StdErr)=(.*)$", re.MULTILINE)
# What Slurm's commands say of a controller that is busy, restarting or limiting the rate.
BUSY = re.compile(
    "unable to contact slurm controller|timed out|zero bytes were|rate limit|standby mode", re.I
)
_WARNING = re.compile(r"--signal[= ]+\W?(?:[RB]+:)?(?:(?:SIG)?TERM|15)\b(?:@([0-9]+))?", re.I)
_RETRY_PAUSE = 5.0

_overtimes: dict[tuple[str, str], str] = {}  # by slurm.conf and partition


def restarts(env: Environment) -> int:
    return number_in(env.get("SLURM_RESTART_COUNT")) or 0


class Job(dict[str, str]):
    """The fields that `scontrol show job` gave last."""

    def __init__(self, env: Environment, timeout: float = 0.0) -> None:
        """Ask for them. For `timeout` seconds from now, a question with no answer is repeated."""
        self.env, self._give_up = env, time.monotonic() + timeout
        self.refresh()

    def refresh(self) -> Job:
        number = self.env.get("SLURM_JOB_ID", "")
        # The id of an array's last task also names all the other tasks.
        for record in re.split(r"\n\n(?=JobId=[0-9]+ )", self._query("show", "job", number)):
            if record.startswith(f"JobId={number} "):
                # From Command on come the user's own words, such as SubmitLine, Comment and Extra.
                plain, _, rest = record.partition("\n   Command=")
                self.clear()
                self.update(_FIELD.findall(re.sub(r"JobName=.*", "", plain)))
                self.update(_PATH_FIELD.findall(rest))
                return self
        raise base.CommandError(f"scontrol does not list job {number}")

    @property
    def name(self) -> str:
        """Return the id that names this job and no other task of its array."""
        if "ArrayTaskId" in self:
            return f"{self['ArrayJobId']}_{self['ArrayTaskId']}"
        return self.get("HetJobId", self["JobId"])

    def end_time(self) -> int | None:
        if not self["EndTime"].isdecimal():
            return None
        end = int(self["EndTime"])
        if self._is_preempted() or self["JobState"] not in LIVE:
            return end
        if self["TimeLimit"] == "UNLIMITED" or end - int(self["StartTime"]) >= NO_LIMIT:
            return None
        key = (self.env.get("SLURM_CONF", ""), self["Partition"])
        if key not in _overtimes:
            with contextlib.suppress(base.CommandError):
                own = self._partition().get("OverTimeLimit", "NONE")
                _overtimes[key] = self.setting("OverTimeLimit") if own == "NONE" else own
        minutes = _overtimes.get(key) or "0"
        return None if minutes == "UNLIMITED" else end + 60 * int(minutes)

    def is_superseded(self) -> bool:
        """Return whether it was requeued and has begun again, as a node that was cut off finds."""
        return self["JobState"] in LIVE and int(self["Restarts"]) > restarts(self.env)

    def goes_on(self) -> bool:
        """Return whether this run of the job is neither ending nor preempted."""
        return self["JobState"] in LIVE and not (self.is_superseded() or self._is_preempted())

    def is_requeued(self) -> bool:
        if self["JobState"] == "COMPLETING":
            return int(self["Restarts"]) > restarts(self.env) or not self["EndTime"].isdecimal()
        return self["JobState"].startswith(("PENDING", "REQUEUE", "SPECIAL_EXIT"))

    def is_cancelled(self) -> bool:
        """Return whether the job is ending for a reason other than its limit or a preemption."""
        if self["JobState"] in (*LIVE, "TIMEOUT", "PREEMPTED") or self.is_requeued():
            return False
        # A job that is cancelled, timed out or preempted is COMPLETING until its processes end.
        if self["JobState"] != "COMPLETING":
            return True
        if not self._is_preempted():
            return self["Reason"] != "TimeLimit"
        # A preemption that ends the job sets both times at once. So may a scancel in the first
        # second of the grace time, which shows where a preemption would have requeued the job.
        if self["EndTime"] != self["PreemptTime"]:
            return True
        return self["Requeue"] != "0" and "REQUEUE" in self._partition()["PreemptMode"]

    def explains_sigterm(self) -> bool:
        """Return whether Slurm itself has a reason to send one."""
        if self["JobState"] not in LIVE or self._is_preempted():
            return True
        # `#SBATCH --signal=TERM@300` announces the limit, up to 60 s earlier than it says.
        lines = self.batch_script().splitlines()
        asked = _WARNING.search("\n".join(line for line in lines if line.startswith("#SBATCH")))
        return bool(asked and int(self["EndTime"]) - time.time() <= int(asked[1] or 60) + 60)

    def _is_preempted(self) -> bool:
        return self.get("PreemptTime", "").isdecimal()

    def _partition(self) -> dict[str, str]:
        return dict(_FIELD.findall(self._query("--all", "show", "partition", self["Partition"])))

    def setting(self, name: str) -> str:
        """Return the first word of a value of slurm.conf."""
        found = re.search(rf"^{name} *= *(\S+)", self._query("show", "config"), re.MULTILINE)
        return found[1] if found else ""

    def batch_script(self) -> str:
        return self._query("write", "batch_script", self["JobId"], "-")

    def _query(self, *words: str) -> str:
        while True:
            try:
                return self.run(["scontrol", *words], {**self.env, "SLURM_TIME_FORMAT": "%s"})
            except base.NoAnswer as error:
                self.pause_or_raise(error)

    def run(self, argv: Sequence[str], env: Environment, feed: str = "") -> str:
        """Run one of Slurm's commands once."""
        timeout = max(base.COMMAND_TIMEOUT, (self._give_up - time.monotonic()) / 2)
        try:
            return base.run(argv, env, timeout, feed)
        except base.CommandError as error:
            raise base.NoAnswer(error) if BUSY.search(str(error)) else error from None

    def pause_or_raise(self, error: base.NoAnswer) -> None:
        """Wait before a command's next try, if there is time for one."""
        if time.monotonic() + _RETRY_PAUSE > self._give_up:
            raise error
        say(f"{error}; trying again")
        time.sleep(_RETRY_PAUSE)
