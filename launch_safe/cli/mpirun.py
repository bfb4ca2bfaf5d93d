"""`launch-safe mpirun [mpirun's flags] -- [flags] script [arguments]`. It imports no torch."""

from __future__ import annotations

from launch_safe.submit import mpirun, slurm_job, start
from launch_safe.submit.request import parse


def run(argv: list[str]) -> int:
    if not (request := parse("mpirun", argv)):
        return 0
    if request.setup is not None:
        return start.after_setup(request)
    env = start.environment()
    if not {"wdir", "wd"} & {word.lstrip("-") for word in request.flags}:
        request.check_script()
    program, is_open_mpi = mpirun.find()
    if is_open_mpi:
        flags, more = mpirun.open_mpi(request.flags, env, slurm_job.is_attended(env))
    else:
        flags, more = mpirun.hydra(request.flags, env)
    command = start.as_one_word(request.launcher(), env)
    kind = "open_mpi" if is_open_mpi else "hydra"
    return start.run(request, kind, [program, *flags, *command], env, more)
