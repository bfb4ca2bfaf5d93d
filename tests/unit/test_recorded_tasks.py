"""The plans for environments that real Slurm and Open MPI have given their tasks."""

import pytest
from recorded_tasks import tasks_of

from launch_safe import cluster
from launch_safe.launcher.machine import visible_gpus
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import DistributedFlags, Request, Task
from launch_safe.topology.planner import make_plan

BLOCK = "n1:0/0 n1:1/0 n2:0/1 n2:1/1"
CUDA = "CUDA_VISIBLE_DEVICES"


def plan_for(name, num_processes=None):
    request, tasks = Request(DistributedFlags(num_processes)), []
    for number, (host, env) in enumerate(tasks_of(name)):
        placement = cluster.detect(env)
        assert (placement.task, placement.tasks) == (number, len(tasks_of(name)))
        gpus = visible_gpus(env, (CUDA,), 0, None)
        tasks.append(Task(host, placement.node or host, request, gpus, placement.local_task))
    return make_plan(placement, tasks)


def local_ranks(share):
    return range(share.first_local_rank, share.first_local_rank + share.count)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("task-per-rank", BLOCK),
        ("cyclic", "n1:0/0 n2:0/1 n1:1/0 n2:1/1"),
        ("uneven", "n1:0/0 n1:1/0 n2:0/1"),
        ("mpirun-by-slot", BLOCK),
    ],
)
def test_layout(name, layout):
    """A layout has `host:local rank/node` for each rank."""
    shares = plan_for(name).shares
    assert [rank for share in shares for rank in share.ranks] == list(range(len(layout.split())))
    assert [
        f"{s.host}:{n}/{s.group_rank}" for s in shares for n in local_ranks(s)
    ] == layout.split()


@pytest.mark.parametrize(
    ("name", "gpus"),
    [
        ("two-gpus-per-node", "0101"),
        ("tasks-share-gpus", "01"),
        ("gpu-bind", "10"),
        ("own-gpu-order", "10"),
    ],
)
def test_local_rank_picks_the_right_gpu(name, gpus):
    plan, picked = plan_for(name), ""
    for share, (_, env) in zip(plan.shares, tasks_of(name)):
        visible = share.visible or env[CUDA].split(",")
        picked += "".join(visible[n] for n in local_ranks(share))
    assert picked == gpus
    assert not [warning for warning in plan.warnings if "idle" in warning]


def test_idle_gpus_get_a_warning():
    warnings = " ".join(plan_for("two-gpus-per-node", 2).warnings)
    assert "GPUs are left idle, with no rank: 1 of 2 on n1, 1 of 2 on n2" in warnings


def test_more_ranks_than_gpus_are_refused():
    with pytest.raises(LaunchError, match="1 visible GPU for 2 ranks"):
        plan_for("one-gpu-per-node", 4)
