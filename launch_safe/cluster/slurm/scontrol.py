"""Runs Slurm's commands for a job that is running, and reads what they print."""

from __future__ import annotations

import contextlib
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar

from launch_safe.util.messages import say

TIMEOUT = 15.0
_FIELD = re.compile(r"(?:^|\s)(\w+)=(\S*)")
# These have a line to themselves, and may hold spaces.
_PATH_FIELD = re.compile(r"^   (WorkDir|StdOut|StdErr)=(.*)$", re.MULTILINE)
# What Slurm's commands say of a controller that is busy, restarting or limiting the rate.
_NO_ANSWER = re.compile(
    "unable to contact slurm controller|timed out|zero bytes were|rate limit|standby mode", re.I
)
_PAUSE = 5.0
_patient_until: ContextVar[float] = ContextVar("patient_until", default=0.0)


class SlurmError(Exception):
    """A command is missing, has failed or has not answered."""


class NoAnswer(SlurmError):
    """The controller has not answered. It may still carry the request out."""


@contextlib.contextmanager
def patience(seconds: float) -> Iterator[None]:
    """In this block, commands may take this long in all, and questions are asked again."""
    token = _patient_until.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _patient_until.reset(token)


def pause_or_raise(error: NoAnswer) -> None:
    """Called between two tries of a command."""
    if time.monotonic() + _PAUSE > _patient_until.get():
        raise error
    say(f"{error}; trying again")
    time.sleep(_PAUSE)


def run(argv: Sequence[str], env: Mapping[str, str], feed: str = "") -> str:
    timeout = max(TIMEOUT, (_patient_until.get() - time.monotonic()) / 2)
    # A job that ends sends SIGTERM to all its processes. The command inherits this mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGUSR1))
    try:
        done = subprocess.run(
            argv,
            env=env,
            input=feed,
            capture_output=True,
            timeout=timeout,
            encoding="utf-8",
            errors="surrogateescape",
        )
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{argv[0]} gave no answer in {timeout:.0f} s") from None
    except (OSError, ValueError) as error:
        raise SlurmError(f"cannot run {argv[0]}: {getattr(error, 'strerror', error)}") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if done.returncode:
        text = " ".join((done.stderr or done.stdout or f"{argv[0]} failed").split())
        raise NoAnswer(text) if _NO_ANSWER.search(text) else SlurmError(text)
    return done.stdout


def query(env: Mapping[str, str], *words: str) -> str:
    """For questions, which are safe to repeat."""
    while True:
        try:
            return run(["scontrol", *words], {**env, "SLURM_TIME_FORMAT": "%s"})
        except NoAnswer as error:
            pause_or_raise(error)


def show_job(env: Mapping[str, str]) -> dict[str, str]:
    """This job's fields. The id of an array's last task also names all the other tasks."""
    number = env.get("SLURM_JOB_ID", "")
    for record in re.split(r"\n\n(?=JobId=[0-9]+ )", query(env, "show", "job", number)):
        if record.startswith(f"JobId={number} "):
            # From Command on come the user's own words, such as SubmitLine, Comment and Extra.
            plain, _, rest = record.partition("\n   Command=")
            plain = re.sub(r"JobName=.*", "", plain)
            return dict(_FIELD.findall(plain) + _PATH_FIELD.findall(rest))
    raise SlurmError(f"scontrol does not list job {number}")


def name_of(job: Mapping[str, str]) -> str:
    """The id that names this job and no other task of its array."""
    if "ArrayTaskId" in job:
        return f"{job['ArrayJobId']}_{job['ArrayTaskId']}"
    return job.get("HetJobId", job["JobId"])


def partition(env: Mapping[str, str], job: Mapping[str, str]) -> dict[str, str]:
    return dict(_FIELD.findall(query(env, "--all", "show", "partition", job["Partition"])))


def setting(env: Mapping[str, str], name: str) -> str:
    """The first word of a value of slurm.conf."""
    found = re.search(rf"^{name} *= *(\S+)", query(env, "show", "config"), re.MULTILINE)
    return found[1] if found else ""


def batch_script(env: Mapping[str, str], job: Mapping[str, str]) -> str:
    return query(env, "write", "batch_script", job["JobId"], "-")
