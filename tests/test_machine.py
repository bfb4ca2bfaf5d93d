"""No GPU is needed: torch's count of usable devices is an argument."""

import pytest

from launch_safe.launcher import machine
from launch_safe.topology.records import Gpus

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
