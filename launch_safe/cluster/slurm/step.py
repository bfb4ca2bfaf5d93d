"""Slurm: the step that this task belongs to, and the allocation around it."""

from __future__ import annotations

import re

from launch_safe.protocol.plan import Allocation, Environment, Placement
from launch_safe.topology.hosts import env_number, expand_hostlist

# Ids from here up belong to the batch, extern and interactive steps: one process each.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def detect(env: Environment) -> Placement | None:
    """SLURM_STEP_ID=0 SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NODELIST=n[1-2]

    In a heterogeneous step all of these cover the whole step. Task 0 need not be on the first
    host of the list, there or under `--distribution=arbitrary`.
    """
    step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID", ""))
    if not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP or "SLURM_PROCID" not in env:
        return None
    job = env.get("SLURM_JOB_ID", env.get("SLURM_JOBID", ""))
    hosts = expand_hostlist(env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", ""))
    size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"
    return Placement(
        source=f"Slurm step {job}.{step}",
        kind="slurm",
        task=env_number(env, "SLURM_PROCID"),
        tasks=env_number(env, size),
        job=f"slurm {job}.{step} {env.get('SLURM_RESTART_COUNT', 0)}",
        node=env.get("SLURMD_NODENAME") or env.get("SLURM_NODEID", ""),
        one_node=len(set(hosts)) == 1,
        hosts=tuple(dict.fromkeys(hosts)),
    )


def allocation(env: Environment) -> Allocation | None:
    """SLURM_JOB_ID=12 SLURM_JOB_NODELIST=n[1-3], or SLURM_JOB_NODELIST_HET_GROUP_0=n3 and so on."""
    lists: list[str] = []
    while component := env.get(f"SLURM_JOB_NODELIST_HET_GROUP_{len(lists)}"):
        lists.append(component)
    hosts = expand_hostlist(",".join(lists) or env.get("SLURM_JOB_NODELIST", ""))
    if not hosts or "SLURM_JOB_ID" not in env:
        return None
    return Allocation(
        job=env["SLURM_JOB_ID"],
        hosts=tuple(dict.fromkeys(hosts)),
        components=len(lists) or 1,
        tasks=_last_number(env.get("SLURM_NTASKS", "")),
        gpus_per_node=_last_number(env.get("SLURM_GPUS_PER_NODE", "")),
    )


def _last_number(text: str) -> int | None:
    """4, or a100:4"""
    match = re.search(r"(?:^|:)([0-9]+)$", text)
    return int(match[1]) if match else None
