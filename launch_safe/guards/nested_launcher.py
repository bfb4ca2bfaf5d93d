"""The `nested_launcher` guard: ranks that each start a launcher would multiply the job.

torchrun, `accelerate launch` and `deepspeed`, in every version, do not ask whether they run
inside a rank, and front ends such as `trl` call them unseen. Each rank then trains a whole copy,
on the same GPUs and into the same folder.

A launcher that one rank starts is a helper, and runs. So ranks count who starts the same command.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shlex
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from launch_safe import variables
from launch_safe.coordination import job as jobs
from launch_safe.coordination.job import Job
from launch_safe.coordination.waiting import poll
from launch_safe.guards.patching import Wrapper, bind, shadowed, wraps
from launch_safe.messages import EXIT_REFUSED, counted

NAME = "nested_launcher"
# How long the first rank waits for a second. One that comes later is still refused.
_PATIENCE = 5.0
_JOINED = variables.PRIVATE_PREFIX + "JOINED"  # the pid of a process in the job's gloo group
_FRONT_END_FILE = re.compile(r".*/(trl/scripts/\w+|llamafactory/launcher)\.py")
_FRONT_END_MODULES = ("trl.scripts.", "llamafactory.", "axolotl.cli.")


def catch_torchrun(module: Any) -> None:
    """`accelerate launch` ends here too, unless it starts one process, which stays the rank."""

    @wraps(module, "launch_agent")
    def _launch(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        config, program, words = bind(original, *args, **kwargs).args[:3]
        if not isinstance(program, str):  # A function, as from `notebook_launcher`.
            script = sys.argv
        elif list(words[:1]) == ["-u"]:
            script = list(words[1:])
        else:
            script = ["--no_python", program, *words]
        job, nodes = outer_job(), config.max_nodes
        refuse_copies(job, script, config.nproc_per_node * nodes, nodes)
        with _apart_from(job):
            return original(*args, **kwargs)


def catch_deepspeed(module: Any) -> None:
    parse, encode = module.parse_args, module.encode_world_info

    @wraps(module, "main")
    def _main(original: Wrapper, args: Any = None) -> Any:
        job, given = outer_job(), parse(args)

        def checked(slots: dict[str, list[int]]) -> Any:
            script = spelled(given.module, given.no_python, [given.user_script, *given.user_args])
            launchers = len(slots) if getattr(given, "no_ssh", False) else 1
            refuse_copies(job, script, sum(map(len, slots.values())), launchers)
            return encode(slots)

        with _apart_from(job), shadowed(module, encode_world_info=checked):
            return original(args)


def catch_second_join(module: Any) -> None:
    """`trl` joins the process group as it reads its arguments, and then starts its script.

    Even a single process then hangs, since gloo gives it the addresses of its peers' parents.
    """

    @wraps(module, "init_process_group")
    def _init(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        is_child = os.environ.get(_JOINED) not in (None, str(os.getpid()))
        if is_child and _FRONT_END_FILE.fullmatch(sys.argv[0]) and (job := outer_job()):
            cause = "the front end has joined the job itself, so the script that it starts cannot"
            _refuse(job, cause, shlex.join(_by_module(sys.argv)))
        result = original(*args, **kwargs)
        if variables.JOB in os.environ and "gloo" in module.get_backend():
            os.environ[_JOINED] = str(os.getpid())
        return result


def spelled(is_module: bool | None, no_python: bool | None, script: list[str]) -> list[str]:
    """As launch-safe would be told to run it."""
    flag = ["-m"] if is_module else ["--no_python"] if no_python else []
    return flag + script


def outer_job() -> Job | None:
    """The job of several ranks, if this process is one of them or was started by one."""
    # `--via accelerate` has no owner, and a job that a rank has submitted has no such folder.
    if variables.OWNER in os.environ and os.path.isdir(os.environ.get(variables.REPORTS, "")):
        return jobs.current()
    return None


def refuse_copies(job: Job | None, script: list[str], processes: int, launchers: int) -> None:
    """`launchers`: how many of them make up one inner job, which has `processes` in all."""
    if not job or job.world_size <= launchers:
        return
    script = _by_module([str(word) for word in script])
    is_front_end = script[0] == "-m" and script[1].startswith(_FRONT_END_MODULES)
    if processes == 1 and not is_front_end:
        return
    command = shlex.join(script)
    keys = job.next_round(f"launcher {hashlib.sha256(os.fsencode(command)).hexdigest()}")
    keys.add("count")
    if not poll(lambda: keys.add("count", 0) > launchers, timeout=_PATIENCE):
        job.say_once(f"{job.describe([job.rank])} starts a launcher for {command}", topic=NAME)
        return
    cause = (
        f"the ranks each start a launcher of their own for {counted(processes, 'rank')}, which "
        f"would run {job.world_size // launchers} copies of the job"
    )
    _refuse(job, cause, command)


def _refuse(job: Job, cause: str, command: str) -> NoReturn:
    job.say_once(
        f"error: {cause}. Let launch-safe start the script itself, with the inner launcher's "
        f"settings, such as --config_file:\n  launch-safe {command}\n"
        f"To run it as it is, pass --no-guard {NAME}."
    )
    raise SystemExit(EXIT_REFUSED)


def _by_module(script: list[str]) -> list[str]:
    """A front end names its script by a long path, which may differ between nodes."""
    found = _FRONT_END_FILE.fullmatch(script[0])
    return ["-m", found[1].replace("/", "."), *script[1:]] if found else script


@contextlib.contextmanager
def _apart_from(job: Job | None) -> Iterator[None]:
    """The inner ranks get numbers of their own, and must not pass for ours of those numbers."""
    names = (variables.JOB, variables.BRIEF, variables.REPORTS) if job else ()
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
