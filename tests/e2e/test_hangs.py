"""A deadlock is told from slow work, and faults under NCCL are blamed on the right rank."""

import re

import pytest
from harness import shared_job, until
from logs import attempts, attempts_without_hosts

JOB = "launch-safe --preload --num_processes 2"
FAULTS = "$S/faults.py"
# What the report says of the rank that each fault holds up.
HANGS = {
    "loader": "is in `load_batch`",
    "skip": "waits in `recv`",
    "hold_gil": "is in `hold_gil`",
    "stop": "is a stopped process",
}


@shared_job
def hung(site):
    """One hang in each attempt. In the last, every rank is at long work of its own."""
    flags = "--num_processes 4 --hang-timeout 3 --max_restarts 4"
    return site.run(f"srun -N2 launch-safe {flags} {FAULTS} {' '.join(HANGS)} alone")


def test_each_hang_costs_one_restart_and_slow_work_none(hung):
    assert len(attempts(hung)) == len(hung.lines("no progress")) == len(HANGS)


@pytest.mark.parametrize("fault", HANGS)
def test_the_rank_that_hangs_is_named_with_its_stack(hung, fault):
    report = dict(zip(HANGS, attempts(hung)))[fault]
    last = report.splitlines()[-1]
    assert f"s: rank 3 (n2) {HANGS[fault]}" in last
    assert "ranks 0, 1, 2 (n1, n2) wait in `all_reduce`" in last
    assert 'faults.py", line' in report


@pytest.mark.matrix
def test_a_node_cut_from_the_network_is_named(site):
    site.change("n2", "true", "ip link set eth0 up")
    job = site.start(f"srun -N2 launch-safe --hang-warning 12 {FAULTS} cut")
    until(lambda: "rank 1 (n2) is on an unreachable node; rank 0 (n1) waits" in job.text)
    assert "n2 is unreachable" in job.text
    site.run("ip link set eth0 up", host="n2")  # By default a hang is only reported.
    job.wait()


@pytest.mark.matrix
def test_long_phases_are_no_hang_and_a_repeated_failure_ends_the_job(local):
    flags = "--num_processes 2 --hang-timeout 2 --max_restarts 5"
    result = local.run(f"launch-safe {flags} $S/slow_trainer.py 4.5", code=1)
    assert not result.lines("no progress")
    for phase in ("in main_process_first", "evaluating", "saving", "replaying batches"):
        assert result.lines(f"still {phase} after")
    assert result.lines("first ended at") == ["first ended at 3"] * 2
    assert result.lines("resuming from second/checkpoint-3")
    assert result.lines("after step 4; it failed at the same step before")
    assert len(result.lines("; restart ")) == 1


@shared_job
def as_under_nccl(local):
    """The log of each attempt, by its fault."""
    faults = "stuck watchdog_timeout device_assert"
    result = local.run(f"{JOB} --hang-timeout 3 --max_restarts 2 $S/queued.py {faults}", code=134)
    logs = attempts_without_hosts(result)
    assert len(logs) == 3
    return dict(zip(faults.split(), logs))


def test_a_stuck_collective_is_blamed_on_no_rank(as_under_nccl):
    assert "s: ranks 0, 1 wait for a queued collective in `item`" in as_under_nccl["stuck"]
    assert "a GPU or a link may be stuck" in as_under_nccl["stuck"]


def test_a_watchdog_timeout_is_blamed_on_the_rank_that_did_not_come(as_under_nccl):
    log = as_under_nccl["watchdog_timeout"]
    assert "failed first" not in log and "SIGABRT" not in log
    assert re.search(r"rank 1:\n.*\n.*\n.*in load_batch\n", log)
    assert "rank 0 timed out in a collective while rank 1 is in `load_batch`; restart" in log


def test_a_device_assertion_is_reported_with_its_text(as_under_nccl):
    report = as_under_nccl["device_assert"].partition("rank 1 failed first:")[2]
    assert "in load_batch" in report or "in abort" in report
    assert "Assertion `i < n` failed.\nc10::DistBackendError: CUDA error: device-side" in report


@pytest.mark.matrix
def test_hang_in_a_subgroup(local):
    flags = "--preload --hang-timeout 3 --max_restarts 1 --num_processes"
    (subgroup,) = attempts_without_hosts(
        local.run(f"launch-safe {flags} 3 $S/queued.py subgroup own_work")
    )
    assert "rank 0 waits for a queued collective in `item`" in subgroup
    assert "ranks 1, 2 are in `load_batch`" in subgroup


@pytest.mark.matrix
def test_timeout_over_gloo_is_blamed_on_the_rank_that_did_not_come(local):
    (timeout,) = attempts_without_hosts(local.run(f"{JOB} $S/queued.py gloo_timeout", code=1))
    assert "rank 0 timed out in a collective while rank 1 is in `load_batch`; the job" in timeout


@pytest.mark.matrix
def test_rank_that_leaves_without_an_error_for_its_peers(local):
    try:
        (report,) = attempts_without_hosts(
            local.run(f"{JOB} $S/queued.py leave", code=1, timeout=50)
        )
    finally:
        local.run("kill $(cat child)", None)
    assert "rank 1 exited with 0 before a collective that the others entered; the job" in report


@pytest.mark.matrix
def test_rank_that_works_on_after_the_others_have_left(local):
    result = local.run(f"{JOB} --hang-timeout 3 $S/queued.py last_rank_works_on")
    assert not result.lines("no progress")


@pytest.mark.matrix
def test_ranks_that_disagree_on_a_save(local):
    (report,) = attempts_without_hosts(
        local.run(f"{JOB} --hang-timeout 3 $S/deadlocks.py save", code=124)
    )
    assert "this is a deadlock" in report
    assert re.search(r"after step 2: .*rank 0 waits .* while saving", report)
    assert re.search(r"after step 2: .*rank 1 waits ", report)


@pytest.mark.matrix
def test_ranks_that_disagree_on_a_save_are_an_error_without_a_timeout(local):
    line = f"{JOB} --max_restarts 1 $S/deadlocks.py slow_steps last_rank_saves"
    text = re.sub(r" \([^)]*\)", "", local.run(line, code=1).text)
    named = re.findall(r"rank (.) began to save checkpoint-2, and rank (.) continued without", text)
    assert named == [("0", "1"), ("1", "0")]


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("fault", "ending"), [("in_save", "after SIGTERM, no progress"), ("slow_save", "stopped by")]
)
def test_sigterm_ends_a_deadlocked_save_and_waits_for_a_slow_one(local, fault, ending):
    local.env["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "3"
    job = local.start(f"exec {JOB} --max_restarts 1 $S/deadlocks.py {fault}")
    until(lambda: "rank 0 saves" in job.text)
    job.process.terminate()
    result = job.wait(143, timeout=40)
    assert result.lines(ending) and not result.lines("restart 1")
    assert (local.folder / fault / "checkpoint-1").exists() == (fault == "slow_save")


@pytest.mark.matrix
def test_deadlocks_before_and_after_the_training(local):
    line = f"{JOB} --hang-timeout 5 --max_restarts 1 $S/deadlocks.py block evaluate"
    block, evaluation = attempts_without_hosts(local.run(line, code=124))
    assert "rank 1 waits for other ranks while in main_process_first" in block
    assert "rank 0 waits in `barrier`" in block
    assert re.search(r"rank 0 waits .* while evaluating", evaluation)
    assert "rank 1 waits in `barrier`" in evaluation


@pytest.mark.matrix
def test_zero3_model_saved_by_one_rank_without_the_guard(local):
    line = f"{JOB} --no-guard checkpoint --hang-timeout 15 $S/deadlocks.py zero3"
    (report,) = attempts_without_hosts(local.run(line, code=124))
    assert re.search(r"rank 0 waits .* while saving", report)
    assert "rank 1 waits in `barrier`" in report and "in save_model" in report
