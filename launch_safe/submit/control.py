"""Runs Slurm's commands for a job that is running, and reads what they print."""

from __future__ import annotations

import re
import signal
import subprocess
from collections.abc import Mapping, Sequence

TIMEOUT = 15.0
_FIELD = re.compile(r"(?:^|\s)(\w+)=(\S*)")
# These have a line to themselves, and may hold spaces.
_TEXT_FIELD = re.compile(r"^ +(WorkDir|StdOut|StdErr|Command|\w*Comment)=(.*)$", re.MULTILINE)


class SlurmError(Exception):
    """A command is missing, has failed or has not answered."""


def run(argv: Sequence[str], env: Mapping[str, str], feed: str = "") -> str:
    # A job that ends sends SIGTERM to all its processes. The command inherits this mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGUSR1))
    try:
        done = subprocess.run(
            argv,
            env=env,
            input=feed,
            capture_output=True,
            timeout=TIMEOUT,
            encoding="utf-8",
            errors="surrogateescape",
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{argv[0]} gave no answer in {TIMEOUT:g} s") from None
    except (OSError, ValueError) as error:
        raise SlurmError(f"cannot run {argv[0]}: {getattr(error, 'strerror', error)}") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if done.returncode:
        raise SlurmError(" ".join((done.stderr or done.stdout or f"{argv[0]} failed").split()))
    return done.stdout


def scontrol(env: Mapping[str, str], *words: str) -> str:
    return run(["scontrol", *words], {**env, "SLURM_TIME_FORMAT": "%s"})


def job(env: Mapping[str, str]) -> dict[str, str]:
    """This job's fields. The id of an array's last task also names all the other tasks."""
    number = env.get("SLURM_JOB_ID", "")
    for record in re.split(r"^(?=JobId=)", scontrol(env, "show", "job", number), flags=re.M):
        if record.startswith(f"JobId={number} "):
            plain = re.sub(r"JobName=.*", "", _TEXT_FIELD.sub("", record))
            return dict(_FIELD.findall(plain) + _TEXT_FIELD.findall(record))
    raise SlurmError(f"scontrol does not list job {number}")


def name_of(job: Mapping[str, str]) -> str:
    """The id that names this job and no other task of its array."""
    if "ArrayTaskId" in job:
        return f"{job['ArrayJobId']}_{job['ArrayTaskId']}"
    return job.get("HetJobId", job["JobId"])


def partition(env: Mapping[str, str], job: Mapping[str, str]) -> dict[str, str]:
    return dict(_FIELD.findall(scontrol(env, "--all", "show", "partition", job["Partition"])))


def setting(env: Mapping[str, str], name: str) -> str:
    """The first word of a value of slurm.conf."""
    found = re.search(rf"^{name} *= *(\S+)", scontrol(env, "show", "config"), re.MULTILINE)
    return found[1] if found else ""


def batch_script(env: Mapping[str, str], job: Mapping[str, str]) -> str:
    return scontrol(env, "write", "batch_script", job["JobId"], "-")
