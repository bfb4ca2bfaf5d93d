"""`launch-safe sbatch [sbatch's flags] -- [flags] script [arguments]`. It imports no torch."""

from __future__ import annotations

import os
import subprocess

from launch_safe.submit import commands, sbatch, slurm_flags, start
from launch_safe.submit.request import parse


def run(argv: list[str]) -> int:
    if not (request := parse("sbatch", argv)):
        return 0
    script = sbatch.render(request, os.environ)
    said = slurm_flags.said(slurm_flags.parse("sbatch", request.flags)[0])
    if not any(name.startswith("container") for name in said):
        request.check_script(said.get("chdir", ""))
    if request.dry_run:
        return start.show(script)
    start.need("sbatch")
    env = commands.outside_job(os.environ)
    argv = ["sbatch", *request.flags]
    code = subprocess.run(argv, input=os.fsencode(script), env=env, close_fds=False).returncode
    return code if code >= 0 else 128 - code
