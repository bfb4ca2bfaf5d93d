"""`launch-safe mpirun` under Open MPI 5. OPEN_MPI_BIN names another release's `bin` folder."""

import os
from pathlib import Path

import pytest
from harness import SITES_BIN, need, until

pytestmark = pytest.mark.sites

PREEMPT = "sbatch -p high -N1 -w n2 -c8 -o /dev/null --wrap true"


@pytest.fixture(autouse=True)
def open_mpi_5(site):
    folder = Path(os.environ.get("OPEN_MPI_BIN", SITES_BIN))
    need((folder / "prted").exists(), "Open MPI 5 is missing: run `make sites`")
    site.env["PATH"] = site.env["PATH"].replace(":", f":{folder}:", 1)
    site.env["SAVE_TAKES"] = "3"  # Open MPI allows a second at most.
    assert "(Open MPI) 5." in site.run("mpirun --version").text
    yield
    site.run("cat log", None)


def submit_loop(site, flags=""):
    site.run("launch-safe template openmpi >job.sbatch")
    job = site.submit(f"sbatch --parsable -o log -w n[1-2] {flags} job.sbatch $S/loop.py")
    log = site.folder / "log"
    until(lambda: log.exists() and log.read_text().count("looping") == 4, timeout=150)
    return job


def assert_saved(site):
    assert len({record["step"] for record in site.await_records(4)}) == 1
    assert site.layout() == "n1:0/0 n1:1/0 n2:0/1 n2:1/1"


def assert_requeued(site, job):
    until(lambda: site.jobs()[job][0] != "RUNNING" or site.jobs()[job][1])
    assert site.jobs()[job][1] == 1
    assert f"requeueing job {job}" in (site.folder / "log").read_text()


def test_a_preempted_job_saves_and_is_requeued(site):
    job = submit_loop(site, "-p low")
    site.run(PREEMPT)
    assert_saved(site)
    assert_requeued(site, job)


def test_sigterm_to_the_steps_task_alone_saves(site):
    """With proctrack/cgroup, Slurm signals a step's tasks and not their children."""
    submit_loop(site)
    task = "grep -z ^SLURM_TASK_PID= /proc/$(pgrep -ox prted)/environ | tr -dc 0-9"
    site.run(f"kill -TERM $({task})", host="n2")
    assert_saved(site)


def test_sigusr1_to_the_step_saves_and_requeues(site):
    job = submit_loop(site)
    site.run(f"scancel --signal=USR1 {job}")
    assert_saved(site)
    assert_requeued(site, job)


def test_sigterm_outside_a_batch_job_saves(site):
    job = site.start("echo $$ >pid; exec launch-safe mpirun -H n1,n2 -- $S/loop.py")
    until(lambda: job.text.count("looping") == 2, timeout=150)
    site.run("kill -TERM $(cat pid)")
    assert job.wait(143).lines("stopped by SIGTERM")
    assert len(site.records()) == 2


def test_nodes_meet_without_a_shared_folder(site):
    private = site.cluster.private
    task = f"env HOME={private} launch-safe --join-timeout 60 --no_python python -c pass"
    site.run(f"$S/sbatch-wait -N2 -o log --wrap 'mpirun -N 1 --wdir {private} {task}'")
    assert "2 ranks on 2 nodes" in (site.folder / "log").read_text()
