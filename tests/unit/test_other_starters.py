"""Kubeflow, which speaks through torchrun's PET_* variables, and starters that we cannot join."""

import pytest

from launch_safe import cluster
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import DistributedFlags, Request
from launch_safe.topology import locate

POD = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "job-0"}


def test_a_pods_placement():
    request, located = locate.by_torchrun_variables(POD | {"PET_MASTER_PORT": "1"}, Request())
    assert (located.outcome.task, located.outcome.tasks, located.note) == (1, 2, None)
    assert (request.merged.main_process_ip, request.merged.main_process_port) == ("job-0", None)


def test_a_range_under_the_static_backend_waits_for_all_its_nodes():
    env = {"PET_NNODES": "1:4", "PET_RDZV_ENDPOINT": "[fd00::1]:23456"}
    request, located = locate.by_torchrun_variables(env, Request())
    assert (located.outcome.task, located.outcome.tasks) == (None, 4)
    assert (request.merged.main_process_ip, request.merged.main_process_port) == ("fd00::1", 23456)
    assert "waits for 4 nodes" in located.note


def test_accelerates_own_machines_win():
    assert locate.torchrun_describes_job(POD, Request(config=DistributedFlags(num_machines=1)))
    assert not locate.torchrun_describes_job(POD, Request(config=DistributedFlags(num_machines=3)))
    assert not locate.torchrun_describes_job(POD | {"PET_STANDALONE": "1"}, Request())
    assert not locate.torchrun_describes_job(POD | {"PET_NNODES": ""}, Request())


@pytest.mark.parametrize("bad", [{"PET_NNODES": "two"}, {"PET_NODE_RANK": "2"}])
def test_bad_variables_are_named(bad):
    with pytest.raises(LaunchError, match=next(iter(bad))):
        locate.by_torchrun_variables(POD | bad, Request())


@pytest.mark.parametrize(
    "env",
    [
        {"PMI_RANK": "0", "PMI_SIZE": "2"},
        {"PALS_RANKID": "1"},
        {"FLUX_TASK_RANK": "0", "FLUX_JOB_SIZE": "4"},
        {"RANK": "0", "WORLD_SIZE": "2"},
    ],
)
def test_tasks_of_an_unknown_starter_do_not_train_apart_in_silence(env):
    assert cluster.detect(env) is None
    assert "each may train its own copy" in locate.unjoined_tasks(env, Request())
    assert not locate.unjoined_tasks(env, Request(DistributedFlags(num_machines=1)))


def test_a_single_task_of_an_unknown_starter_gets_no_warning():
    assert not locate.unjoined_tasks({"PMI_RANK": "0", "PMI_SIZE": "1"}, Request())
