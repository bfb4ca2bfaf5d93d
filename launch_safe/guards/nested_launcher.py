"""The `nested_launcher` guard: ranks that each start a launcher would multiply the job.

torchrun, `accelerate launch` and `deepspeed`, in every version, do not ask whether they run
inside a rank, and front ends such as `trl` call them unseen. Each rank then trains a whole copy,
on the same GPUs and into the same folder.

A launcher that one rank starts is a helper, and runs. So ranks count who starts the same command.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator
from typing import Any

from launch_safe.distributed import nested_launch as nested
from launch_safe.distributed.job import Job
from launch_safe.guards.patching import Call, requires, shadowed, wraps
from launch_safe.protocol import config, variables


@requires("launch_agent(config,entrypoint,args) LaunchConfig.max_nodes LaunchConfig.nproc_per_node")
def catch_torchrun(module: Any) -> None:
    """Check torchrun's launches. `accelerate launch` comes here too, for several processes."""

    @wraps(module, "launch_agent")
    def _launch(call: Call) -> Any:
        launch, program, words = call["config"], call["entrypoint"], call["args"]
        if not isinstance(program, str):  # A function, as from `notebook_launcher`.
            script = sys.argv
        elif list(words[:1]) == ["-u"]:
            script = list(words[1:])
        else:
            script = ["--no_python", program, *words]
        job, nodes = nested.outer_job(), launch.max_nodes
        nested.refuse_copies(job, script, launch.nproc_per_node * nodes, nodes)
        with _apart_from(job):
            return call()


def catch_deepspeed(module: Any) -> None:
    parse, encode = module.parse_args, module.encode_world_info

    @wraps(module, "main")
    def _main(call: Call) -> Any:
        job, given = nested.outer_job(), parse(call["args"])

        def checked(slots: dict[str, list[int]]) -> Any:
            words = [given.user_script, *given.user_args]
            script = nested.spelled(given.module, given.no_python, words)
            launchers = len(slots) if getattr(given, "no_ssh", False) else 1
            nested.refuse_copies(job, script, sum(map(len, slots.values())), launchers)
            return encode(slots)

        with _apart_from(job), shadowed(module, encode_world_info=checked):
            return call()


@requires("get_backend")
def catch_second_join(module: Any) -> None:
    """Refuse `trl`, which joins the process group as it reads its arguments, and then its script.

    Even a single process then hangs, since gloo gives it the addresses of its peers' parents.
    """

    @wraps(module, "init_process_group")
    def _init(call: Call) -> Any:
        is_child = os.environ.get(variables.JOINED) not in (None, str(os.getpid()))
        is_front_end = is_child and nested.FRONT_END_FILE.fullmatch(sys.argv[0])
        if is_front_end and (job := nested.outer_job()):
            cause = "the front end has joined the job itself, so the script that it starts cannot"
            nested.refuse(job, cause, shlex.join(nested.by_module(sys.argv)))
        result = call()
        if config.current().job and "gloo" in module.get_backend():
            os.environ[variables.JOINED] = str(os.getpid())
        return result


@contextlib.contextmanager
def _apart_from(job: Job | None) -> Iterator[None]:
    """Hide the job from the inner ranks, which would pass for ours of the same numbers."""
    names = (variables.CONFIG, variables.REPORTS) if job else ()
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
