"""Slurm as a scheduler. This file reads its variables, and `job` asks its controller."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Mapping, Sequence

from launch_safe.cluster import base
from launch_safe.cluster.slurm import job, nodes, queue, requeue
from launch_safe.protocol.plan import Allocation, Environment, Placement, Resubmission, Starter
from launch_safe.topology.hosts import env_number, expand_hostlist, number_in
from launch_safe.util import procfs

_END_TIME = "SLURM_JOB_END_TIME"
# A container may be given only some of the variables.
_PRESENT = ("SLURM_JOB_ID", "SLURM_PROCID", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
# Ids from here up belong to the batch, extern and interactive steps: one process each.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_SHELLS = frozenset("bash sh zsh csh tcsh ksh fish dash".split())
_TASKS_PER_GPU = ("SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES")


class Slurm(base.Scheduler):
    name = "Slurm"
    volatile = "SLURM|^SRUN|^SBATCH"

    def job_id(self) -> str | None:
        return self.env.get("SLURM_JOB_ID")

    def is_present(self) -> bool:
        return any(map(self.env.get, _PRESENT))

    def job(self) -> base.JobInfo | None:
        """Describe the job. One that was resubmitted keeps the id of the first."""
        if not (number := self.job_id()):
            return None
        env, earlier = self.env, requeue.resubmission(self.env) or Resubmission([])
        aliases = [earlier.first or number, number]
        if array := env.get("SLURM_ARRAY_JOB_ID"):
            aliases += [array, f"{array}_{env.get('SLURM_ARRAY_TASK_ID')}"]
        cluster, requeues = env.get("SLURM_CLUSTER_NAME", ""), job.restarts(env) + earlier.requeues
        return base.JobInfo(aliases[0], cluster, requeues, self.can_requeue(), tuple(aliases))

    def start_time(self) -> float | None:
        with contextlib.suppress(*job.ERRORS):
            return float(self.env.get("SLURM_JOB_START_TIME") or job.Job(self.env)["StartTime"])
        return None

    def end_time(self) -> float | None:
        if not self.job_id():
            return None
        with contextlib.suppress(*job.ERRORS):
            return job.Job(self.env).end_time()
        end = number_in(self.env.get(_END_TIME))
        # A job that has outlived this time has had its limit raised.
        return end if end and 0 < end - time.time() < job.NO_LIMIT else None

    def placement(self) -> Placement | None:
        """Read SLURM_STEP_ID=0 SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NODELIST=n[1-2].

        In a heterogeneous step all of these cover the whole step. Task 0 need not be on the first
        host of the list, there or under `--distribution=arbitrary`.
        """
        env = self.env
        step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID", ""))
        if not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP or "SLURM_PROCID" not in env:
            return None
        name = f"{env.get('SLURM_JOB_ID', env.get('SLURM_JOBID', ''))}.{step}"
        hosts = expand_hostlist(env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", ""))
        size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"
        return Placement(
            source=f"Slurm step {name}",
            kind=Starter.STEP,
            task=env_number(env, "SLURM_PROCID"),
            tasks=env_number(env, size),
            job=f"slurm {name} {env.get('SLURM_RESTART_COUNT', 0)}",
            node=env.get("SLURMD_NODENAME") or env.get("SLURM_NODEID", ""),
            one_node=len(set(hosts)) == 1,
            hosts=tuple(dict.fromkeys(hosts)),
        )

    def step_id(self) -> str:
        return self.env.get("SLURM_STEP_ID", "")

    def task_number(self) -> str:
        return self.env.get("SLURM_PROCID", "")

    def node_name(self) -> str:
        return self.env.get("SLURMD_NODENAME") or super().node_name()

    def starter_address(self) -> str | None:
        return self.env.get("SLURM_LAUNCH_NODE_IPADDR")

    def failed_nodes(self, hosts: Sequence[str]) -> list[str]:
        return nodes.failed(self.env, hosts)

    def without_inherited_step(self, ancestors: base.Ancestors) -> dict[str, str]:
        env = dict(self.env)
        # A batch script inherits the step variables of the task that submitted it.
        in_batch = any(w.endswith("/slurm_script") for argv in ancestors.values() for w in argv[:3])
        # `srun --pty bash` makes a step in which only the first task will ever run a command.
        program, *words = ancestors.get(number_in(env.get("SLURM_TASK_PID")) or -1) or [""]
        is_shell = os.path.basename(program).lstrip("-") in _SHELLS and "SLURM_PTY_PORT" in env
        if in_batch or (is_shell and all(word.startswith("-") for word in words)):
            env.pop("SLURM_PROCID", None)
        return env

    def allocation(self) -> Allocation | None:
        """Read SLURM_JOB_NODELIST=n[1-3], or SLURM_JOB_NODELIST_HET_GROUP_0=n3 and so on."""
        env = self.env
        lists: list[str] = []
        while component := env.get(f"SLURM_JOB_NODELIST_HET_GROUP_{len(lists)}"):
            lists.append(component)
        hosts = expand_hostlist(",".join(lists) or env.get("SLURM_JOB_NODELIST", ""))
        if not hosts or "SLURM_JOB_ID" not in env:
            return None
        return Allocation(
            scheduler=self.name,
            job=env["SLURM_JOB_ID"],
            hosts=tuple(dict.fromkeys(hosts)),
            components=len(lists) or 1,
            tasks=number_in(env.get("SLURM_NTASKS")),
            gpus_per_node=number_in(env.get("SLURM_GPUS_PER_NODE", "").split(":")[-1]),  # a100:4
        )

    def start_step(self, allocation: Allocation, nodes: int) -> base.Start:
        """Return the srun for one task on each node, with all that the allocation has there."""
        if allocation.components > 1:
            return self._srun("--ntasks-per-node=1", f"--het-group=0-{allocation.components - 1}")
        allocated = max((allocation.tasks or 0) // len(allocation.hosts), 1)
        # No step may have more GPUs per task than its job, so such a job keeps its tasks.
        each = allocated if "SLURM_GPUS_PER_TASK" in self.env else 1
        flags = [f"--nodes={nodes}", f"--ntasks={nodes * each}", f"--ntasks-per-node={each}"]
        if (cpus := number_in(self.env.get("SLURM_CPUS_PER_TASK"))) is not None:
            flags.append(f"--cpus-per-task={cpus * allocated // each}")
        if each > 1:
            flags += unbind_gpus({}, self.env)
        if "SLURM_STEP_ID" in self.env:  # The shell is itself a step, and holds the resources.
            flags.append("--overlap")
        return self._srun(*flags)

    def start_on(self, hosts: Sequence[str]) -> base.Start:
        counts = (f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}")
        return self._srun("--ntasks-per-node=1", *counts, f"--nodelist={','.join(hosts)}")

    def _srun(self, *flags: str) -> base.Start:
        # srun refuses --ntasks-per-node beside these variables.
        env = {k: v for k, v in self.env.items() if not k.startswith(_TASKS_PER_GPU)}
        # The user has not typed srun, so one Ctrl-C must reach the job, not only print its state.
        return ["srun", "--export=ALL", "--disable-status", *flags], env

    def granted_gpus(self, or_job: bool = False) -> tuple[str, ...]:
        of_job = self.env.get("SLURM_JOB_GPUS", "") if or_job else ""
        return tuple((self.env.get("SLURM_STEP_GPUS") or of_job).replace(",", " ").split())

    def physical_gpus(self, labels: tuple[str, ...]) -> tuple[str, ...]:
        env, granted = self.env, self.granted_gpus(or_job=True)
        if labels != tuple(map(str, range(len(granted)))):
            return ()
        # With ConstrainDevices, SLURM_STEP_GPUS names the step's first GPUs in every task.
        is_bound = env.get("SLURM_GPUS_ON_NODE") != str(len(granted)) and "SLURM_PROCID" in env
        if is_bound and (len(labels) == 1 or "SLURM_GPUS_PER_TASK" in env):
            return tuple(f"GPU {label} of task {env['SLURM_PROCID']}" for label in labels)
        return granted

    def can_requeue(self) -> bool:
        # An environment without HOME was cut down by --export, and tells nothing.
        is_batch = self.env.get("ENVIRONMENT") == "BATCH" or "HOME" not in self.env
        return bool(self.job_id() and (is_batch or requeue.resubmission(self.env)))

    def requeue(
        self, terminated: bool, timeout: float = base.REQUEUE_TIMEOUT, avoid: Sequence[str] = ()
    ) -> bool:
        return bool(self.job_id()) and requeue.requeue(self.env, terminated, timeout, avoid)

    def launcher_env(self) -> dict[str, str]:
        env = dict(self.env)
        with contextlib.suppress(*job.ERRORS):
            own = job.Job(self.env)
            values = {_END_TIME: own.end_time() or 0, "SLURM_RESTART_COUNT": int(own["Restarts"])}
            for name, value in values.items():
                env.pop(name, None)  # It may be inherited from the job that submitted this one.
                if value:
                    env[name] = str(value)
        return env

    def starter_pid(self) -> int | None:
        """Find this step's srun among others, by SLURM_SRUN_COMM_PORT=41233."""
        if not (port := number_in(self.env.get("SLURM_SRUN_COMM_PORT"))):
            return None
        sruns = [pid for pid in procfs.pids() if procfs.read(pid, "comm") == "srun\n"]
        parents = (pid for pid in sruns if procfs.parent(pid) not in sruns)  # Each has a fork.
        return next((pid for pid in parents if procfs.listens(pid, port)), None)

    def log_files(self) -> list[str]:
        with contextlib.suppress(*job.ERRORS):
            own = job.Job(self.env)
            return [requeue.log_path(own, stream) for stream in ("StdOut", "StdErr")]
        return []

    def appends_to_logs(self) -> bool:
        with contextlib.suppress(*job.ERRORS):
            return requeue.appends(job.Job(self.env))
        return True

    def queued_jobs(self) -> list[base.QueuedJob]:
        return queue.jobs(self.env)

    def first_job(self, job: str) -> str:
        return queue.first_job(self.env, job)


def unbind_gpus(given: Mapping[str, str], env: Environment) -> list[str]:
    """Return the flag that shows each task the node's GPUs, if srun's `given` flags need it.

    With one GPU per task, a cgroup can hide the others from NCCL, which then fails. The launchers
    hand out the node's GPUs themselves. --gres-flags=allow-task-sharing is no safe default: it
    renumbers the GPUs from 0, also where no cgroup does.
    """
    per_task = given.get("gpus-per-task") or env.get("SLURM_GPUS_PER_TASK", "")
    kind, _, count = per_task.rpartition(":")
    is_mig = re.search(r"[0-9]g\.[0-9]+gb", kind)  # A process can use only one slice.
    # Slurm exports the binding that --gpus-per-task implies.
    inherited = env.get("SLURM_GPU_BIND") or env.get("SLURM_TRES_BIND") or "per_task"
    chosen = given.keys() & {"gpu-bind", "tres-bind", "gres-flags"} or "per_task" not in inherited
    if count != "1" or is_mig or chosen:
        return []
    with contextlib.suppress(base.CommandError):
        release = re.search(r"([0-9]+)\.([0-9]+)", base.run(["srun", "--version"], env))
        # Earlier releases unset CUDA_VISIBLE_DEVICES for `none`, which can show other jobs' GPUs.
        if release and (int(release[1]), int(release[2])) >= (23, 11):
            return ["--gpu-bind=none"]
    return []
