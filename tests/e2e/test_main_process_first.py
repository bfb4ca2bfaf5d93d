"""`main_process_first` runs its block first on one rank for each disk, and then on the others."""

import pytest
from harness import by_hand, in_matrix, shared_job, stack

JOB = "srun -N2 launch-safe --num_processes 4"
KINDS = ("global", "local")


def column(site, name):
    return [record[name] for record in site.records()]


@shared_job(params=[in_matrix("accelerate"), "transformers", in_matrix("transformers-4.36")])
def job(site, api):
    if api.endswith("4.36"):
        site.use(stack("4.36"))
    site.run(
        f"{JOB} $S/blocks.py {api} order shared private nested worker caught all_catch barrier"
    )
    return site


@pytest.fixture(params=KINDS)
def results(request, job):
    """Gives what each rank got in a scenario, for the global and for the local block."""
    return lambda scenario: column(job, f"{scenario} {request.param}")


def test_rank_0_goes_first_then_each_nodes_leader_then_the_rest(results):
    first, follower, leader, last = results("order")
    assert first[1] <= leader[0]
    assert leader[1] <= min(follower[0], last[0])


def test_a_shared_cache_is_built_once(results):
    assert results("shared") == [True, False, False, False]


def test_a_private_cache_is_built_once_on_each_node(results):
    assert results("private") == [True, False, True, False]


def test_blocks_may_be_nested(results):
    assert results("nested") == [True, False, False, False]


def test_a_forked_worker_waits_for_nobody(results):
    assert results("worker")[0] == "n1"


def test_the_others_run_if_the_leader_catches_its_error(results):
    assert results("caught") == ["caught", "ran", "ran", "ran"]


def test_all_ranks_may_catch_an_error(results):
    assert results("all_catch") == ["caught"] * 4


def test_a_collective_in_the_block_does_not_deadlock(results):
    assert results("barrier") == [4] * 4


@pytest.mark.matrix
def test_without_the_guard_caches_are_built_twice(site):
    site.run(f"{JOB} --no-guard main_process_first $S/blocks.py accelerate shared private")
    assert sum(column(site, "shared local")) == 2
    assert sum(column(site, "private global")) == 3


@pytest.mark.matrix
def test_a_cache_on_a_lagging_disk_is_built_once(site):
    site.run("srun -N2 launch-safe $S/blocks.py accelerate lagging")
    assert [column(site, f"lagging {kind}") for kind in KINDS] == [[True, False]] * 2


@pytest.mark.matrix
def test_without_the_guards_it_is_built_twice_on_a_lagging_disk(site):
    site.run("srun -N2 launch-safe --no-guard all $S/blocks.py accelerate lagging")
    assert column(site, "lagging global") == [True, True]


@pytest.mark.matrix
def test_leader_may_outlast_the_process_groups_timeout(site):
    site.run("srun -N2 -n3 launch-safe $S/blocks.py accelerate slow")
    assert [column(site, f"slow {kind}") for kind in KINDS] == [[True, False, True]] * 2


@pytest.mark.matrix
def test_without_the_guard_a_slow_leader_times_the_others_out(site):
    off = "launch-safe --no-guard main_process_first $S/blocks.py accelerate slow"
    assert "imed out" in site.run(f"srun -N2 {off}", "fails").text


@pytest.mark.parametrize(
    ("scenario", "culprit", "ran", "message"),
    [
        ("raises", 0, [], "rank 0 (n1) failed with exit code 1"),
        in_matrix("dies", 2, ["ran-0"], "rank 2 (n2) was killed by SIGKILL"),
    ],
)
def test_no_follower_runs_after_a_leader_fails(site, scenario, culprit, ran, message):
    result = site.run(f"CULPRIT={culprit} {JOB} $S/blocks.py transformers {scenario}", "fails")
    assert [path.name for path in site.folder.glob("ran-*")] == ran
    assert f"{message}; the job has ended" in result.text
    assert result.lines("3 then lost the connection to it")


@pytest.mark.matrix
def test_without_the_guard_followers_run_after_a_failure(site):
    off = "launch-safe --no-guard main_process_first"
    site.run(f"CULPRIT=0 srun -N2 {off} $S/blocks.py transformers raises", "fails")
    assert (site.folder / "ran-1").exists()


@pytest.mark.parametrize("launcher", [in_matrix("accelerate launch"), "launch-safe"])
def test_what_works_upstream_still_works(site, launcher):
    scenarios = "barrier reduce_among_leaders caught all_catch exits"
    result = site.run(by_hand(2, launcher) + f"$S/blocks.py transformers {scenarios}'")
    assert column(site, "ran") == [True]
    assert len(result.lines("ran a collective inside")) == (launcher == "launch-safe")


def test_single_process(local):
    local.run("launch-safe $S/blocks.py accelerate nested")
    assert column(local, "nested local") == [True]
