"""Real jobs resume their own checkpoints: with no record, in a reused folder, behind a link."""

import json
import os
import shlex

import pytest
from harness import shared_job, until
from runs import Runs, json_lines

LIVE = ("PENDING", "RUNNING", "COMPLETING")
STATE = "export LAUNCH_SAFE_STATE_DIR=state"
EMPTY = "truncate --no-create --size=0 state/*/events.jsonl"
REMOVE = "rm -rf state"


def script(name, *trainings):
    return f"$S/requeued.py {shlex.join([name, *map(json.dumps, trainings)])}"


def starts(site, name):
    path = site.folder / "starts.jsonl"
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [row for row in rows if row["name"] == name]


def submit(site, flags, loss, *lines):
    """Run a batch script that does `loss` at the start of each requeue."""
    head = ["#!/bin/bash", STATE, f'if [ -n "$SLURM_RESTART_COUNT" ]; then {loss}; fi']
    site.write("job.sbatch", "\n".join([*head, *lines]) + "\n")
    site.run(f"sbatch --requeue --open-mode=append -o log {flags} job.sbatch")
    return wait(site)


def wait(site):
    until(lambda: not any(state in LIVE for state, _ in site.jobs().values()), timeout=300)
    print(log := (site.folder / "log").read_text())
    return log


def recorded_attempts(site):
    (path,) = site.folder.glob("state/*/events.jsonl")
    return {event["attempt"] for event in json_lines(path)}


def assert_resumed(rows):
    stopped, resumed = rows
    assert (stopped["from"], stopped["weights"]) == (0, None)
    assert (resumed["from"], resumed["to"]) == (stopped["to"], 20)


@shared_job
def requeued(site):
    """A job whose record is emptied at its requeue, and whose output folder is behind a link."""
    (site.folder / "far/deep").mkdir(parents=True)
    (site.folder / "link").symlink_to("far/deep")
    words = script("a", {"out": "link/../out", "stop": 4}, {"out": "unbroken"})
    submit(site, "-N1", EMPTY, f"srun launch-safe --requeue {words}")
    return site


def test_a_job_with_an_emptied_record_resumes_exactly(requeued):
    assert recorded_attempts(requeued) == {1}
    *rows, unbroken = starts(requeued, "a")
    assert_resumed(rows)
    assert rows[1]["weights"] == unbroken["weights"]


def test_an_emptied_record_causes_no_warning(requeued):
    assert "warning" not in (requeued.folder / "log").read_text()


def test_checkpoints_go_where_the_link_leads(requeued):
    saved = sorted(path.name for path in requeued.folder.glob("far/out/*"))
    # Without its record, the job cannot know that the earlier ranks have ended.
    assert saved == ["_launch-safe-fence", "checkpoint-20", "final"]
    assert not (requeued.folder / "out").exists()


@pytest.mark.matrix
def test_full_disk_with_three_calls_on_two_nodes(site):
    site.change("n1", "mkdir $PRIVATE && mount -t tmpfs -o size=64k x $PRIVATE", "umount $PRIVATE")
    fill = "rm -r $PRIVATE/*; cat /dev/zero > $PRIVATE/full"
    calls = [{"out": "early", "patience": 2}, {"out": "out"}, {"out": "out-%s", "stop": 4}]
    line = f"srun launch-safe --requeue --state-dir $PRIVATE/state {script('a', *calls)}"
    log = submit(site, "-w n1,n2", fill, line)
    early, whole, stopped, early_again, whole_again, resumed = starts(site, "a")
    assert "No space left on device" in log
    assert early["to"] < 20
    assert early_again == {**early, "from": early["to"]}
    assert whole_again == {**whole, "from": 20}
    assert_resumed([stopped, resumed])
    assert resumed["weights"] == whole["weights"]


@pytest.mark.matrix
def test_array_tasks_with_two_commands_and_no_state_folder(site):
    out = "out-$SLURM_ARRAY_TASK_ID"
    first = script("first-$SLURM_ARRAY_TASK_ID", {"out": out})
    second = script("second-$SLURM_ARRAY_TASK_ID", {"out": out, "stop": 4, "save_total_limit": 99})
    lines = ["export LAUNCH_SAFE_STATE_DIR=$(mktemp -d)", f"srun launch-safe --requeue {first}"]
    submit(site, "-N1 --array=0-1", "true", *lines, f"srun launch-safe --requeue {second}")
    for task in (0, 1):
        assert_resumed(starts(site, f"second-{task}"))
        assert [row["from"] for row in starts(site, f"first-{task}")] == [0, 20]


@pytest.mark.matrix
def test_chained_job_with_no_state_folder(site):
    site.write("setup", f"{STATE}\n{REMOVE}\n")
    words = script("a", {"out": "out", "stop": 4})
    site.run(f"launch-safe sbatch --setup setup -N1 --no-requeue -o log -- --requeue {words}")
    assert "follows it" in wait(site)
    assert recorded_attempts(site) == {1}
    assert_resumed(starts(site, "a"))


@pytest.mark.matrix
def test_other_arguments_and_no_record_cost_no_checkpoint(site):
    words = script("a", {"out": "out", "stop": 4, "save_steps": 20})
    line = f"srun launch-safe --requeue {words} $more"
    log = submit(site, "-N1", f"""{REMOVE}; more='{{"out":"other"}}'""", line)
    stopped, anew, _ = starts(site, "a")
    kept = f"checkpoint-{stopped['to']}"
    assert anew["from"] == 0
    assert f"{kept} before its requeue, but with another command" in log
    assert (site.folder / "out" / kept).exists()


@pytest.mark.matrix
def test_a_folder_that_a_longer_training_has_used(local):
    common = {"out": "out", "save_steps": 4, "save_total_limit": 3}
    short = {**common, "max_steps": 40, "learning_rate": 0.001}
    local.run(f"launch-safe {script('old', common)}")
    local.run(f"launch-safe {script('new', {**short, 'crash': 6})}", code=1)
    local.run("cp -a out copy")
    result = local.run(f"launch-safe --resume {script('resumed', short)}")
    assert starts(local, "resumed")[0]["from"] == 4
    assert result.lines("skipping checkpoint-20, checkpoint-16 in out")
    # A script that asks for the newest gets what upstream gives it, and a warning.
    result = local.run(f"launch-safe {script('asked', {**short, 'out': 'copy', 'resume': True})}")
    assert starts(local, "asked")[0]["from"] == 20
    assert result.lines("copy/checkpoint-20 has the highest step, but is left from an older")


@pytest.mark.matrix
def test_restart_in_an_output_folder_behind_a_link(local):
    (local.folder / "far/deep").mkdir(parents=True)
    (local.folder / "link").symlink_to("far/deep")
    words = script("a", {"out": "link/../out", "crash": 5, "patience": 50})
    local.run(f"launch-safe --num_processes 2 --max_restarts 1 {words}")
    assert [(row["from"], row["to"]) for row in starts(local, "a")][-1] == (4, 20)
    assert len(list(local.folder.glob("far/out/checkpoint-*"))) <= 2
    assert not (local.folder / "out").exists()


@pytest.mark.matrix
def test_save_state_behind_a_link(local):
    (local.folder / "far/deep").mkdir(parents=True)
    (local.folder / "link").symlink_to("far/deep")
    automatic, named = {"out": "link/../auto"}, {"out": "link/../named", "named": True}
    runs = Runs(
        local,
        "launch-safe --num_processes 2",
        "states",
        unbroken={"out": "unbroken"},
        automatic={**automatic, "steps": 4},
        automatic_resumed={**automatic, "load": True},
        named={**named, "steps": 4},
        named_resumed={**named, "load": True},
    )
    expected = (4, runs.agreed("unbroken", "weights"))
    assert runs.outcome("automatic_resumed") == runs.outcome("named_resumed") == expected
    assert os.listdir(local.folder / "far/auto/checkpoints") == ["checkpoint_2"]
    assert not {"auto", "named"} & set(os.listdir(local.folder))
