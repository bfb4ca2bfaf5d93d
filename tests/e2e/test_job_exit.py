"""However a job ends, it ends everywhere, with the right code and nothing left behind."""

import pytest
from harness import until

SLEEPERS = "launch-safe --num_processes 4 $S/sleeper.py"


def assert_nothing_left(site, records):
    pids = [record[key] for record in records for key in ("pid", "child")]
    until(lambda: not site.alive(pids), timeout=15)


@pytest.mark.parametrize("starter", ["srun -N2", "srun -N2 --kill-on-bad-exit", "$MPIRUN -H n1,n2"])
def test_first_failure_ends_every_node_with_its_code(site, starter):
    job = site.start(f"{starter} {SLEEPERS}" + " --stubborn" * (starter == "srun -N2"))
    records = site.await_records(4)
    site.write("fail-3", "7")
    result = job.wait(code=7, timeout=30)
    assert len(result.lines("rank 3 (n2) failed with exit code 7")) == 1
    assert_nothing_left(site, records)


def test_rank_that_only_lost_its_peer_is_not_blamed(site):
    site.run("srun -N2 launch-safe $S/reduce.py --slow-death", code=7)


@pytest.mark.parametrize(("name", "code"), [("INT", 130), ("TERM", 143), ("KILL", 137)])
def test_signal_to_a_launcher_ends_its_ranks(local, name, code):
    job = local.start("exec launch-safe --num_processes 2 $S/sleeper.py")
    records = local.await_records(2)
    local.run(f"kill -{name} {records[0]['parent']}")
    assert job.wait(None, timeout=30).code in (code, 128 - code)
    assert_nothing_left(local, records)


@pytest.mark.parametrize(
    ("name", "rank", "message"),
    [
        ("KILL", 0, "is gone"),
        ("KILL", 3, "launcher 1 (n2) is gone"),
        ("TERM", 3, "the launcher on n2 received SIGTERM"),
    ],
)
def test_signal_to_one_launcher_ends_the_others(site, name, rank, message):
    job = site.start(f"srun -N2 {SLEEPERS}")
    records = site.await_records(4)
    site.run(f"kill -{name} {records[rank]['parent']}")
    assert job.wait("fails", timeout=30).lines(message)
    assert_nothing_left(site, records)


def test_killing_the_starter_of_an_ssh_job_ends_its_ranks(site):
    site.write("hosts", "n1 slots=1\nn2 slots=1\n")
    flags = "--use_deepspeed --deepspeed_hostfile hosts --num_machines 2"
    site.start(f"echo $$ > pid; exec launch-safe {flags} $S/sleeper.py")
    records = site.await_records(2)
    site.run("kill -KILL $(cat pid)")
    assert_nothing_left(site, records)


def test_sigusr1_reaches_the_scripts_handler(local):
    job = local.start("launch-safe $S/sleeper.py")
    (record,) = local.await_records(1)
    local.run(f"kill -USR1 {record['parent']}")
    until((local.folder / "usr1-0").exists)
    local.write("fail-0", "0")
    job.wait()
    assert local.alive([record["child"]])  # What a successful script leaves running is its own.
    local.run(f"kill {record['child']}")


def test_one_ranks_failure_restarts_all_nodes(site):
    result = site.run("srun -N2 launch-safe --max_restarts 1 $S/reduce.py --fail-once")
    assert [record["env"]["TORCHELASTIC_RESTART_COUNT"] for record in site.records()] == ["1", "1"]
    assert result.lines("rank 1 (n2) failed with exit code 1; restart 1 of 1")
