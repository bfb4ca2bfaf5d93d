"""Which GPUs a task sees. None is needed: torch's count of usable devices is an argument."""

import subprocess

import pytest
from harness import until

from launch_safe.launcher import machine
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Gpus, Placement, Starter, Task
from launch_safe.topology.planner import make_plan

CUDA = ("CUDA_VISIBLE_DEVICES",)
ROCM = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize(
    ("env", "names", "usable", "ids", "gpus"),
    [
        ({}, CUDA, 2, None, Gpus(("0", "1"))),
        ({"CUDA_VISIBLE_DEVICES": "3,1,9"}, CUDA, 2, "all", Gpus(("3", "1"))),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, CUDA, 0, None, Gpus()),
        ({"HIP_VISIBLE_DEVICES": "2,3"}, ROCM, 2, None, Gpus(("2", "3"))),
        (
            {"ROCR_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": "2"},
            ROCM,
            1,
            None,
            Gpus(("6",)),
        ),
        ({}, CUDA, 8, "5,4", Gpus(("5", "4"))),
        (
            {"CUDA_VISIBLE_DEVICES": "0", "SLURM_STEP_GPUS": "6"},
            CUDA,
            1,
            None,
            Gpus(("0",), ("6",)),
        ),
    ],
)
def test_visible_gpus(env, names, usable, ids, gpus):
    assert machine.visible_gpus(env, names, usable, ids) == gpus


def test_rocm_lists_are_not_applied_twice():
    env = {"ROCR_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "1"}
    assert machine.show_gpus(env, ROCM, ["1", "0"]) == {
        "ROCR_VISIBLE_DEVICES": "1,0",
        "CUDA_VISIBLE_DEVICES": "0,1",
    }


def plan_of(*tasks):
    """Each task of one node, as its environment, torch's count and NVML's list."""
    found = [
        machine.visible_gpus({"SLURM_PROCID": str(n), **env}, CUDA, usable, None, uuids)
        for n, (env, usable, uuids) in enumerate(tasks)
    ]
    step = Placement("Slurm step 1.0", Starter.STEP, tasks=len(tasks))
    plan = make_plan(step, [Task("n1", "n1", gpus=gpus) for gpus in found])
    return [(s.first_local_rank, s.visible) for s in plan.shares], " ".join(plan.warnings)


def slurm(visible, granted, on_node):
    names = ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")
    return dict(zip(names, (visible, granted, str(on_node))))


@pytest.mark.parametrize("nvml", [True, False])
def test_one_gpu_per_task_where_slurm_constrains_devices(nvml):
    """Slurm then gives every task the same two lists."""
    ranks, warnings = plan_of(*((slurm("0", "4", 4), 1, [f"GPU-{n}"] * nvml) for n in range(4)))
    assert ranks == [(0, None)] * 4
    assert "--gpu-bind=none" in warnings
    assert "idle" not in warnings


@pytest.mark.parametrize("uuids", [["GPU-a", "GPU-b"], []])
def test_one_gpu_per_task_without_a_cgroup_is_widened(uuids):
    tasks = (slurm("0", "0", 2), 1, uuids), (slurm("1", "1", 2), 1, uuids)
    assert plan_of(*tasks) == ([(0, ["0", "1"]), (1, ["0", "1"])], "")


@pytest.mark.parametrize("uuids", [["GPU-a"], []])
def test_two_tasks_on_one_gpu_are_refused(uuids):
    with pytest.raises(LaunchError, match="1 visible GPU for 2 ranks"):
        plan_of(*[(slurm("0", "4", 1), 1, uuids)] * 2)


def test_containers_that_each_see_gpu_0():
    assert plan_of(({}, 1, ["GPU-a"]), ({}, 1, ["GPU-b"]))[0] == [(0, None), (0, None)]


@pytest.mark.parametrize("kind", ["GPU", "MIG"])
def test_no_task_is_given_a_uuid_that_it_may_be_unable_to_open(kind):
    ranks, warnings = plan_of(*((slurm(f"{kind}-{n}", str(n), 2), 1, []) for n in range(2)))
    assert ranks == [(0, None), (0, None)]
    assert "allow-task-sharing" in warnings


def test_tasks_with_the_same_uuids_are_numbered_as_usual():
    assert plan_of(*[(slurm("GPU-a,GPU-b", "0,1", 2), 2, [])] * 2) == ([(0, None), (1, None)], "")


def test_mig_slices_that_cuda_does_not_show_are_named():
    _, warnings = plan_of((slurm("MIG-a,MIG-b,MIG-c", "0,1,2", 3), 1, ["GPU-a"]))
    assert "MIG slices are left idle: 2 on n1" in warnings


def test_a_batch_script_that_runs_open_mpi_5_may_be_starting_its_peers(tmp_path):
    """That mpirun runs as prterun."""
    (tmp_path / "prterun").symlink_to("/bin/cat")
    with subprocess.Popen(tmp_path / "prterun", stdin=subprocess.PIPE):
        until(lambda: machine.shell_starts_peers("no job"), timeout=10)
