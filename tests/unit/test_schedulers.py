"""What the variables of a scheduler and of mpirun say about a task."""

import time

import pytest

from launch_safe import cluster
from launch_safe.cluster.base import JobInfo, Scheduler
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Starter
from launch_safe.protocol.variables import SUPERVISED

STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "1",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NODELIST": "n[2-3]",
    "SLURM_JOB_NODELIST": "n[1-3]",
}
RESUBMITTED = {
    "SLURM_JOB_ID": "9",
    "SLURM_RESTART_COUNT": "1",
    SUPERVISED: "9 100",
    "_LAUNCH_SAFE_LINK": '9 [[], "5", 2]',
}


def test_step_uses_its_own_hosts():
    found = cluster.detect(STEP)
    assert (found.task, found.tasks, found.hosts) == (1, 2, ("n2", "n3"))


@pytest.mark.parametrize("step", ["4294967290", ""])
def test_batch_and_interactive_shells_are_no_steps(step):
    assert cluster.detect({**STEP, "SLURM_STEP_ID": step}) is None


@pytest.mark.parametrize(
    "mpi",
    [
        {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"},
        {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "I_MPI_INFO_NP": "4"},
        {"MV2_COMM_WORLD_RANK": "3", "MV2_COMM_WORLD_SIZE": "4", "MV2_COMM_WORLD_LOCAL_RANK": "1"},
    ],
)
def test_mpi_wins_over_inherited_slurm(mpi):
    found = cluster.detect(STEP | mpi)
    assert (found.kind, found.task, found.tasks) == ("mpi", 3, 4)


def test_srun_with_pmi_is_still_slurm():
    assert cluster.detect(STEP | {"PMI_RANK": "1", "PMI_SIZE": "2"}).kind == Starter.STEP


def test_open_mpi_host_list():
    env = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "3"}
    found = cluster.detect(env | {"OMPI_MCA_orte_node_regex": "login,gpu[3:9-10,2]@0(4)"})
    assert (found.starter, found.hosts) == ("login", ("gpu009", "gpu010", "gpu002"))


def test_open_mpi_5_names_only_the_host_of_mpirun():
    env = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "3"}
    env["PMIX_NAMESPACE"] = "prterun-gpu-a-01-4321@1"
    assert (cluster.detect(env).starter, cluster.detect(env).hosts) == ("gpu-a-01", ())
    assert cluster.detect(STEP | env).hosts == ("n1", "n2", "n3")


def test_broken_scheduler_variables_are_named():
    with pytest.raises(LaunchError, match="SLURM_PROCID is 'x'"):
        cluster.detect(STEP | {"SLURM_PROCID": "x"})


def test_heterogeneous_allocation_covers_all_components():
    env = {
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_NODELIST_HET_GROUP_0": "n3",
        "SLURM_JOB_NODELIST_HET_GROUP_1": "n[1-2]",
    }
    assert cluster.scheduler(env).allocation().hosts == ("n3", "n1", "n2")


@pytest.mark.parametrize(
    ("more", "ancestors", "is_task"),
    [
        ({}, {5: ["bash"]}, True),
        ({}, {5: ["/bin/bash", "/var/spool/slurmd/job7/slurm_script"]}, False),
        ({"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": "5"}, {6: ["env"], 5: ["-bash", "-i"]}, False),
        ({"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": "5"}, {5: ["bash", "train.sh"]}, True),
        ({"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": "5"}, {6: ["bash"], 5: []}, True),
    ],
)
def test_an_inherited_step_does_not_count(more, ancestors, is_task):
    assert bool(cluster.detect(cluster.corrected_env(STEP | more, ancestors))) == is_task


def test_hydras_proxy_names_the_host_of_mpirun():
    env = {"PMI_RANK": "0", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0"}
    ancestors = {5: ["hydra_pmi_proxy", "--control-port", "login:46137"]}
    assert cluster.detect(cluster.corrected_env(env, ancestors)).starter == "login"


def test_a_resubmitted_job_keeps_the_first_id():
    assert cluster.scheduler(RESUBMITTED).job() == JobInfo("5", "", 3, True, ("5", "9"))


@pytest.mark.parametrize("text", ["", "[]", "{}", '[1, "5", 2]', '[[], "5", "x"]'])
def test_a_damaged_resubmission_is_none(text):
    assert cluster.scheduler(RESUBMITTED | {"_LAUNCH_SAFE_LINK": f"9 {text}"}).job().id == "9"


def test_a_job_that_a_rank_submits_is_no_resubmission():
    assert cluster.scheduler(RESUBMITTED | {"SLURM_JOB_ID": "10"}).job().id == "10"


@pytest.mark.parametrize(("job", "supervised"), [("9", True), ("10", False)])
def test_a_supervisor_serves_only_its_own_job(job, supervised):
    assert cluster.scheduler(RESUBMITTED | {"SLURM_JOB_ID": job}).has_supervisor() == supervised


def test_an_interactive_job_is_no_batch_job():
    assert not cluster.scheduler({"SLURM_JOB_ID": "9", "HOME": "/"}).job().batch


@pytest.mark.parametrize(("left", "counts"), [(None, False), (600, True), (-100, False)])
def test_without_slurms_commands_the_end_comes_from_the_environment(tmp_path, left, counts):
    end = left and int(time.time()) + left
    env = {"PATH": str(tmp_path), "SLURM_JOB_ID": "9", "SLURM_JOB_END_TIME": str(end or "")}
    assert cluster.scheduler(env).end_time() == (end if counts else None)


def test_without_slurms_commands_a_requeue_gives_advice(tmp_path, capfd):
    assert not cluster.scheduler({"PATH": str(tmp_path), "SLURM_JOB_ID": "9"}).requeue(False)
    assert "launch-safe srun --prefix" in capfd.readouterr().err


def test_an_lsf_job_is_known_by_its_id():
    assert cluster.job_aliases({"LSB_JOBID": "77"}) == ["77"]


def test_a_scheduler_needs_only_a_job_id_to_be_found_by_it(monkeypatch):
    class Toy(Scheduler):
        def job_id(self):
            return self.env.get("TOY_JOB_ID")

    monkeypatch.setattr(cluster, "SCHEDULERS", (*cluster.SCHEDULERS, Toy))
    assert isinstance(cluster.scheduler({"TOY_JOB_ID": "77"}), Toy)
    assert cluster.job_aliases({"TOY_JOB_ID": "77"}) == ["77"]
