"""Commands that are given once and must start the launchers of the other nodes themselves."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import socket
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass

from launch_safe import variables
from launch_safe.launcher import summary
from launch_safe.launcher.liaison import Liaison, Verdict
from launch_safe.launcher.processes import Processes, Spec
from launch_safe.launcher.reaper import Reaper
from launch_safe.launcher.settings.command import Command
from launch_safe.launcher.signals import Signals
from launch_safe.launcher.supervisor import Supervisor
from launch_safe.messages import LaunchError, counted, say
from launch_safe.submit import commands, mpirun, shield
from launch_safe.topology.slurm import Allocation


@dataclass(frozen=True)
class Started:
    """What a launcher learns from the one that started it."""

    slots: list[list[int]] | None = None  # each task's devices, under DeepSpeed's host filters

    @classmethod
    def read(cls, env: Mapping[str, str]) -> Started | None:
        return cls(**json.loads(env[variables.STARTED])) if variables.STARTED in env else None

    def environment(self) -> dict[str, str]:
        return {**os.environ, variables.STARTED: json.dumps(vars(self))}


def supervise(specs: list[Spec], scratch: str, on_terminal: bool = False) -> Verdict:
    """Run programs that are no ranks. `scratch` is removed afterwards."""
    reaper = Reaper(scratch)
    processes = Processes(reaper, on_terminal, deaf=True)
    verdict = Supervisor(processes, Liaison(), Signals(), socket.gethostname()).run(specs)
    reaper.close()
    return verdict


def run(command: Command, specs: list[Spec]) -> int:
    """Run the programs that start the job, and end as they do."""
    for spec in specs:
        if not shutil.which(spec.argv[0]):
            raise LaunchError(
                f"this command needs {spec.argv[0]} to start the other nodes, and it is not on "
                "the PATH. Install it, or start launch-safe on every node yourself."
            )
    lines = [spec.shown or shlex.join(spec.argv) for spec in specs]
    if command.options.dry_run:
        plan = {
            "version": summary.JSON_VERSION,
            "action": "start",
            "commands": [s.argv for s in specs],
        }
        print(json.dumps(plan) if command.options.json else "\n".join(lines), flush=True)
        return 0
    if len(specs) == 1:
        argv = specs[0].argv
        if argv[0].startswith("mpi") and mpirun.is_open_mpi(argv[0]):
            argv = [*shield.FOR_MPIRUN, *argv]
        sys.stdout.flush()
        os.execvpe(argv[0], argv, specs[0].env)
    verdict = supervise(specs, tempfile.mkdtemp(prefix="launch-safe-"))
    if verdict.code == 255:
        say(f"error: {verdict.text}. Check that ssh reaches that host without a password.")
    return verdict.code


def step(command: Command, allocation: Allocation, nodes: int) -> list[Spec]:
    say(f"starting srun on {counted(nodes, 'node')} of Slurm job {allocation.job}")
    srun = commands.srun_in_allocation(os.environ, allocation, nodes)
    return [Spec("srun", srun + command.again(), commands.for_srun(Started().environment()))]
