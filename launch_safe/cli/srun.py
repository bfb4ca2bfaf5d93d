"""`launch-safe srun [srun's flags] -- [flags] script [arguments]`. It imports no torch."""

from __future__ import annotations

from launch_safe.submit import slurm_flags, slurm_job, srun, start
from launch_safe.submit.request import parse


def run(argv: list[str]) -> int:
    if not (request := parse("srun", argv)):
        return 0
    components = slurm_flags.parse("srun", request.flags)
    if request.setup is not None:
        return start.after_setup(request)
    env = start.environment()
    in_container = srun.in_container(components, env)
    if not in_container:
        request.check_script(slurm_flags.said(components[0]).get("chdir", ""))
    command = request.launcher(in_container)
    if ":" in command or slurm_job.is_attended(env):
        command = start.as_one_word(command, env)
    flags = srun.flags(components, env, request.words)
    return start.run(request, "srun", ["srun", *flags, *command], env, {})
