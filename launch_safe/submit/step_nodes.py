"""Says which nodes of an allocation the wrapper's steps may use, and rewrites srun's flags."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from launch_safe.cluster.slurm import Slurm
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Environment
from launch_safe.submit import srun
from launch_safe.submit.limits import BOTH, Limits, tasks_per_node
from launch_safe.submit.srun import SlurmFlag
from launch_safe.topology.hosts import expand_hostlist, number_in

# With these the user places the tasks, or the step is in another job.
_FIXED = {"het-group", "nodefile", "jobid", "r", "relative"}


class StepNodes:
    def __init__(self, components: srun.Components, env: Environment, limits: Limits) -> None:
        self._components, self._env, self._limits = components, env, limits
        self._given = given = srun.values_of(components[0])
        self._pool = pool = self._usable() if len(components) == 1 else []
        # The nodes that the flags as typed would take.
        self._typed = min(number_in(given.get("nodes")) or len(pool), len(pool))
        self.first: tuple[str, ...] = ()  # of the first step; none if Slurm chooses them
        self.spares: tuple[str, ...] = ()
        if limits.chooses_nodes:
            self._hold_back(limits.spare_nodes or 0)
        elif self._typed == len(pool):
            self.first = tuple(pool)

    def _usable(self) -> list[str]:
        """Return the nodes that the flags allow, or none if the wrapper cannot choose."""
        given, allocation = self._given, Slurm(self._env).allocation()
        by_hand = given.get("distribution", "").startswith("arbitrary") or given.keys() & _FIXED
        in_files = "/" in given.get("nodelist", "") + given.get("exclude", "")
        if not allocation or allocation.components > 1 or by_hand or in_files:
            return []
        if "SLURM_HOSTFILE" in self._env or not given.get("nodes", "1").isdecimal():
            return []
        with contextlib.suppress(LaunchError):  # srun says what is wrong with the lists.
            named = list(dict.fromkeys(expand_hostlist(given.get("nodelist", ""))))
            if len(named) < (number_in(given.get("nodes")) or 1):  # Slurm adds to those.
                named = list(dict.fromkeys([*named, *allocation.hosts]))
            left_out = set(expand_hostlist(given.get("exclude", "")))
            if set(named) <= set(allocation.hosts):
                return [node for node in named if node not in left_out]
        return []

    def _hold_back(self, spares: int) -> None:
        pool = self._pool
        if not pool:
            raise LaunchError(
                f"{BOTH} need a step whose nodes launch-safe can choose among the job's. Leave "
                "out heterogeneous components, node files, a range of nodes, --relative, --jobid "
                "and an arbitrary distribution, and name only nodes of the job."
            )
        count = min(self._typed, len(pool) - spares)
        has_total = "gpus" in self._given or "SLURM_GPUS" in self._env
        self._limits.check(count + spares, counts_all_gpus=has_total)
        self.first, self.spares = tuple(pool[:count]), tuple(pool[count : count + spares])
        self._tasks_per_node()

    def as_reported(self, nodes: tuple[str, ...]) -> tuple[str, ...]:
        """Return the nodes that Slurm has chosen, if a later step can be given the same."""
        return nodes if len(nodes) == self._typed and set(nodes) <= set(self._pool) else ()

    def components(self, nodes: Sequence[str], is_later: bool = False) -> srun.Components:
        """Return the user's flags, for a step on `nodes`."""
        if not self._limits.chooses_nodes:
            is_open = is_later and nodes and not self.first  # Private disks have its checkpoints.
            flags = [flag for flag in self._components[0] if flag.name != "nodelist"]
            return [[*flags, _flag("nodelist", ",".join(nodes))]] if is_open else self._components
        new = {"nodes": str(len(nodes)), "nodelist": ",".join(nodes)}
        if per_node := self._tasks_per_node():
            new["ntasks"] = str(per_node * len(nodes))
        flags = [flag for flag in self._components[0] if flag.name not in new]
        # srun refuses --exclusive beside --overlap. In a step, it implies --exact.
        flags = [_flag("exact") if flag.name == "exclusive" else flag for flag in flags]
        flags += [] if "overlap" in self._given else [_flag("overlap")]
        return [[*flags, *(_flag(name, value) for name, value in new.items())]]

    def _tasks_per_node(self) -> int | None:
        given, env = self._given, self._env
        if count := number_in(given.get("ntasks-per-node") or given.get("tasks-per-node")):
            return count
        tasks, nodes = number_in(given.get("ntasks")), self._typed
        if not tasks:
            tasks, nodes = number_in(env.get("SLURM_NTASKS")), self._job_size()
        return tasks_per_node(tasks, nodes) if tasks else None

    def _job_size(self) -> int:
        return number_in(self._env.get("SLURM_JOB_NUM_NODES")) or len(self._pool)


def _flag(name: str, value: str | None = None) -> SlurmFlag:
    return SlurmFlag(name, value, f"--{name}")
