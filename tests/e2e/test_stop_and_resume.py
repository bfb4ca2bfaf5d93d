"""A training outlives time limits, preemption and crashes, and ends on an unbroken run's weights."""

import json
import os
import re
import shlex
import signal
import sys
from types import SimpleNamespace

import pytest
from harness import ROOT, need, shared_job, until

BY_HAND = """\
#!/bin/bash
#SBATCH --nodes=2 --time=1 --requeue
srun launch-safe --requeue $S/marathon.py "out-$(date +%s)" 1:true 2>&1 | tee -a train.log
"""
PREEMPT = "sbatch -p high -N1 -w n2 -c8 -o /dev/null --wrap true"


def assert_unbroken(site):
    records = site.await_records(2)
    assert len({r[run]["weights"] for r in records for run in ("broken", "unbroken")}) == 1
    until(lambda: not site.run("squeue --noheader").text)
    return records[0]


@shared_job
def interrupted(site):
    """One job that gets SIGUSR1, is preempted, and crashes."""
    plants = ["3:scancel --signal=USR1 $SLURM_JOB_ID; sleep 1", f"3:{PREEMPT}", "2:raise"]
    job = site.submit(
        "launch-safe sbatch --parsable -N2 -p low -o log -- --max_restarts 1 $S/marathon.py "
        f"out-%H%M%S {shlex.join(plants)}"
    )
    until(site.records, timeout=300)
    records = site.await_records(2)
    site.drain()
    print(log := (site.folder / "log").read_text())
    (report,) = site.run(f"launch-safe report --json {job}").json()["runs"]
    stops = re.findall(r"(SIG\w+): saving step (\d+) and stopping", log)
    return SimpleNamespace(records=records, log=log, report=report, stops=stops)


def test_an_interrupted_job_ends_on_an_unbroken_runs_weights(interrupted):
    runs = [record[name] for record in interrupted.records for name in ("broken", "unbroken")]
    assert len({run["weights"] for run in runs}) == 1


def test_sigusr1_and_preemption_each_save_and_stop(interrupted):
    assert [reason for reason, _ in interrupted.stops] == ["SIGUSR1", "SIGTERM"]
    assert "warning: the script has not ended" not in interrupted.log


def test_callbacks_hear_of_the_save_at_a_stop(interrupted):
    assert [f"on_save {step}\n" in interrupted.log for _, step in interrupted.stops] == [True] * 2


def test_a_restart_resumes_from_the_last_stop(interrupted):
    assert interrupted.records[0]["broken"]["from"] == int(interrupted.stops[1][1])


def test_all_attempts_have_the_runs_id_as_their_wandb_id(interrupted):
    run = interrupted.records[0]["env"]["LAUNCH_SAFE_RUN_ID"]
    printed = set(re.findall(r"(?m)^attempt (\d of \S+)$", interrupted.log))
    assert printed == {f"{n} of {run}" for n in range(4)}


def test_the_report_lists_each_attempt(interrupted):
    assert [
        (a["cause"], a["steps_redone"], a["ending"]) for a in interrupted.report["attempts"]
    ] == [
        ("start", 0, "stopped by SIGUSR1"),
        ("requeue", 0, "stopped by SIGTERM"),
        ("requeue", 0, "rank 1 (n2) failed with exit code 1"),
        ("restart", 2, "finished"),
    ]


@pytest.mark.matrix
def test_own_batch_script_meets_a_real_time_limit(site):
    site.write("job.sbatch", BY_HAND)
    site.run("sbatch job.sbatch")
    until(site.records, timeout=300)
    record = assert_unbroken(site)
    print(log := (site.folder / "train.log").read_text())
    assert f"the deadline: saving step {record['broken']['from']} and stopping" in log
    assert "SIGTERM" not in log


def test_cancelled_job_saves_and_stays_cancelled(site):
    site.run("SAVE_TAKES=2 launch-safe sbatch -N2 -o log -- $S/loop.py")
    log = site.folder / "log"
    until(lambda: log.exists() and log.read_text().count("looping") == 2)
    site.run("scancel --user=root")
    assert len({record["step"] for record in site.await_records(2)}) == 1
    until(lambda: not site.run("squeue --noheader").text, timeout=20)
    assert "was cancelled" in log.read_text()


def test_sigusr1_to_one_launcher_during_imports_stops_all_nodes(site):
    signal_n2 = "if [ $SLURM_PROCID = 1 ]; then (sleep 1.5; kill -USR1 $$) & fi"
    site.run(f"srun -N2 bash -c '{signal_n2}; exec launch-safe $S/loop.py'", code=75)
    assert len({record["step"] for record in site.await_records(2)}) == 1


def test_stop_after_stops_the_job(local):
    result = local.run("launch-safe --num_processes 2 --stop-after 5s $S/loop.py", code=75)
    assert result.lines("stopped by the deadline")


def test_should_stop_without_the_launcher(local):
    wiring = "MASTER_ADDR=127.0.0.1 MASTER_PORT=29614 WORLD_SIZE=2"
    rank = f"{wiring} {sys.executable} $S/loop.py 20"
    local.run(f"RANK=1 {rank} & RANK=0 {rank}; wait $!")
    first, second = (record["step"] for record in local.records())
    assert 20 <= first == second < 1000


def usr1(hook, step):
    return {"plant": [hook, step, "SIGUSR1"]}


def run_cases(local, cases, flags=""):
    local.run(f"launch-safe {flags} $S/stops.py {shlex.quote(json.dumps(cases))}")
    return local.records()[0]


@pytest.mark.matrix
@pytest.mark.parametrize("stack", ["current", "4.36"])
def test_stops_at_awkward_moments(local, stack, request):
    if stack != "current":
        local.use(request.getfixturevalue("old_stack"))
    by_epoch, by_steps = {"evaluate": "epoch"}, {"evaluate": "steps"}
    only = {"save_steps": 2, "save_only_model": True}
    got = run_cases(
        local,
        {
            "plain": [{}],
            "by-epoch": [by_epoch],
            "by-steps": [by_steps],
            "epoch-end": [{**by_epoch, **usr1("on_step_end", 4)}, by_epoch],
            "evaluation": [{**by_steps, **usr1("on_prediction_step", 2)}, by_steps],
            "cut-short": [{**by_steps, "plant": ["on_step_end", 2, "SIGTERM"]}, by_steps],
            "in-save": [{"save_steps": 2, **usr1("on_save", 2)}, {"save_steps": 2}],
            "last-step": [{"save_steps": 5, **usr1("on_step_end", 10)}, {"save_steps": 5}],
            "seeded": [{"resume": "in-save/checkpoint-2", **usr1("on_step_end", 4)}] * 2,
            "weights-only": [{**only, **usr1("on_save", 2)}, only],
            "reused": [{"run": "other", "save_steps": 9}, {}],
        },
    )
    for name, like, step in (
        ("epoch-end", "by-epoch", 4),
        ("evaluation", "by-steps", 2),
        ("cut-short", "by-steps", 2),
        ("in-save", "plain", 2),
        ("seeded", "plain", 4),
        ("weights-only", "plain", 2),
    ):
        stopped, resumed = got[name]
        assert (name, stopped["code"], stopped["to"], resumed["from"]) == (name, 75, step, step)
        assert resumed["weights"] == got[like][0]["weights"], name
        assert not (local.folder / f"{name}-final-0").exists()
    assert got["last-step"] == [got["plain"][0], {**got["plain"][0], "from": 10}]
    assert got["reused"][1] == got["plain"][0]  # Another run's checkpoint is not this run's.


@pytest.mark.matrix
def test_without_the_guard_a_signal_costs_the_steps(local):
    got = run_cases(local, {"x": [{"plant": ["on_step_end", 2, "SIGTERM"]}]}, "--no-guard stop")
    assert got["x"] == [None]
    assert not list(local.folder.glob("x/checkpoint-*"))


@pytest.mark.matrix
def test_restart_under_stock_accelerate_resumes(local):
    flags = "--via accelerate --num_processes 2 --max_restarts 1 --save-every 0.1s"
    result = local.run(f"launch-safe {flags} $S/marathon.py out 9:raise")
    assert not result.lines("SIGTERM: saving")
    assert re.search(r"rank 1 .* failed with exit code 1 after step 9; restart 1 of 1", result.text)
    (weights,) = {r[run]["weights"] for r in local.records() for run in ("broken", "unbroken")}
    assert weights
    assert local.records()[0]["broken"]["from"] > 0


@pytest.mark.matrix
def test_resume_gives_two_trainings_in_one_folder_their_own_checkpoints(local, old_stack):
    local.use(old_stack)  # 5.x has no `overwrite_output_dir`.
    local.run("launch-safe $S/stages.py unbroken")
    (unbroken,) = local.records(clear=True)
    local.run("launch-safe $S/stages.py out 5", code=1)
    local.run("launch-safe --resume $S/stages.py out")
    (resumed,) = local.records()
    assert (resumed["starts"], resumed["weights"]) == ([3, 4], unbroken["weights"])


@pytest.mark.matrix
def test_the_last_save_outlives_the_tee_that_it_prints_to(local):
    job = local.start("SAVE_TAKES=2 launch-safe --num_processes 2 $S/loop.py 2>&1 | tee log")
    until(lambda: job.text.count("looping") == 2)
    os.killpg(job.process.pid, signal.SIGTERM)
    assert len({record["step"] for record in local.await_records(2)}) == 1


@pytest.mark.matrix
def test_max_requeues(site):
    words = "--max-requeues 1 --stop-after 5s --num_processes 2 $S/loop.py"
    job = site.submit(f"launch-safe sbatch --parsable -N1 -o log -- {words}")
    site.drain()
    assert site.jobs()[job][1] == 1
    assert "not requeued: --max-requeues is 1" in (site.folder / "log").read_text()


@pytest.mark.matrix
def test_a_job_that_saves_nothing_is_not_requeued_for_ever(site):
    job = site.submit("launch-safe sbatch --parsable -N1 -w n2 -p low -o log -- $S/sleeper.py")
    for launches in (1, 2):
        site.await_records(launches)
        site.run(PREEMPT)
    site.drain()
    assert site.jobs()[job][1] == 1
    assert "the last 2 launches saved no new step" in (site.folder / "log").read_text()


@pytest.mark.matrix
def test_each_wandb_run_keeps_its_id_through_a_restart(site):
    need((library := ROOT / ".venv/wandb").exists(), "wandb is missing: run `make matrix`")
    wandb = f"PYTHONPATH={library} WANDB_MODE=offline WANDB_ERROR_REPORTING=false"
    result = site.run(f"{wandb} srun -N2 launch-safe --max_restarts 1 $S/curves.py")
    records = site.records()
    run = records[0]["env"]["LAUNCH_SAFE_RUN_ID"]
    of_ranks = [[run, f"{run}-0-1"], [f"{run}-1-0", f"{run}-1-1"]]
    assert [record["ids"] for record in records] == [ids for ids in of_ranks for _ in range(2)]
    assert result.lines("rank 0 then lost the connection") and not result.lines("RuntimeError")
