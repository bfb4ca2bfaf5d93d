import pytest
from harness import by_hand

JOB = "srun -N2 launch-safe --num_processes 4"
KINDS = ("global", "local")


def column(site, name):
    return [record[name] for record in site.records()]


@pytest.mark.parametrize(
    "api",
    ["accelerate", "transformers", pytest.param("transformers-4.36", marks=pytest.mark.matrix)],
)
def test_caches_are_built_once_per_disk(site, old_stack, api):
    if api.endswith("4.36"):
        site.use(old_stack)
    site.run(
        f"{JOB} $S/blocks.py {api} order shared private nested worker caught all_catch barrier"
    )
    for kind in KINDS:
        first, follower, leader, last = column(site, f"order {kind}")
        assert first[1] <= leader[0]
        assert leader[1] <= min(follower[0], last[0])
        assert column(site, f"shared {kind}") == [True, False, False, False]
        assert column(site, f"nested {kind}") == [True, False, False, False]
        assert column(site, f"private {kind}") == [True, False, True, False]
        assert column(site, f"worker {kind}")[0] == "n1"
        assert column(site, f"caught {kind}") == ["caught", "ran", "ran", "ran"]
        assert column(site, f"all_catch {kind}") == ["caught"] * 4
        assert column(site, f"barrier {kind}") == [4] * 4


def test_without_the_guard_they_are_built_twice(site):
    site.run(f"{JOB} --no-guard main_process_first $S/blocks.py accelerate shared private")
    assert sum(column(site, "shared local")) == 2
    assert sum(column(site, "private global")) == 3


@pytest.mark.matrix
def test_lagging_disk(site):
    site.run("srun -N2 launch-safe $S/blocks.py accelerate lagging")
    assert [column(site, f"lagging {kind}") for kind in KINDS] == [[True, False]] * 2
    site.records(clear=True)
    site.run(
        "rm $LAGGING/*; sleep 3; srun -N2 launch-safe --no-guard all $S/blocks.py accelerate lagging"
    )
    assert column(site, "lagging global") == [True, True]


@pytest.mark.matrix
def test_leader_may_outlast_the_process_groups_timeout(site):
    site.run("srun -N2 -n3 launch-safe $S/blocks.py accelerate slow")
    assert [column(site, f"slow {kind}") for kind in KINDS] == [[True, False, True]] * 2
    off = "launch-safe --no-guard main_process_first $S/blocks.py accelerate slow"
    assert "imed out" in site.run(f"PRIVATE=$PRIVATE/again srun -N2 {off}", "fails").text


@pytest.mark.parametrize(
    ("scenario", "culprit", "ran", "message"),
    [
        ("raises", 0, [], "rank 0 (n1) failed with exit code 1"),
        ("dies", 2, ["ran-0"], "rank 2 (n2) was killed by SIGKILL"),
    ],
)
def test_no_follower_runs_after_a_leader_fails(site, scenario, culprit, ran, message):
    result = site.run(f"CULPRIT={culprit} {JOB} $S/blocks.py transformers {scenario}", "fails")
    assert [path.name for path in site.folder.glob("ran-*")] == ran
    assert f"{message}; the job has ended" in result.text
    assert result.lines("3 then lost the connection to it")


def test_without_the_guard_followers_run_after_a_failure(site):
    off = "launch-safe --no-guard main_process_first"
    site.run(f"CULPRIT=0 srun -N2 {off} $S/blocks.py transformers raises", "fails")
    assert (site.folder / "ran-1").exists()


@pytest.mark.parametrize("launcher", ["accelerate launch", "launch-safe"])
def test_what_works_upstream_still_works(site, launcher):
    scenarios = "barrier reduce_among_leaders caught all_catch exits"
    result = site.run(by_hand(2, launcher) + f"$S/blocks.py transformers {scenarios}'")
    assert column(site, "ran") == [True]
    assert len(result.lines("ran a collective inside")) == (launcher == "launch-safe")


def test_single_process(local):
    local.run("launch-safe $S/blocks.py accelerate nested")
    assert column(local, "nested local") == [True]
