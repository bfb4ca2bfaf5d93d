"""Keeps the logs that the next run of a requeued job would truncate.

A running job's open mode cannot be changed. So each log is renamed: unlike a copy, that also keeps
the lines which the job has yet to write.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping

from launch_safe.cluster.slurm import scontrol
from launch_safe.util import procfs
from launch_safe.util.messages import say, warn

_STARTERS = ("srun\n", "mpirun\n", "mpiexec\n", "orterun\n", "prterun\n")


def path_of(job: Mapping[str, str], stream: str) -> str:
    """scontrol leaves some of the patterns in a log's name as they are."""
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
    name = job.get(stream) or job.get("StdOut") or default
    path = os.path.join(job.get("WorkDir", ""), name)
    return path if os.path.exists(path) else re.sub(r"%([0-9]*)([jJAaNsnt%])", fill, path)


def _slurm_appends(env: Mapping[str, str]) -> bool:
    if mode := env.get("SLURM_OPEN_MODE"):
        return mode.startswith("a")
    with contextlib.suppress(scontrol.SlurmError):
        return scontrol.setting(env, "JobFileAppend").lower() in ("1", "yes")
    return False


def _redirected(job: Mapping[str, str]) -> Iterator[str]:
    """The files of the batch script's `| tee FILE` and `> FILE`, if they are on this host."""
    for pid in procfs.having("SLURM_JOB_ID", job["JobId"]):
        with contextlib.suppress(OSError, ValueError):
            if "SLURM_STEP_ID" in procfs.environment(pid) and pid != os.getpid():
                continue
            is_tee = procfs.read(pid, "comm") == "tee\n"
            # Another program's `> FILE` may be data, which must keep its name.
            if not is_tee and pid != os.getpid() and procfs.read(pid, "comm") not in _STARTERS:
                continue
            for fd in os.listdir(f"/proc/{pid}/fd") if is_tee else ("1", "2"):
                flags = int(procfs.field(pid, f"fdinfo/{fd}", "flags"), 8)
                if flags & os.O_WRONLY and not flags & os.O_APPEND:
                    yield os.readlink(f"/proc/{pid}/fd/{fd}")


def keep(env: Mapping[str, str], job: Mapping[str, str]) -> dict[str, str]:
    """Returns the new name of each log."""
    paths = list(_redirected(job))
    if not _slurm_appends(env):
        paths += (path_of(job, stream) for stream in ("StdOut", "StdErr"))
    kept = {}
    for path in filter(os.path.isfile, dict.fromkeys(map(os.path.realpath, paths))):
        names = (f"{path}.{number}" for number in itertools.count(1))
        name = next(itertools.filterfalse(os.path.lexists, names))
        try:
            os.rename(path, name)
        except OSError as error:
            warn(f"the next run will overwrite {path}, which cannot be renamed: {error.strerror}.")
            continue
        kept[path] = name
        note = f"the next run would overwrite {path}, so this run's log is now {name}"
        say(f"{note}. For a single log, use `#SBATCH --open-mode=append` and `tee -a`.")
        with contextlib.suppress(OSError), open(path, "x", errors="backslashreplace") as file:
            file.write(f"launch-safe: {note}\n")
    return kept


def put_back(kept: Mapping[str, str]) -> None:
    for path, name in kept.items():
        with contextlib.suppress(OSError):
            os.replace(name, path)
            say(f"the log is {path} again")
