"""`launch-safe save` and `launch-safe stop`, from the login node to real jobs."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import shared_job, until
from runs import manifest

MATRIX = pytest.mark.matrix
SBATCH = "launch-safe sbatch --parsable -o log"


def log(site):
    return path.read_text() if (path := site.folder / "log").exists() else ""


def await_log(site, text, count=1):
    until(lambda: log(site).count(text) >= count, timeout=150)


@shared_job
def steered(site):
    """A batch script of two launches, with a lagging state folder."""
    site.write(
        "job.sh",
        """#!/bin/bash
export LAUNCH_SAFE_STATE_DIR=$LAGGING LAUNCH_SAFE_REQUEUE=true
launch-safe srun -- --max_restarts 1 --background-saves on $S/steered.py
echo "first: $?"
launch-safe --num_processes 1 $S/report.py
echo "second: $?"
""",
    )
    job = site.submit("sbatch --parsable -N2 -o log --requeue job.sh")
    await_log(site, "stepping", 2)
    where = f"--state-dir $LAGGING {job}"
    # The manifest is read at once: a background save must be committed by then.
    save = f'cat "$(launch-safe save {where})/launch-safe.json"'
    asked = [site.start(line) for line in (save, save, f"launch-safe status {where}")]
    saves = [each.wait() for each in asked][:2]
    other = site.run(f"launch-safe stop --json {where}")
    site.drain()
    again = site.run(f"launch-safe save {where}", code=1)
    return SimpleNamespace(
        saves=saves, stop=other, again=again, log=log(site), job=site.jobs()[job]
    )


def test_two_saves_at_once_return_after_their_commit(steered):
    for save in steered.saves:
        step = json.loads(save.text[save.text.index("{") :])["step"]
        assert save.lines(f"step {step} is saved")
        assert step < steered.stop.json()["step"]


def test_a_stop_names_its_checkpoint(steered):
    printed = steered.stop.json()
    assert printed["done"]
    assert manifest(Path(printed["path"]))["step"] == printed["step"]


def test_a_stop_is_not_followed_by_a_requeue_or_the_next_launch(steered):
    assert steered.job[1] == 0
    assert "first: 143" in steered.log
    assert "so nothing runs" in steered.log
    assert "second: 143" in steered.log


def test_a_job_that_has_ended_says_so(steered):
    assert steered.again.lines("the job is not running")
    assert steered.again.lines(f"its last checkpoint is {steered.stop.json()['path']}")


@MATRIX
@pytest.mark.parametrize("any_stack", [None, "4.36"], indirect=True)
def test_saves_leave_the_weights_as_they_would_be(local, any_stack):
    if any_stack:
        local.use(any_stack)
    job = local.start("launch-safe --num_processes 2 $S/steered.py compare")
    until(lambda: "stepping" in job.text)
    paths = {local.run("launch-safe save 2>/dev/null").text for _ in range(2)}
    assert [manifest(Path(path.strip()))["step"] > 0 for path in paths] == [True, True]
    local.write("hurry", "")
    assert len(job.wait().lines("the weights are the same")) == 2


@MATRIX
def test_a_save_has_the_optimizer_also_under_save_only_model(local):
    job = local.start("launch-safe --num_processes 1 --background-saves on $S/steered.py weights")
    until(lambda: "stepping" in job.text)
    local.run('test -s "$(launch-safe save)/optimizer.pt"')


@MATRIX
@pytest.mark.parametrize("victim", ["rank", "launcher", "lead", "time-limit"])
def test_nothing_follows_a_failure_during_a_stop(site, victim):
    job = site.submit(f"{SBATCH} -N2 -t 10 -- --max_restarts 2 $S/steered.py stuck")
    first, second = site.await_records(2)
    stop = site.start(f"launch-safe stop {job}")
    await_log(site, "in the save", 2)
    if victim == "time-limit":
        site.run(f"scontrol update JobId={job} EndTime=now")
        await_log(site, "received SIGTERM")
        site.write("go-on", "")
        assert stop.wait().lines("out/checkpoint-")
    else:
        pids = {"rank": second["pid"], "launcher": second["parent"], "lead": first["parent"]}
        site.run(f"kill -KILL {pids[victim]}")
        assert stop.wait(1).lines("does not answer" if victim == "lead" else "not with a save")
    until(lambda: site.jobs()[job][0] in ("FAILED", "TIMEOUT"))
    assert (site.jobs()[job][1], log(site).count("begins at")) == (0, 2), log(site)


@MATRIX
def test_no_spare_takes_over_during_a_stop(site):
    job = site.submit(f"{SBATCH} -N3 -- --spare-nodes 1 $S/steered.py stuck")
    site.await_records(2)
    stop = site.start(f"launch-safe stop {job}")
    await_log(site, "in the save", 2)
    site.lose("n2")
    await_log(site, "no new step and no requeue")
    stop.wait(1)
    assert site.jobs()[job][1] == 0


@MATRIX
def test_a_job_that_slurm_requeues_during_its_stop_is_cancelled(site):
    job = site.submit(f"{SBATCH} -N1 -- $S/steered.py stuck")
    site.await_records(1)
    stop = site.start(f"launch-safe stop {job}")
    await_log(site, "in the save")
    site.run(f"scontrol requeuehold {job}")
    site.write("go-on", "")
    assert stop.wait(None).lines("so it is cancelled")
    until(lambda: site.jobs()[job][0] == "CANCELLED")


@MATRIX
def test_a_stopped_job_that_comes_back_runs_nothing_until_the_stop_is_undone(site):
    job = site.submit(f"{SBATCH} -N2 -- $S/loop.py")
    await_log(site, "looping", 2)
    assert site.run(f"launch-safe save {job}", 1).lines("saves only when its own code does")
    assert site.run(f"launch-safe stop {job}").lines("next call of should_stop()")
    site.drain()
    assert (log(site).count("\nsaved"), site.jobs()[job]) == (2, ("FAILED", 0))
    again = f"scontrol requeue {job} && scontrol update JobId={job} StartTime=now"
    site.run(again)
    site.drain()
    assert (log(site).count("looping"), site.jobs()[job]) == (2, ("FAILED", 1))
    Path(log(site).partition("To undo, delete ")[2].splitlines()[0]).unlink()
    site.run(again)
    await_log(site, "looping", 4)


@MATRIX
def test_a_job_that_waits_between_two_attempts_is_cancelled(site):
    job = site.submit(f"{SBATCH} -N1 -- $S/steered.py")
    site.await_records(1)
    site.run(f"scontrol requeuehold {job}")
    until(lambda: site.jobs()[job][0] == "PENDING")
    assert site.run(f"launch-safe save {job}", 1).lines("waits in the queue")
    assert site.run("launch-safe stop", 1).lines("cancels it")
    assert site.jobs()[job][0] == "PENDING"
    assert manifest(Path(site.run(f"launch-safe stop --json {job}").json()["path"]))["step"]
    assert site.jobs()[job][0] == "CANCELLED"


@MATRIX
@pytest.mark.parametrize(
    ("words", "order", "reason"),
    [
        ("--no-guard stop $S/steered.py", "stop", "`stop` guard is off"),
        ("--no-guard all $S/steered.py", "save", "`stop` guard is off"),
        ("$S/steered.py search", "stop", "hyperparameter search"),
        ("$S/steered.py unguarded", "save", "was not guarded"),
        ("$S/waiting.py", "stop", "not training yet"),
    ],
)
def test_a_job_that_cannot_says_why_and_goes_on(local, words, order, reason):
    job = local.start(f"launch-safe --num_processes 1 {words}")
    local.await_records(1)
    assert local.run(f"launch-safe {order}", 1).lines(reason)
    local.write("hurry", "")
    local.write("end-0", "")
    job.wait()


@MATRIX
def test_a_hang_ends_the_wait_for_a_save(local):
    job = local.start("launch-safe --num_processes 2 --hang-warning 12 $S/steered.py")
    local.await_records(2)
    hang = local.write("hang", "")
    result = local.run("sleep 1; launch-safe save", 1)
    assert result.lines("it hangs")
    hang.rename(local.folder / "hurry")
    job.wait()
    assert not list(local.folder.glob("out/checkpoint-*"))


@MATRIX
@pytest.mark.parametrize("name", ["save", "stop"])
def test_a_script_with_the_name_of_the_command_still_runs(local, name):
    local.write(name, "print('the script', 'ran')")
    assert local.run(f"launch-safe {name}").lines("the script ran")
