"""A background save meets a dead rank, writer or launcher, a full disk, and too little memory."""

import contextlib
from pathlib import Path

import psutil
import pytest
from harness import until
from runs import Runs, commits

MATRIX = pytest.mark.matrix
TWO = "launch-safe --preload --num_processes 2 --background-saves on"


def holders_of_buffers(launcher):
    found = set()
    for process in psutil.Process(launcher).children(recursive=True):
        with contextlib.suppress(OSError):
            if "memfd:launch-safe-save" in Path(f"/proc/{process.pid}/maps").read_text():
                found.add(process.pid)
    return found


def test_a_restart_waits_for_the_save_of_a_dead_rank_and_resumes_from_it(local):
    run = {"out": "out", "hold": 3, "then": "resume", "kill_step": 4}
    runs = Runs(local, f"{TWO} --max_restarts 1", "background", a=run, unbroken={"out": "whole"})
    assert runs.outcome("a") == (4, runs.agreed("unbroken", "weights"))
    (save,) = (event for event in commits(local, "out") if event["step"] == 4)
    assert save["attempt"] == 0 and save["seconds"] > save["pause"] + 1


@MATRIX
def test_a_killed_writer_fails_the_save_and_a_restart_takes_the_one_before(local):
    run = {"out": "out", "max_steps": 8, "hold": 3, "then": "kill", "raises": True}
    whole = {"out": "whole", "max_steps": 8}
    runs = Runs(local, f"{TWO} --max_restarts 1", "background", a=run, unbroken=whole)
    assert runs.result.lines("the writer process on")
    assert runs.outcome("a") == (2, runs.agreed("unbroken", "weights"))
    assert not list(local.folder.glob("out/_launch-safe*"))


@MATRIX
def test_after_a_killed_writer_further_saves_are_in_the_foreground(local):
    runs = Runs(local, TWO, "background", a={"out": "out", "hold": 3, "then": "kill now"})
    assert len(runs.result.lines("in the foreground, since the writer process")) == 1
    assert [event["step"] for event in commits(local, "out")] == [2, 4, 6]


@MATRIX
def test_a_killed_launcher_leaves_no_buffer_and_no_torn_checkpoint(local):
    run = """'a={"out": "out", "hold": 3, "then": "resume"}'"""
    job = local.start(f"exec {TWO} $S/background.py {run}")
    until(
        lambda: (
            (notes := local.folder / "deferred.txt").exists()
            and "checkpoint-4" in notes.read_text()
        )
    )
    holders = holders_of_buffers(job.process.pid)
    assert len(holders) >= 2
    job.process.kill()
    until(lambda: not local.alive(holders), timeout=20)
    runs = Runs(local, f"{TWO} --resume", "background", a={"out": "out"})
    assert runs.agreed("a", "from") == 2
    assert not list(local.folder.glob("out/_launch-safe*"))


@MATRIX
def test_a_full_disk_on_one_node_is_raised_on_all_ranks_at_one_step(site):
    site.change(
        "n2", "mkdir -p $PRIVATE; mount -t tmpfs -o size=150m x $PRIVATE", "umount $PRIVATE"
    )
    run = {"out": "$PRIVATE/out", "large": True, "max_steps": 150, "save_steps": 50}
    runs = Runs(site, "srun -N2 launch-safe", "background", a=run)
    assert all("No space left" in error for error in runs.of_ranks("a", "error"))
    assert 99 <= runs.agreed("a", "step") < 149
    for host in ("n1", "n2"):
        assert site.run("ls -A $PRIVATE/out", host=host).text.split() == ["checkpoint-50"]


@MATRIX
def test_a_disk_that_fills_during_the_pause_leaves_no_staging(site):
    site.change(
        "n1", "mkdir -p $PRIVATE; mount -t tmpfs -o size=260k x $PRIVATE", "umount $PRIVATE"
    )
    job = "srun -w n1 launch-safe --background-saves on"
    runs = Runs(site, job, "background", a={"out": "$PRIVATE"})
    assert "The disk is full" in runs.agreed("a", "error")
    assert site.run("ls -A $PRIVATE", host="n1").text.split() == ["checkpoint-2"]


@MATRIX
def test_an_error_after_the_scripts_end_fails_the_job(site):
    site.change("n1", "mkdir -p $PRIVATE; mount -t tmpfs -o size=1m x $PRIVATE", "umount $PRIVATE")
    site.write(
        "job.py",
        "import os, accelerate, torch\n"
        "accelerator = accelerate.Accelerator()\n"
        "accelerator.prepare(torch.nn.Linear(1000, 1000))\n"
        "accelerator.save_state(os.environ['PRIVATE'] + '/state')\n",
    )
    result = site.run("launch-safe --cpu --background-saves on job.py", code=1, host="n1")
    assert result.lines("No space left") and result.lines("was not committed")


@MATRIX
@pytest.mark.parametrize(
    ("engine", "room"), [("", -50), ("", 60), (', "fsdp": 2', 80)], ids=["none", "ddp", "fsdp"]
)
def test_under_a_tight_memory_limit_saves_stay_in_the_foreground(
    memory_cgroup, local, engine, room
):
    """With a little room, the buffer runs out of it in the middle of the first save."""
    group = memory_cgroup
    run = f'"large": true, "max_steps": 3, "save_steps": 1{engine}'
    tight = f"""'a={{"out": "a", "limits": ["{group}", {room}], {run}}}'"""
    again = f"""'b={{"out": "b", "resume": "a/checkpoint-1", {run}}}'"""
    result = local.run(f"echo $$ > {group}/tasks; {TWO} $S/background.py {tight} {again}")
    assert len(result.lines("in the foreground, since memory is short")) == 1
    assert [bool(event.get("pause")) for event in commits(local, "a")] == [room > 0, False, False]
    assert all(rank["a"]["weights"] == rank["b"]["weights"] for rank in local.records())


@MATRIX
def test_a_stop_waits_for_the_save_in_flight(local):
    run = {"out": "out", "max_steps": 9999, "save_steps": 40, "hold": 79, "then": "stop"}
    Runs(local, TWO, "background", 75, a=run)
    first, held, *at_the_stop = commits(local, "out")
    assert (first["step"], held["step"]) == (40, 80) and held["seconds"] > held["pause"] + 1
    assert not any(event.get("pause") for event in at_the_stop)
