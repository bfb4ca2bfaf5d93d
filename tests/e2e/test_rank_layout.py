"""One command makes one correct job, however it is started.

unit/test_recorded_tasks.py has more layouts, from environments that this cluster has given.
"""

import pytest
from harness import BIN

MATRIX = pytest.mark.matrix
BLOCK = "n1:0/0 n1:1/0 n2:0/1 n2:1/1"
CYCLIC = "n1:0/0 n2:0/1 n1:1/0 n2:1/1"
PAIR = "n1:0/0 n2:0/1"
JOB = "launch-safe $S/report.py"
FOUR = "launch-safe --num_processes 4 $S/report.py"


@pytest.mark.parametrize(
    ("line", "layout"),
    [
        (f"srun -N2 {FOUR}", BLOCK),
        (f"salloc -N3 srun -N2 -r1 {JOB}", "n2:0/0 n3:0/1"),
        (f"srun -w n3 {JOB} : -N2 {JOB}", "n3:0/0 n1:0/1 n2:0/2"),
        (f"$MPIRUN -H n1:2,n2:2 --map-by node {JOB}", CYCLIC),
        (f"salloc -N2 --ntasks-per-node=2 $MPIRUN {JOB}", BLOCK),
        (f"mpirun.mpich -hosts n2,n1 -n 2 {JOB}", "n2:0/0 n1:0/1"),
        ("salloc -N2 launch-safe --num_machines 2 $S/report.py", PAIR),
        (f"$S/sbatch-wait -N2 --gpus-per-node=2 --wrap '{FOUR}'", BLOCK),
        (f"$S/sbatch-wait -N2 --ntasks-per-node=2 --gpus-per-task=1 --wrap '{FOUR}'", BLOCK),
        (f"$S/sbatch-wait -N2 --gpus=4 --ntasks-per-gpu=1 --wrap '{FOUR}'", BLOCK),
        ("srun -N2 launch-safe --via accelerate --num_processes 4 $S/report.py", BLOCK),
    ],
    ids=[
        *"task-per-node part-of-allocation heterogeneous".split(),
        *"mpirun-by-node mpirun-in-allocation mpich".split(),
        *"salloc batch batch-with-bound-gpus batch-with-tasks-per-gpu via-accelerate".split(),
    ],
)
def test_layout(site, line, layout):
    result = site.run(line)
    assert site.layout() == layout
    assert len(result.lines("guards:")) == (0 if "sbatch" in line else 1)


WIRED = "launch-safe --num_machines 2 --main_process_ip n1 --num_processes 4"


@pytest.mark.parametrize(
    "script",
    [
        f"for i in 0 1; do srun -N1 -n1 -r$i {WIRED} --machine_rank $i $S/report.py & done; wait",
        f"srun -N1 -n1 -r1 {WIRED} --machine_rank 1 $S/report.py & {WIRED} --machine_rank 0 $S/report.py; wait",
        f"{WIRED} --machine_rank $SLURM_PROCID $S/report.py",
    ],
    ids=["loop-of-sruns", "batch-shell-is-machine-0", "srun-forgotten"],
)
def test_machine_rank_flags_in_a_batch_script(site, script):
    site.write("job.sh", f"#!/bin/bash\n{script}\n")
    site.run("$S/sbatch-wait -N2 job.sh")
    assert site.layout() == BLOCK


@pytest.mark.parametrize("wiring", ["--machine_rank {}", "--machine_rank 0 --rdzv_backend c10d"])
def test_flags_without_a_scheduler(site, wiring):
    hosts = ("n1", "n2")
    for job in [
        site.start(f"{WIRED} {wiring.format(i)} $S/report.py", h) for i, h in enumerate(hosts)
    ]:
        job.wait()
    assert site.layout() == BLOCK


def test_batch_script_that_asks_for_one_node_waits_for_nobody(site):
    site.run(f"$S/sbatch-wait -N2 -n2 -o log --wrap '{JOB}'")
    assert len(site.records()) == 1
    assert (
        "has 2 nodes, and this command runs on this host alone" in (site.folder / "log").read_text()
    )


def test_shell_of_srun_pty_starts_its_own_step(site):
    typed = "launch-safe --num_machines 2 $S/report.py; exit"
    site.start(f"(echo '{typed}'; sleep 60) | script -qec 'srun -N2 --pty bash' /dev/null")
    site.await_records(2)
    assert site.layout() == PAIR


@pytest.mark.matrix
def test_job_submitted_by_a_rank_is_a_job_of_its_own(site):
    site.write("next.sh", "#!/bin/sh\nlaunch-safe --num_machines 2 $S/report.py\n")
    site.run("srun -N2 launch-safe --no_python sh -c '[ $RANK = 1 ] || sbatch -N2 next.sh'")
    site.await_records(2)
    assert site.layout() == PAIR


def test_scheduler_overrides_flags_with_one_warning(site):
    result = site.run(f"RANK=5 srun -N2 {WIRED} --machine_rank 0 $S/report.py")
    assert site.layout() == BLOCK
    (warning,) = result.lines("warning")
    assert "--machine_rank 0 on n2 (it is node 1)" in warning
    assert "RANK=5 on n1 (it is 0)" in warning


def test_config_for_one_machine_counts_per_node(site):
    site.write("one.yaml", "distributed_type: MULTI_GPU\nnum_processes: 2\nmachine_rank: 0")
    assert not site.run("srun -N2 launch-safe --config_file one.yaml $S/report.py").lines("warning")
    assert site.layout() == BLOCK


@pytest.mark.parametrize("launcher", ["accelerate launch", "launch-safe"])
def test_count_of_one_keeps_tasks_independent(site, launcher):
    site.run(f"srun -N2 {launcher} --num_processes 1 $S/report.py")
    assert [record["env"].get("WORLD_SIZE") for record in site.records()] == [None, None]


def test_one_machine_flag_keeps_nodes_independent(site):
    result = site.run("srun -N2 launch-safe --num_machines 1 --num_processes 2 $S/report.py")
    assert [record["env"]["WORLD_SIZE"] for record in site.records()] == ["2"] * 4
    assert len(result.lines("a job of its own")) == 1


@pytest.mark.parametrize(
    "line",
    [
        f"salloc -N2 sh -c 'srun --overlap {JOB} a & srun --overlap {JOB} b & wait'",
        f"srun -N2 sh -c '{JOB} a & {JOB} b & wait'",
    ],
    ids=["two-steps", "one-step"],
)
def test_two_launches_on_the_same_nodes_stay_two_jobs(site, line):
    site.run(line)
    jobs = {}
    for record in site.records():
        jobs.setdefault(record["argv"][1], []).append(
            (record["env"]["RANK"], record["env"]["MASTER_PORT"])
        )
    for (first, port), second in jobs.values():
        assert (first, second) == ("0", ("1", port))
    assert len(jobs) == 2


def test_a_bad_plan_is_refused_once_before_any_rank_starts(site):
    result = site.run("srun -N2 launch-safe --num_processes 7 $S/report.py", code=2)
    assert len(result.lines("does not divide over 2 nodes")) == 1
    assert not site.records()


def test_dry_run_shows_the_real_plan(site):
    plan = site.run("srun -N2 -n3 launch-safe --dry-run --json $S/report.py").json()
    assert [rank["host"] for rank in plan["ranks"]] == ["n1", "n1", "n2"]
    assert not site.records()


@pytest.mark.parametrize(
    ("line", "gpus"),
    [
        (f"srun -N2 --gpus-per-node=2 {JOB}", "0101"),
        (f"srun -N1 -n2 --gpus-per-task=1 {JOB}", "01"),
        pytest.param("srun-safe -N1 -n2 --gpus-per-task=1 -- $S/report.py", "01", marks=MATRIX),
        (f"srun -N1 --gpus-per-node=2 env CUDA_VISIBLE_DEVICES=1,0 {JOB}", "10"),
    ],
    ids=["per-node", "per-task", "wrapper", "own-order"],
)
def test_local_rank_picks_the_right_gpu(site, line, gpus):
    assert not site.run(line).lines("idle")
    envs = [record["env"] for record in site.records()]
    assert "".join(e["CUDA_VISIBLE_DEVICES"].split(",")[int(e["LOCAL_RANK"])] for e in envs) == gpus


def test_several_ranks_of_one_mpi_task(site):
    result = site.run(
        f"mpirun.openmpi -H n1,n2 taskset -c 0 {BIN}/launch-safe --num_processes 4 $S/report.py"
    )
    assert site.layout() == BLOCK
    assert not [
        n for r in site.records() for n in r["env"] if n.startswith(("OMPI_COMM_", "PMIX_"))
    ]
    assert result.lines("squeezed onto one core")


@MATRIX
def test_open_mpis_default_binding_gets_a_warning(site):
    result = site.run(f"mpirun.openmpi -H n1:1,n2:1 -np 2 -x PATH {JOB}")
    assert len(result.lines("each rank on n1, n2 is bound to one core")) == 1


# In MPI_Finalize, a rank of MPICH 4.0 stops answering once its own disconnect is done, and a later
# rank then hangs (pmodels/mpich#6596). After the pause, no rank answers before it has asked too.
USES_MPI = """\
import os, time
from mpi4py import MPI
assert MPI.COMM_WORLD.rank == int(os.environ["RANK"])
os.write(1, f"sum {MPI.COMM_WORLD.allreduce(1)}\\n".encode())
time.sleep(1)
"""


@pytest.mark.parametrize(
    "starter",
    [
        "$MPIRUN -H n1,n2 launch-safe",
        "$MPICH -hosts n1,n2 -n 2 launch-safe",
        "launch-safe --cpu --mpirun_hostfile hosts --num_machines 2 --num_processes 2",
    ],
)
def test_one_rank_per_task_leaves_mpi_to_the_script(site, starter):
    site.write("hosts", "n1\nn2\n")
    site.write("job.py", USES_MPI)
    site.add_mpich()
    assert site.run(f"{starter} job.py").lines("sum ") == ["sum 2"] * 2
