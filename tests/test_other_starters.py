"""Kubeflow, which speaks through torchrun's PET_* variables, and starters that we cannot join."""

import pytest

from launch_safe.messages import LaunchError
from launch_safe.topology import locate, torchrun
from launch_safe.topology.records import Request, Wiring

POD = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "job-0"}
RANK_VARIABLES = "RANK LOCAL_RANK GROUP_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT"


def pods(local, line, variables="PET_MASTER_ADDR=127.0.0.1 PET_MASTER_PORT=23456"):
    """What each rank of two pods was told, and the pods' output."""
    env = f"PET_NNODES=2 PET_NPROC_PER_NODE=3 {variables}"
    jobs = [local.start(f"{env} PET_NODE_RANK={n} {line} $S/report.py") for n in (0, 1)]
    text = "".join(job.wait().text for job in jobs)
    names = ["PET_NODE_RANK", *RANK_VARIABLES.split()]
    return sorted([r["env"].get(n) for n in names] for r in local.records(clear=True)), text


def test_pods_get_the_ranks_that_accelerate_gives(local):
    # Accelerate would take a port that the other pod holds on this host for a busy one.
    endpoint = "PET_RDZV_ENDPOINT=127.0.0.1:29631"
    stock, _ = pods(local, "accelerate launch --multi_gpu --num_processes 2", endpoint)
    ours, text = pods(local, "launch-safe --multi_gpu --num_processes 2", endpoint)
    assert [row[:2] for row in stock] == [["0", "0"], ["0", "1"], ["1", "2"], ["1", "3"]]
    assert ours == stock
    assert "warning" not in text


@pytest.mark.matrix
def test_pods_on_two_hosts(site):
    found = []
    for launcher in ("accelerate launch", "launch-safe", "launch-safe --via accelerate"):
        env = "PET_NNODES=2 PET_MASTER_ADDR=n1 PET_MASTER_PORT=23456"
        line = f"{launcher} --multi_gpu --num_processes 2 $S/report.py"
        for job in [site.start(f"{env} PET_NODE_RANK={n} {line}", f"n{n + 1}") for n in (0, 1)]:
            job.wait()
        assert site.layout() == "n1:0/0 n1:1/0 n2:0/1 n2:1/1"
        names = RANK_VARIABLES.split()
        found.append([[r["env"][name] for name in names] for r in site.records(clear=True)])
    assert found[1] == found[0]


@pytest.mark.matrix
def test_pods_of_one_plain_process_stay_apart_as_under_accelerate_and_say_so(local):
    ranks, text = pods(local, "launch-safe")
    assert [row[1] for row in ranks] == [None, None]
    assert text.count("PET_NNODES=2 says that this is one of several tasks") == 2


@pytest.mark.matrix
@pytest.mark.parametrize("launcher", ["accelerate launch", "launch-safe"])
def test_an_elastic_job_starts_with_fewer_pods_than_the_most(local, launcher):
    env = "PET_NNODES=1:4 PET_RDZV_ENDPOINT=127.0.0.1:29632"
    flags = "--multi_gpu --num_processes 2 --rdzv_backend c10d --rdzv_conf last_call_timeout=1"
    result = local.run(f"{env} {launcher} {flags} $S/report.py")
    assert [record["env"]["WORLD_SIZE"] for record in local.records()] == ["2", "2"]
    assert len(result.lines("makes the job elastic")) == (launcher == "launch-safe")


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
    assert torchrun.describes_job(POD, Request(config=Wiring(num_machines=1)))
    assert not torchrun.describes_job(POD, Request(config=Wiring(num_machines=3)))
    assert not torchrun.describes_job(POD | {"PET_STANDALONE": "1"}, Request())
    assert not torchrun.describes_job(POD | {"PET_NNODES": ""}, Request())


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
    assert locate.detect(env) is None
    assert "each may train its own copy" in locate.unjoined_tasks(env, Request())
    assert not locate.unjoined_tasks(env, Request(Wiring(num_machines=1)))


def test_a_single_task_of_an_unknown_starter_gets_no_warning():
    assert not locate.unjoined_tasks({"PMI_RANK": "0", "PMI_SIZE": "1"}, Request())
