"""Kubeflow's pods, which describe the job in torchrun's PET_* variables."""

import pytest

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
