"""What becomes of a stopped Slurm job. scripts/stand_in.py takes the launcher's place."""

import shlex
from types import SimpleNamespace

import pytest
from harness import SCRIPTS, shared_job, until

STAND_IN = f"--prefix 'python {SCRIPTS}/stand_in.py'"


@shared_job
def stopped(site):
    """Stop many jobs at once, each in its own way, since each requeue waits for Slurm."""
    site.write("setup", "touch setting-up; sleep 1.5; echo setup gave $?")
    site.env["HYDRA_PATH"] = site.hydra_path()
    graceless = "scontrol create PartitionName=graceless Nodes=n3 PreemptMode=REQUEUE"
    site.change("login", graceless, "scontrol delete PartitionName=graceless || true")

    def ours(name, flags, save=0):
        return site.submit(
            f"launch-safe sbatch --parsable -o {name}.log {flags} {STAND_IN} -- {save}"
        )

    def theirs(name, flags, line, path="$PATH"):
        return site.submit(
            f"PATH={path} sbatch --parsable -o {name}.log {flags} --wrap {shlex.quote(line)}"
        )

    # Longer than the second that Open MPI allows.
    under_mpi = f"exec launch-safe mpirun {STAND_IN} -- 2.5"
    bare = f"srun python {SCRIPTS}/stand_in.py launch-safe 0"
    warns = "-o warned.log -w n2 -t 5 --signal=B:TERM@290"
    site.run(f"launch-safe sbatch --dry-run {warns} {STAND_IN} -- 0 > warned.sbatch")
    early = ours("early", "-w n1 --setup setup")
    until((site.folder / "setting-up").exists)
    site.run(f"scancel --full --signal=USR1 {early}")
    requeued = {
        "early": early,
        "shell": ours("shell", "-w n[1-2]"),
        "preempted": ours("preempted", "-p low -w n3", 1),
        "by-slurm": ours("by-slurm", "-p graceless", 1),
        # The test sends this job's warning. Slurm's own is delayed, since it could hit a start.
        "warned": site.submit("sbatch --parsable --signal=B:TERM@1 warned.sbatch"),
        "hydra": theirs("hydra", "-w n[1-2] --open-mode=append", under_mpi, "$HYDRA_PATH"),
    }
    teed = theirs("teed-%N-%6j", "-w n2", f"{bare} 2>&1 | tee tee.log")
    ended = {
        "cancelled": ours("cancelled", "-w n[1-2]", 2.5),
        "mid-save": ours("mid-save", "-p low -w n3", 3),
        "open-mpi": theirs("open-mpi", "-w n[1-2]", under_mpi),
        "term": ours("term", "-w n1"),
        "forbidden": theirs("forbidden", "-w n3 -p low --no-requeue", bare),
    }
    ousted = ours("ousted", "-p graceless --no-requeue", 1)
    array = ours("array-%a", "-w n2 --no-requeue --array=3-4")
    first = {r["env"].get("SLURM_ARRAY_TASK_ID"): r for r in site.await_records(19)}
    site.run(
        f"scancel --batch --signal=USR1 {requeued['shell']} {requeued['hydra']}; "
        f"scancel --signal=USR1 {teed} {array}_4; scancel {ended['cancelled']} {ended['open-mpi']}; "
        f"scancel --batch --signal=TERM {ended['term']} {requeued['warned']}; "
        "sbatch -p high -w n3 --exclusive --wrap true"
    )
    until((site.folder / f"stop-{ended['mid-save']}-0").exists)
    site.run(f"scancel {ended['mid-save']}")
    until(lambda: "run 1" in (site.folder / "array-4.log").read_text())
    other_task = site.jobs()[first["3"]["env"]["SLURM_JOB_ID"]]
    site.run(f"scancel {array}_3")
    site.drain()

    ids, states = requeued | ended | {"teed": teed, "ousted": ousted}, site.jobs()
    return SimpleNamespace(
        site=site,
        ids=ids,
        states={name: states[job] for name, job in ids.items()},
        logs={path.name: path.read_text() for path in site.folder.glob("*.log*")},
        other_task=other_task,
        stopped_task=first["4"],
    )


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("early", id="SIGUSR1 during --setup"),
        pytest.param("shell", id="SIGUSR1 to the batch shell"),
        pytest.param("preempted", id="preempted with a grace time"),
        pytest.param("by-slurm", id="preempted without one"),
        pytest.param("warned", id="SIGTERM as a warning of the time limit"),
        pytest.param("hydra", id="SIGUSR1 under Hydra"),
    ],
)
def test_the_job_is_requeued_once_and_adds_to_its_log(stopped, name):
    log = stopped.logs[f"{name}.log"]
    assert stopped.states[name] == ("COMPLETED", 1), log
    assert log.index("run 0") < log.index("run 1")


@pytest.mark.parametrize(
    ("name", "state"),
    [
        pytest.param("cancelled", "CANCELLED", id="cancelled"),
        pytest.param("mid-save", "CANCELLED", id="cancelled during a preemption's save"),
        pytest.param("open-mpi", "CANCELLED", id="cancelled under Open MPI"),
        pytest.param("term", "FAILED", id="SIGTERM from the user"),
        pytest.param("forbidden", "FAILED", id="--no-requeue without a wrapper"),
    ],
)
def test_the_job_saves_and_is_not_requeued(stopped, name, state):
    log = stopped.logs[f"{name}.log"]
    assert stopped.states[name] == (state, 0), log
    saved = list(stopped.site.folder.glob(f"saved-{stopped.ids[name]}-*"))
    assert len(saved) == log.count("run 0") > 0


def test_a_signal_does_not_interrupt_the_setup_file(stopped):
    assert stopped.logs["early.log"].count("setup gave 0") == 2


def test_the_log_says_if_slurm_has_requeued_the_job(stopped):
    assert "Slurm has requeued" in stopped.logs["by-slurm.log"]


def test_the_log_says_how_to_resume_after_no_requeue(stopped):
    assert "Submit it again with --resume" in stopped.logs["forbidden.log"]


def test_a_preempted_job_that_cannot_be_requeued_is_followed_by_a_new_one(stopped):
    assert stopped.states["ousted"] == ("PREEMPTED", 0)
    assert "run 1" in stopped.logs["ousted.log"]


def test_logs_that_a_requeue_would_overwrite_are_kept(stopped):
    assert stopped.states["teed"] == ("COMPLETED", 1)
    for name in (f"teed-n2-{stopped.ids['teed']:0>6}.log", "tee.log"):
        assert "run 0" in stopped.logs[f"{name}.1"]
        assert "run 1" in stopped.logs[name]


def test_stopping_one_array_task_leaves_the_other_running(stopped):
    assert stopped.other_task == ("RUNNING", 0)


def test_the_job_that_follows_an_array_task_takes_its_identity_and_log(stopped):
    tasks = [r for r in stopped.site.records() if "SLURM_ARRAY_TASK_ID" in r["env"]]
    (follower,) = (r for r in tasks if r["life"]["requeues"])
    env = follower["env"]
    assert follower["life"] == stopped.stopped_task["life"] | {"requeues": 1}
    assert env["SLURM_JOB_ID"] != follower["life"]["job"]
    assert (env["SLURM_ARRAY_TASK_ID"], env["SLURM_ARRAY_TASK_COUNT"]) == ("4", "2")
    assert "run 0" in stopped.logs["array-4.log"]
