"""A stop under srun or mpirun saves, and ends with its documented code."""

import pytest
from harness import until

MATRIX = pytest.mark.matrix


def test_a_step_of_shells_ends_with_the_code_of_the_stop(site):
    task = "launch-safe --stop-after 1s $S/loop.py; exit $?"
    site.run(f"srun -N3 --kill-on-bad-exit=1 bash -c '{task}'", code=75)
    assert len(site.records()) == 3


@MATRIX
def test_a_step_of_shells_ends_with_the_code_of_the_failed_rank(site):
    site.write("job.py", "import os\nraise SystemExit(7 * int(os.environ['RANK']))")
    site.run("srun -N2 --kill-on-bad-exit=1 bash -c 'launch-safe job.py; exit $?'", code=7)


@MATRIX
def test_a_requeue_needs_no_exit_code(site):
    """After an out-of-memory kill, srun exits with 1 whatever its tasks exit with."""
    site.write("hide", '#!/bin/sh\n"$@"\nexit 1\n').chmod(0o755)
    words = "--max-requeues 1 --stop-after 1s $S/loop.py"
    job = site.submit(f"launch-safe sbatch --parsable -N2 -o log --prefix ./hide -- {words}")
    until(lambda: site.jobs()[job][1] == 1)


@pytest.mark.parametrize(
    "line",
    [
        "launch-safe mpirun -H n1,n2 --",
        pytest.param("launch-safe mpirun -H login,n1 --", marks=MATRIX),
        pytest.param("launch-safe --cpu --mpirun_hostfile hosts --num_machines 2", marks=MATRIX),
        pytest.param("env PATH=$HYDRA_PATH launch-safe mpirun -hosts n1,n2 --", marks=MATRIX),
    ],
    ids=["other-hosts", "own-host", "hostfile", "hydra"],
)
def test_sigterm_to_mpirun_outside_a_batch_job_saves(site, line):
    site.write("hosts", "n1\nn2\n")
    site.env |= {"HYDRA_PATH": site.hydra_path(), "SAVE_TAKES": "2"}
    job = site.start(f"echo $$ >pid; exec {line} $S/loop.py")
    until(lambda: job.text.count("looping") == 2)
    site.run("kill -TERM $(cat pid)")
    # Hydra exits with 0 once it has forwarded a signal.
    assert job.wait(None if "HYDRA" in line else 143).lines("stopped by SIGTERM")
    assert len(site.records()) == 2


@pytest.mark.matrix
def test_a_repeat_of_that_signal_does_not_change_mpiruns_exit_code(site):
    """It may come at any moment, and mpirun removes its handlers before it exits."""
    job = site.start("echo $$ >pid; exec launch-safe mpirun -H n1,n2 -- $S/loop.py")
    until(lambda: job.text.count("looping") == 2)
    site.run("python $S/late_alarm.py $(cat pid)")
    job.wait(143)


def test_sigterm_to_the_task_of_open_mpis_daemon_reaches_its_launcher(site):
    """With proctrack/cgroup, Slurm signals a step's tasks and not their children."""
    line = "exec launch-safe mpirun --prefix 'python $S/stand_in.py' -- 2"
    job = site.submit(f'sbatch --parsable -w n[1-2] --wrap "{line}"')
    (remote,) = (record for record in site.await_records(2) if record["host"] == "n2")
    site.run(f"kill -TERM {remote['env']['SLURM_TASK_PID']}")
    until((site.folder / f"saved-{job}-n2").exists, timeout=30)


@MATRIX
@pytest.mark.parametrize("fault", ["", "dies"], ids=["saves", "dies"])
def test_a_save_that_the_scripts_own_sigterm_handler_asks_for(site, fault):
    job = site.start(f"srun -N2 launch-safe $S/own_handler.py {fault}")
    launcher = site.await_records(2)[1]["parent"]
    site.run(f"kill -TERM {launcher}")
    job.wait(143, timeout=25)
    assert (site.folder / "out/checkpoint-1/launch-safe.json").exists() == (not fault)
