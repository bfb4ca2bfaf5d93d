"""A ZeRO training on private disks outlasts the loss of a node's disk."""

import pytest
from harness import shared_job
from resumes import Training, launch
from runs import json_lines

pytestmark = pytest.mark.matrix

# Six samples in a step, on three ranks or on two. Dropout would differ with the ranks.
BASE = {"rows": 24, "per_device_train_batch_size": 1, "dropout": 0, "num_train_epochs": 2}
BASE |= {"gradient_accumulation_steps": 2, "save_steps": 2}
STAGES = ("zero2", "zero3")


def on_private(name, engine, **more):
    return {**BASE, "engine": engine, "out": f"$PRIVATE/{name}", **more}


@shared_job(params=["off", "on"])
def job(site, background):
    """Stops trainings at step 4. n1 loses its disk, and they go on with it and without it."""
    flags = f"launch-safe --state-dir state --background-saves {background}"
    names = {f"{how}-{stage}": stage for how in ("replaced", "fewer") for stage in STAGES}
    unbroken = {stage: {**BASE, "engine": stage, "save_strategy": "no"} for stage in STAGES}
    # A training's last save is in the foreground, so this one ends between two.
    first = {f"first-{n}": on_private(n, stage, ends_at=5) for n, stage in names.items()}
    saved = launch(site, f"srun -N3 {flags}", **unbroken, **first)
    events = [e for path in site.folder.rglob("events.jsonl") for e in json_lines(path)]
    site.run("rm -r $PRIVATE", host="n1")
    site.write("hosts", "n3\nn1\nn2\n")
    steps = {
        "replaced": "SLURM_HOSTFILE=hosts srun -n3 --distribution=arbitrary",
        "fewer": "srun -N2 -w n[2-3]",
    }
    results = [saved]
    for how, step in steps.items():
        again = {n: on_private(n, stage, resume=True) for n, stage in names.items() if how in n}
        results.append(launch(site, f"{step} {flags}", **again))
    pauses = [event.get("pause") for event in events if "checkpoint-4" in event.get("path", "")]
    return site.folder, results, pauses, background


@pytest.mark.parametrize("stage", STAGES)
def test_with_a_blank_node_in_another_order_it_ends_on_the_unbroken_weights(job, stage):
    resumed = Training(job[0], f"replaced-{stage}")
    assert min(resumed.rows_by_step()) == 4
    assert resumed["weights"] == Training(job[0], stage)["weights"]


@pytest.mark.parametrize("stage", STAGES)
def test_on_fewer_nodes_it_ends_on_them_within_rounding(job, stage):
    resumed = Training(job[0], f"fewer-{stage}")
    assert min(resumed.rows_by_step()) == 4
    assert resumed["weights"] == pytest.approx(Training(job[0], stage)["weights"], abs=2e-5)


def test_the_saves_were_of_the_kind_asked_for_and_nothing_warns(job):
    _, results, pauses, background = job
    assert [pause is not None for pause in pauses] == [background == "on"] * 4
    warnings = [line for result in results for line in result.lines("launch-safe: warning")]
    assert [line for line in warnings if "timeout" not in line] == []


def test_without_copies_the_training_is_lost_with_the_disk(site):
    line = "srun -N2 -w n[1-2] launch-safe --shard-copies 0"
    launch(site, line, first=on_private("out", "zero2", ends_at=3))
    site.run("rm -r $PRIVATE", host="n1")
    result = launch(site, line, 1, second=on_private("out", "zero2", resume=True))
    assert result.lines("zero_pp_rank_0_mp_rank_00_optim_states.pt is lost: no node has it")
