"""`Accelerator.save_state` and `load_state` in a hand-written loop."""

import os

import pytest
from harness import in_matrix, shared_job, stack
from runs import Runs, manifest

JOB = "srun -N2 launch-safe"


@shared_job(params=[None, in_matrix("4.36")])
def runs(site, version):
    """A job that is killed in its second save, and then one with several runs."""
    if version:
        site.use(stack(version))
    Runs(site, JOB, "states", "fails", a={"out": "$PRIVATE/a", "kill_at": 4})
    return Runs(
        site,
        JOB,
        "states",
        unbroken={"out": "unbroken"},
        resumed={"out": "$PRIVATE/a", "load": True},
        named={"out": "$PRIVATE/named", "named": True, "steps": 4},
        replaced={"out": "$PRIVATE/named", "named": True, "load": True, "wipe": "n1"},
        kept={"out": "kept", "limit": 5},
        rolled_back={"out": "kept", "limit": 5, "load": "kept/checkpoints/checkpoint_1"},
        alone={"out": "alone", "named": True, "alone": True},
    )


def test_a_kill_in_a_save_leaves_the_one_checkpoint_that_the_limit_allows(runs):
    assert runs.outcome("resumed") == (2, runs.agreed("unbroken", "weights"))


def test_the_limit_holds_on_each_node_after_the_resume(runs):
    for node in ("n1", "n2"):
        assert os.listdir(runs.site.private(node) / "a") == ["checkpoints"]
        assert os.listdir(runs.site.private(node) / "a/checkpoints") == ["checkpoint_2"]


def test_save_state_returns_the_checkpoints_final_path(runs):
    assert runs.agreed("unbroken", "saved") == "unbroken/checkpoints/checkpoint_2"


def test_numbers_continue_from_the_checkpoint_that_was_loaded(runs):
    assert runs.agreed("rolled_back", "saved") == "kept/checkpoints/checkpoint_3"


def test_a_replaced_node_gets_the_checkpoint(runs):
    assert runs.outcome("replaced") == (4, runs.agreed("unbroken", "weights"))


def test_rank_0_may_save_alone(runs):
    assert "random_states_0.pkl" in manifest(runs.site.folder / "alone")["files"]


@pytest.mark.matrix
def test_without_the_guards_that_kill_leaves_nothing(site):
    off = "launch-safe --no-guard checkpoint,resume"
    Runs(site, off, "states", "fails", a={"out": "a", "kill_at": 4})
    assert (
        "custom checkpoints"
        in Runs(site, off, "states", "fails", a={"out": "a", "load": True}).result.text
    )


@pytest.mark.matrix
def test_script_that_takes_the_newest_folder_itself(site):
    first = {"out": "$PRIVATE/step_2", "named": True, "steps": 2}
    later = {"out": "$PRIVATE/step_4", "named": True, "steps": 4, "load": "newest folder"}
    Runs(site, JOB, "states", "fails", a=first, b={**later, "kill_at": 4})
    assert Runs(site, JOB, "states", a=later).agreed("a", "from") == 2
    replaced = Runs(site, "srun -w n2,n3 launch-safe", "states", "fails", a=later)
    assert replaced.result.lines("other ranks load another checkpoint or none")


def test_fsdp_layout_on_private_disks(site):
    runs = Runs(site, JOB, "states", sharded={"out": "$PRIVATE/state", "wipe": "n1"})
    assert runs.agreed("sharded", "files") == [".metadata", "__0_0.distcp", "__1_0.distcp"]
    assert runs.agreed("sharded", "equal")


@pytest.mark.matrix
@pytest.mark.xdist_group("deepspeed")
def test_deepspeed_resumes_from_private_disks(site):
    job = f"{JOB} --use_deepspeed --zero_stage 2"
    runs = Runs(
        site,
        job,
        "states",
        unbroken={"out": "unbroken"},
        first={"out": "$PRIVATE/a", "steps": 4},
        resumed={"out": "$PRIVATE/a", "load": True},
        direct={"out": "$PRIVATE/direct"},
    )
    assert runs.outcome("resumed") == (4, runs.agreed("unbroken", "weights"))
    assert (runs.agreed("direct", "mark"), runs.agreed("direct", "node_local")) == (7, True)


@pytest.mark.matrix
@pytest.mark.xdist_group("deepspeed")
def test_deepspeed_refuses_a_save_on_one_rank(site):
    job = f"{JOB} --use_deepspeed --zero_stage 2"
    alone = Runs(site, job, "states", "fails", a={"out": "alone", "named": True, "alone": True})
    assert alone.result.lines("With DeepSpeed, every rank must call it")
