"""Each supported transformers, with an Accelerate of its time, and the oldest torch."""

import re
from types import SimpleNamespace

import pytest
from harness import in_matrix, shared_job, stack

MORE = ["torch-2.1", "4.37", "4.38", "4.39", "4.57", None]


@shared_job(params=["4.36", *map(in_matrix, MORE)])
def job(site, version):
    """A training on private disks that crashes, restarts, is stopped, and is resumed."""
    if version:
        site.use(stack(version))
    stopped = site.run("srun -N2 launch-safe --max_restarts 1 $S/dense.py plant", code=75)
    resumed = site.run("srun -N2 launch-safe --resume $S/dense.py")
    records = site.records()
    assert not version or f"{version}." in records[0]["version"]
    return SimpleNamespace(
        site=site, version=version, stopped=stopped, resumed=resumed, records=records
    )


def test_the_restart_resumes_from_the_last_checkpoint(job):
    assert re.search(r"resuming from \S+/checkpoint-4\n", job.stopped.text)


def test_the_next_launch_resumes_from_the_stop(job):
    (step,) = re.findall(r"SIGUSR1: saving step (\d+) and stopping", job.stopped.text)
    assert [r["broken"]["from"] for r in job.records] == [int(step)] * 2


def test_it_ends_on_an_unbroken_runs_weights(job):
    assert len({r[run]["weights"] for r in job.records for run in ("broken", "unbroken")}) == 1


def test_no_guard_warns(job):
    warnings = job.stopped.lines("launch-safe: warning") + job.resumed.lines("launch-safe: warning")
    if job.version == "torch-2.1":
        assert "torch cannot change this one's timeout" in warnings.pop()
    assert not warnings


def test_main_process_first_builds_a_shared_cache_once(job):
    assert [r["unbroken"]["built"] for r in job.records] == [True, False]


def test_load_state_restores_what_save_state_saved(job):
    assert [r["state"] for r in job.records] == [True, True]


def test_each_node_keeps_the_last_checkpoints_and_the_model(job):
    for host in ("n1", "n2"):
        out = job.site.private(host) / "out"
        kept = sorted(path.parent.name for path in out.glob("*/launch-safe.json"))
        assert kept == ["checkpoint-36", "checkpoint-40"]
        assert (out / "model.safetensors").exists()


@pytest.mark.matrix
@pytest.mark.parametrize("any_stack", ["torch-2.1"], indirect=True)
def test_the_oldest_torch_gives_the_same_reports(site, any_stack):
    site.use(any_stack)
    flags = "--preload --hang-timeout 5 --max_restarts 4"
    result = site.run(
        f"srun -N2 launch-safe {flags} $S/faults.py exception kill leave loader healthy"
    )
    assert not result.lines("launch-safe: warning") + result.lines("--preload is off")
    assert result.text.count("ValueError: planted") == 1
    assert result.lines("rank 1 (n2) was killed by SIGKILL")
    assert result.lines("rank 1 (n2) exited with 0 before a collective")
    assert result.lines("rank 1 (n2) is in `load_batch`; rank 0 (n1) waits in `all_reduce`")
    assert len(site.records()) == 2


@pytest.mark.matrix
@pytest.mark.parametrize("any_stack", ["torch-2.1"], indirect=True)
def test_the_oldest_torch_shows_a_collective_in_main_process_first(site, any_stack):
    site.use(any_stack)
    result = site.run("srun -N2 launch-safe $S/blocks.py transformers shared barrier")
    assert len(result.lines("launch-safe: warning")) == len(result.lines("ran a collective")) == 1
    assert [(r["shared local"], r["barrier local"]) for r in site.records()] == [
        (True, 2),
        (False, 2),
    ]


@pytest.mark.matrix
@pytest.mark.parametrize("any_stack", ["4.57"], indirect=True)
def test_without_the_guard_cpu_ranks_of_4_57_cannot_resume(site, any_stack):
    site.use(any_stack)
    job = "launch-safe --no-guard cpu_ranks --max_restarts 1 $S/dense.py plant"
    assert "tagged with cpu:0" in site.run(f"srun -N2 {job}", "fails").text
