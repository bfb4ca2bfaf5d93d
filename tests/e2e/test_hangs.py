"""A deadlock is told from slow work, and faults under NCCL are blamed on the right rank."""

import re

import pytest
from harness import until

JOB = "launch-safe --preload --num_processes 2"


def attempts(result):
    """The log without its host names, cut after each attempt's last line."""
    text = re.sub(r"(ranks? [0-9, ]*[0-9]) \([^)]*\)", r"\1", result.text)
    return re.findall(r"(?s).*?(?:; restart \d+ of \d+|; the job has ended)\n", text)


def test_faults_as_they_look_under_nccl(local):
    line = (
        f"{JOB} --hang-timeout 3 --max_restarts 2 $S/queued.py stuck watchdog_timeout device_assert"
    )
    stuck, timeout, device = attempts(local.run(line, code=134))
    assert "s: ranks 0, 1 wait for a queued collective in `item`" in stuck
    assert "a GPU or a link may be stuck" in stuck
    assert "failed first" not in timeout and "SIGABRT" not in timeout
    assert re.search(r"rank 1:\n.*\n.*\n.*in load_batch\n", timeout)
    assert "rank 0 timed out in a collective while rank 1 is in `load_batch`; restart" in timeout
    report = device.partition("rank 1 failed first:")[2]
    assert "in load_batch" in report or "in abort" in report
    assert "Assertion `i < n` failed.\nc10::DistBackendError: CUDA error: device-side" in report


@pytest.mark.matrix
def test_stall_in_a_subgroup_and_a_timeout_over_gloo(local):
    flags = "--preload --hang-timeout 3 --max_restarts 1 --num_processes"
    (subgroup,) = attempts(local.run(f"launch-safe {flags} 3 $S/queued.py subgroup own_work"))
    assert "rank 0 waits for a queued collective in `item`" in subgroup
    assert "ranks 1, 2 are in `load_batch`" in subgroup
    (timeout,) = attempts(local.run(f"{JOB} $S/queued.py gloo_timeout", code=1))
    assert "rank 0 timed out in a collective while rank 1 is in `load_batch`; the job" in timeout


@pytest.mark.matrix
def test_rank_that_leaves_without_an_error_for_its_peers(local):
    try:
        (report,) = attempts(local.run(f"{JOB} $S/queued.py leave", code=1, timeout=50))
    finally:
        local.run("kill $(cat child)", None)
    assert "rank 1 exited with 0 before a collective that the others entered; the job" in report


@pytest.mark.matrix
def test_rank_that_works_on_after_the_others_have_left(local):
    result = local.run(f"{JOB} --hang-timeout 3 $S/queued.py last_rank_works_on")
    assert not result.lines("no progress")


def test_ranks_that_disagree_on_a_save(local):
    (report,) = attempts(local.run(f"{JOB} --hang-timeout 3 $S/deadlocks.py save", code=124))
    assert "this is a deadlock" in report
    assert re.search(r"after step 2: .*rank 0 waits .* while saving", report)
    assert re.search(r"after step 2: .*rank 1 waits ", report)


@pytest.mark.matrix
def test_ranks_that_disagree_on_a_save_are_an_error_without_a_timeout(local):
    line = f"{JOB} --max_restarts 1 $S/deadlocks.py slow_steps last_rank_saves"
    text = re.sub(r" \([^)]*\)", "", local.run(line, code=1).text)
    named = re.findall(r"rank (.) began to save checkpoint-2, and rank (.) went on without", text)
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
    block, evaluation = attempts(local.run(line, code=124))
    assert "rank 1 waits for other ranks while in main_process_first" in block
    assert "rank 0 waits in `barrier`" in block
    assert re.search(r"rank 0 waits .* while evaluating", evaluation)
    assert "rank 1 waits in `barrier`" in evaluation


@pytest.mark.matrix
def test_zero3_model_saved_by_one_rank_without_the_guard(local):
    line = f"{JOB} --no-guard checkpoint --hang-timeout 15 $S/deadlocks.py zero3"
    (report,) = attempts(local.run(line, code=124, timeout=200))
    assert re.search(r"rank 0 waits .* while saving", report)
    assert "rank 1 waits in `barrier`" in report and "in save_model" in report
