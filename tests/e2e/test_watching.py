"""`status`, `runs`, `logs` and `report` follow real jobs, from their submission to their end."""

import ast
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import shared_job, until
from runs import json_lines

# It asks for a stop in its first attempt, and needs no torch.
STOPS_ONCE = """
import os, subprocess, time, launch_safe
attempt = os.environ["LAUNCH_SAFE_ATTEMPT"]
print("this is attempt", attempt, flush=True)
if attempt == "0":
    subprocess.run(["scancel", "--signal=USR1", os.environ["SLURM_JOB_ID"]], check=True)
    while not launch_safe.should_stop():
        time.sleep(0.1)
"""
ATTEMPTS = ["this is attempt 0", "this is attempt 1"]


def estimates(site):
    result = site.run("launch-safe status --json", None)
    found = {} if result.code else result.json()["runs"][0]["training"]
    return found if found.get("loss") and found["requeues_needed"] is not None else None


@shared_job
def requeued(site):
    """A hand-written batch script, whose log is renamed at its requeue."""
    line = "srun launch-safe --num_processes 1 --requeue --stop-after 100s --save-before 5s $S/watched.py"
    job = site.submit(f"sbatch --parsable --hold --gpus-per-node 2 -o log --wrap '{line}'")
    watch = site.start(f"launch-safe status --watch {job}")
    logs = site.start(f"launch-safe logs -f {job} >followed")
    until(lambda: "is pending" in watch.text and "is pending" in logs.text)
    site.run(f"scontrol release {job}")
    training = until(lambda: estimates(site))
    running = site.run(f"launch-safe runs; scancel --signal=USR1 {job}")
    watched, _ = watch.wait(), logs.wait()
    (report,) = site.run("launch-safe report --json --html page.html").json()["runs"]
    logs = site.run("launch-safe logs 2>/dev/null").text
    found = {"training": training, "running": running, "report": report, "logs": logs}
    return SimpleNamespace(folder=site.folder, watched=watched, **found)


def losses(text):
    return [float(ast.literal_eval(line)["loss"]) for line in re.findall(r"\{'loss'.*", text)]


def test_status_has_the_trainings_figures(requeued):
    now = SimpleNamespace(**requeued.training)
    assert (now.steps, now.requeues_left) == (300, 100)
    assert any(now.loss == pytest.approx(loss, rel=1e-3) for loss in losses(requeued.logs))
    assert 0.1 < now.steps_per_second < 3.1
    assert now.time_to_finish == pytest.approx((300 - now.step) / now.steps_per_second, rel=0.01)
    assert 0 < now.time_to_limit < 100 and now.requeues_needed > 0


def test_runs_lists_it(requeued):
    assert re.search(r"watched.py +1 +\d+ of 300 +[\d.]+ +running", requeued.running.text)


def test_a_watch_lasts_through_the_queue_and_the_requeue(requeued):
    assert re.search(
        r"(?s)is pending.*attempt 0: 1 rank.*stopped by SIGUSR1; job \d+ is .*attempt 1: 1 rank"
        r".*attempt 1: finished; step 300 of 300",
        requeued.watched.text,
    )


def test_logs_has_both_files(requeued):
    assert requeued.logs == "".join((requeued.folder / n).read_text() for n in ("log.1", "log"))


def test_following_misses_no_line(requeued):
    followed = (requeued.folder / "followed").read_text()
    assert re.findall("this is.*", followed) == ATTEMPTS
    assert losses(followed) == losses(requeued.logs)


def test_the_report_counts_the_queue_and_the_gpus(requeued):
    report, events = requeued.report, json_lines(Path(requeued.report["events"]))
    assert sum(report["time"].values()) == pytest.approx(events[-1]["time"] - events[0]["time"])
    assert report["time"]["queued"] == report["attempts"][1]["queued"] > 0
    assert report["gpu_hours"] == pytest.approx(2 * report["node_hours"])
    assert events[-1]["loss"] == pytest.approx(losses(requeued.logs)[-1], rel=1e-3)
    assert "curve useful" in (requeued.folder / "page.html").read_text()


LAUNCH = "launch-safe --num_processes 1 --requeue stops.py"
JOBS = {
    "the wrapper": "launch-safe sbatch --parsable -o %j.log -- stops.py",
    "a resubmission": "launch-safe sbatch --parsable -o %j.log --no-requeue -- --requeue stops.py",
    "tee": f"sbatch --parsable -o /dev/null --wrap 'srun sleep 99 >no & srun --overlap {LAUNCH} 2>&1 | tee tee.log'",
    "srun's own file": f"sbatch --parsable -o own.log --wrap 'srun -o step-%j.log --open-mode=append {LAUNCH}'",
    "another host": f"sbatch --parsable -N2 -w n[1-2] -o far.log --wrap 'srun -N1 -n1 -w n2 {LAUNCH}'",
}


@pytest.mark.matrix
@pytest.mark.parametrize("line", JOBS.values(), ids=JOBS)
def test_logs_follows_a_batch_job_into_its_next_launch(site, line):
    site.write("stops.py", STOPS_ONCE)
    assert site.run(f"launch-safe logs -f {site.submit(line)}").lines("this is") == ATTEMPTS


@pytest.mark.matrix
def test_a_log_that_slurm_has_overwritten_is_reported(site):
    site.write(
        "t.py",
        "import os, time; print('this is attempt', n := os.environ['LAUNCH_SAFE_ATTEMPT'], flush=True); time.sleep(99 * (n == '0'))",
    )
    job = site.submit("sbatch --parsable -o log --wrap 'srun launch-safe t.py'")
    until(lambda: (site.folder / "log").exists() and "this is" in (site.folder / "log").read_text())
    site.run(f"scontrol requeue {job}")
    site.drain()
    result = site.run("launch-safe logs")
    assert result.lines("this is") == ATTEMPTS[1:]
    assert "attempt 0 of run" in result.lines("is lost: the next launch has overwritten")[0]


@pytest.mark.matrix
def test_a_watch_ends_when_the_waiting_job_is_cancelled(site):
    site.write("stops.py", STOPS_ONCE)
    job = site.submit(JOBS["the wrapper"])
    watch = site.start(f"launch-safe status --watch {job}")
    until(lambda: "SIGUSR1; job" in watch.text)
    site.run(f"scancel {job}")
    assert watch.wait(code=1, timeout=30).text.endswith("stopped by SIGUSR1\n")
    assert site.run("launch-safe logs -f 99999", code=1).lines("there is no record of job 99999")


@pytest.mark.matrix
@pytest.mark.parametrize(
    "starter",
    ["launch-safe srun -N2 --", "launch-safe mpirun -H n1,n2 --", "$MPIRUN -n 1 launch-safe"],
)
def test_logs_finds_a_redirection_on_the_login_node(site, starter):
    site.write("t.py", "print('this is attempt 0')")
    site.run(f"{starter} t.py >{shlex.quote('my log')} 2>&1")
    assert (
        site.run("launch-safe logs 2>/dev/null").text == (site.folder / "my log").read_text() != ""
    )


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["runs", "logs"])
def test_a_script_with_a_commands_name_runs(local, name):
    local.write(name, "print('the script')")
    assert local.run(f"launch-safe {name}").lines("the script")


@pytest.mark.matrix
def test_the_oldest_trainer_gives_its_steps_and_loss(local, old_stack):
    local.use(old_stack)
    log = local.run("launch-safe $TRAIN --output_dir out --max_steps 4 --logging_steps 2").text
    (run,) = local.run("launch-safe runs --json").json()["runs"]
    assert [run["training"][key] for key in ("step", "steps", "loss")] == [4, 4, losses(log)[-1]]
