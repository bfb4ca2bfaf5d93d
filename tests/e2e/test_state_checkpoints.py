"""`Accelerator.save_state` and `load_state` in a hand-written loop."""

import os

import pytest
from runs import Runs

from launch_safe.checkpoint import manifest

JOB = "srun -N2 launch-safe"


@pytest.mark.parametrize("stack", ["current", pytest.param("old", marks=pytest.mark.matrix)])
def test_kill_in_mid_save_with_a_limit_of_one(site, old_stack, stack):
    if stack == "old":
        site.use(old_stack)
    Runs(site, JOB, "states", "fails", a={"out": "$PRIVATE/a", "kill_at": 4})
    runs = Runs(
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
    weights = runs.agreed("unbroken", "weights")
    assert runs.outcome("resumed") == (2, weights)
    assert runs.agreed("rolled_back", "saved") == "kept/checkpoints/checkpoint_3"
    assert runs.outcome("replaced") == (4, weights)
    assert runs.agreed("unbroken", "saved") == "unbroken/checkpoints/checkpoint_2"
    for node in ("n1", "n2"):
        assert os.listdir(site.private(node) / "a") == ["checkpoints"]
        assert os.listdir(site.private(node) / "a/checkpoints") == ["checkpoint_2"]
    assert "random_states_0.pkl" in manifest.read(site.folder / "alone").files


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
def test_deepspeed(site):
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
    alone = Runs(site, job, "states", "fails", a={"out": "alone", "named": True, "alone": True})
    assert alone.result.lines("With DeepSpeed, every rank must call it")
