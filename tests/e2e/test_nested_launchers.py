"""A launcher inside a rank. `test_third_party_scripts.py` has the real `trl`."""

import pytest
from harness import shared_job

JOB = "launch-safe --num_processes 2"


def started(local, word):
    return [record for record in local.records() if record["argv"][1:] == [word]]


@shared_job
def job(local):
    return local.run(f"{JOB} $S/nesting.py torchrun accelerate front_end helper lone")


def test_a_launcher_that_would_run_copies_is_refused(job):
    codes = [record["codes"] for record in job.site.records() if "codes" in record]
    assert codes == [{"torchrun": 2, "accelerate": 2, "front_end": 2}] * 2
    assert not started(job.site, "a b") + started(job.site, "accelerate")
    assert len(job.lines("which would run 2 copies")) == 3


def test_the_refusal_gives_the_command_to_run_instead(job):
    assert job.lines("/report.py 'a b'")
    assert job.lines("  launch-safe -m trl.scripts.sft --config x.yaml")


def test_helpers_run_outside_the_job(job):
    helpers = started(job.site, "helper") + started(job.site, "lone")
    assert [record["env"]["WORLD_SIZE"] for record in helpers] == ["1", "1", "2", "2"]
    assert not [record for record in helpers if "_LAUNCH_SAFE_JOB" in record["env"]]


@pytest.mark.matrix
def test_without_the_guard_the_job_is_multiplied(local):
    local.run(f"{JOB} --no-guard nested_launcher $S/nesting.py torchrun")
    assert [record["env"]["RANK"] for record in started(local, "a b")] == ["0", "0", "1", "1"]


@pytest.mark.matrix
@pytest.mark.parametrize(
    "inner",
    [
        "accelerate launch --multi_gpu --num_processes 2 --main_process_port 2963$RANK",
        "torchrun --nproc_per_node 2",
        "deepspeed --num_gpus 2",
        "launch-safe --num_processes 2",
    ],
    ids=lambda inner: inner.split()[0],
)
def test_launcher_in_a_subprocess_is_refused(local, inner):
    result = local.run(f"{JOB} --no_python bash -c '{inner} $S/report.py x; exit $?'", code=2)
    assert len(result.lines(f"  launch-safe {local.env['S']}/report.py x")) == 1
    assert "Traceback" not in result.text
    assert not local.records()


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("line", "sizes"),
    [
        ("launch-safe --no_python torchrun --nproc_per_node 2 $S/report.py", ["2", "2"]),
        (f"{JOB} --no_python launch-safe --num_processes 1 $S/report.py", ["2", "2"]),
        (f"{JOB} --no_python bash -c 'torchrun --nnodes 2 --node_rank $RANK --master_port 29641 --nproc_per_node 2 $S/report.py'", ["4"] * 4),
    ],
    ids=["one-process job", "one-process helper", "ranks as the nodes of one inner job"],
)  # fmt: skip
def test_what_makes_no_copies_runs(local, line, sizes):
    local.run(line)
    assert [record["env"]["WORLD_SIZE"] for record in local.records()] == sizes
