"""Faults that other tests plant, with the guard off. They show that those tests prove something."""

import pytest
from harness import until
from runs import Runs

pytestmark = pytest.mark.matrix

SOON = """\
from launch_safe import cli
from launch_safe.launcher.monitor import hangs
assert hangs.DEFAULT_HANG_WARNING
hangs.DEFAULT_HANG_WARNING = 5
cli.main()
"""


def test_a_hang_says_nothing(local):
    """`--hang-warning` needs the guard, so both jobs get a shorter default instead."""
    local.write("soon.py", SOON)
    hang = "--num_processes 2 $S/faults.py hold_gil"
    job = local.start(f"python soon.py --no-guard progress {hang}")
    twin = local.start(f"sleep 3; python soon.py --main_process_port 29651 {hang}")
    until(lambda: "no progress" in twin.text)
    assert job.process.poll() is None and "hold_gil" not in job.text


def test_a_segfault_has_no_stack(local):
    line = "launch-safe --no-guard progress --num_processes 2 $S/faults.py segfault"
    result = local.run(line, code=139)
    assert result.lines("killed by SIGSEGV") and not result.lines("in segfault")


def test_a_restart_begins_at_step_0(local):
    flags = "--no-guard resume --num_processes 2 --max_restarts 1"
    local.run(f"launch-safe {flags} $S/marathon.py out 50:raise")
    assert [record["broken"]["from"] for record in local.records()] == [0, 0]


def test_a_kill_tears_the_final_model(local):
    local.run("launch-safe --no-guard checkpoint $S/features.py", code=137)
    assert (local.folder / "final/model.safetensors").read_bytes() == b"half"


def test_zero_cannot_resume_from_private_disks(site):
    run = {"out": "$PRIVATE/out", "zero": 2, "save_on_each_node": True}
    job = "srun -N2 launch-safe --no-guard checkpoint,resume"
    result = Runs(site, job, "trainer", "fails", a=run, b={**run, "resume": True}).result
    assert list(site.private("n2").glob("out/checkpoint-6/*/*optim_states.pt"))
    assert result.lines("deepspeed_load_checkpoint")


def test_a_full_disk_tears_a_checkpoint_and_a_second_job_writes(site):
    mount = "mkdir $PRIVATE; mount -t tmpfs -o size=170k tmpfs $PRIVATE"
    site.change("n1", mount, "umount $PRIVATE")
    site.start("exec python $S/claimant.py", host="n2")
    job = "srun -w n1 launch-safe --no-guard checkpoint"
    Runs(site, job, "trainer", "fails", second={"out": "."}, full={"out": "$PRIVATE"})
    assert list(site.folder.glob("checkpoint-*"))
    assert "torn" in site.run("launch-safe checkpoints $PRIVATE", host="n1").text
