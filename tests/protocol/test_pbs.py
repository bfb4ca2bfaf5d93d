"""PBS, with a stand-in for qstat that prints in the format of OpenPBS or of Torque."""

import time

import pytest

from launch_safe import cluster
from launch_safe.cluster import pbs
from launch_safe.runs import identity, state_folder

HOUR = 3600
# A long value goes on in the next line, after a tab.
OPEN_PBS = """\
Job Id: {id}
    Job_Name = train
    Job_Owner = ada@login
    resources_used.cput = 00:00:09
    resources_used.walltime = {used}
    job_state = {state}
    queue = workq
    server = head
    ctime = Tue Mar  3 09:30:00 2026
    Rerunable = True
    Resource_List.select = 2:ncpus=8:ngpus=2:mpiprocs=1
    Resource_List.soft_walltime = 00:30:00
    Resource_List.walltime = {limit}
    stime = {start}
    Variable_List = PBS_O_HOME=/home/ada,PBS_O_WORKDIR=/home/ada/work,NOTE=my
\t    run_count = 9,PBS_O_QUEUE=workq
    run_count = {runs}
    project = _pbs_project_default

"""
TORQUE = """\
Job Id: {id}
    Job_Name = train
    resources_used.walltime = {used}
    job_state = {state}
    Rerunable = True
    Resource_List.nodes = 2:ppn=8
    Resource_List.walltime = {limit}
    start_time = {start}
    Walltime.Remaining = 3000
    start_count = {runs}
    fault_tolerant = False

"""
QSTAT = """\
#!/bin/sh
cd "$(dirname "$0")"
echo "$@" >>calls
[ -e slow ] && exec sleep 30
[ -e record ] || { echo "qstat: Unknown Job Id $2" >&2; exit 153; }
cat record
"""


class Server:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"PATH": f"{folder}:/usr/bin:/bin", "PBS_ENVIRONMENT": "PBS_BATCH"}
        (folder / "qstat").write_text(QSTAT)
        (folder / "qstat").chmod(0o755)
        self.run()

    def run(self, id="12.head-1.site", runs=1, form=OPEN_PBS, ago=0, used=0, **more):
        """Start the job. It began `ago` seconds ago, and PBS has counted `used` of them."""
        self.env |= {"PBS_JOBID": id, "PBS_JOBCOOKIE": f"{runs:032X}", "PBS_NODENUM": "0"}
        values = {"id": id, "runs": runs, "state": "R", "limit": "100:00:00"}
        values["start"] = time.ctime(time.time() - ago)
        values["used"] = time.strftime("%H:%M:%S", time.gmtime(used))
        (self.folder / "record").write_text(form.format(**values | more))

    @property
    def scheduler(self):
        return cluster.scheduler(self.env)

    def launch(self, line="train.py", **more):
        """Open a run as the lead does."""
        env = self.env | more
        scheduler, script = cluster.scheduler(env), line.split()
        launch = identity.Invocation(script, env, aliases=cluster.job_aliases(env))
        if job := scheduler.job():
            place = f"{job.cluster} {cluster.task_number(env)}"
            launch = identity.Invocation(
                script, env, job.id, place, job.requeues, job.aliases, scheduler.start_time
            )
        record = identity.open_run(launch, str(self.folder / "state"))
        record.write(launch.plan(record.run, 1, [], []))
        record.flush()
        return record

    def find(self, name):
        return [folder.name for folder in state_folder.find(name, str(self.folder / "state"))]


@pytest.fixture
def server(tmp_path):
    return Server(tmp_path)


@pytest.mark.parametrize(
    ("env", "job"),
    [
        ({"PBS_JOBID": "12.head-1.site"}, "12"),
        ({"PBS_JOBID": "12[0].head"}, "12_0"),
        ({"PBS_JOBID": "12", "PBS_JOBCOOKIE": "AB"}, "12"),
        ({"PBS_JOBID": "12"}, None),
        ({"PBS_JOBID": "../12.head"}, None),
        ({"PBS_JOBID": ""}, None),
    ],
)
def test_the_job_id(env, job):
    assert cluster.scheduler(env).job_id() == job


def test_an_id_of_another_form_is_still_an_alias():
    assert "0:12.other" in cluster.job_aliases({"PBS_JOBID": "0:12.other"})


def test_slurm_wins_over_the_variables_that_it_imitates(server):
    assert cluster.scheduler(server.env | {"SLURM_JOB_ID": "12"}).name == "Slurm"


@pytest.mark.parametrize("form", [OPEN_PBS, TORQUE], ids=["openpbs", "torque"])
@pytest.mark.parametrize(("runs", "requeues"), [(0, 0), (1, 0), (3, 2)])
def test_the_count_of_reruns(server, form, runs, requeues):
    server.run(runs=runs, form=form)
    assert server.scheduler.job().requeues == requeues


def test_qstat_is_asked_for_this_task_of_an_array(server):
    server.run("12[3].head")
    server.scheduler.job()
    assert (server.folder / "calls").read_text() == "-f 12[3].head\n"


@pytest.mark.parametrize("form", [OPEN_PBS, TORQUE], ids=["openpbs", "torque"])
@pytest.mark.parametrize(
    ("job", "spent"),
    [
        pytest.param({"ago": 600, "used": 480}, 600, id="usage-lags"),
        pytest.param({"ago": 5 * HOUR, "used": HOUR}, HOUR + 300, id="was-suspended"),
        pytest.param({"ago": -HOUR, "used": 600}, 600, id="other-time-zone"),
        pytest.param({"start": "soon", "used": 600}, 600, id="unreadable-start"),
    ],
)
def test_the_deadline(server, form, job, spent):
    server.run(form=form, **job)
    assert server.scheduler.end_time() - time.time() == pytest.approx(100 * HOUR - spent, abs=20)


def test_the_deadline_before_any_usage_is_known(server):
    server.run(form=OPEN_PBS.replace("    resources_used.walltime = {used}\n", ""), ago=60)
    assert server.scheduler.end_time() - time.time() == pytest.approx(100 * HOUR - 60, abs=20)


def test_a_job_without_a_walltime_has_no_deadline(server):
    server.run(form=OPEN_PBS.replace("    Resource_List.walltime = {limit}\n", ""))
    assert server.scheduler.end_time() is None


@pytest.mark.parametrize("fault", ["missing", "slow", "unknown job", "ended", "other output"])
def test_without_an_answer_nothing_is_known(server, fault, monkeypatch, capfd):
    if fault == "missing":
        server.env["PATH"] = str(server.folder / "nothing")
    elif fault == "slow":
        monkeypatch.setattr(pbs, "_TIMEOUT", 0.1)
        (server.folder / "slow").touch()
    elif fault == "unknown job":
        (server.folder / "record").unlink()
    else:
        server.run(state="C", form=TORQUE if fault == "ended" else "Please log in.")
    scheduler = server.scheduler
    assert (scheduler.job(), scheduler.start_time(), scheduler.end_time()) == (None, None, None)
    assert capfd.readouterr().err == ""


def test_an_interactive_job_starts_without_qstat(server):
    server.env["PBS_ENVIRONMENT"] = "PBS_INTERACTIVE"
    assert server.scheduler.job() is None
    assert not (server.folder / "calls").exists()


def test_a_job_cannot_requeue_itself(server):
    assert not server.scheduler.can_requeue()
    assert not server.scheduler.job().batch


@pytest.mark.parametrize("id", ["12.head-1.site", "12[3].head"])
def test_a_rerun_takes_up_the_same_run(server, id):
    server.run(id)
    first = server.launch()
    server.run(id, runs=2)
    again = server.launch()
    assert (again.run, again.attempt) == (first.run, 1)


def test_each_task_of_an_array_has_its_own_run(server):
    server.run("12[3].head")
    first = server.launch()
    server.run("12[4].head", runs=2)
    assert server.launch().run != first.run


@pytest.mark.parametrize("second", ["train.py", "train.py --lr 2"])
def test_two_launches_of_one_job_keep_their_runs(server, second):
    runs = [server.launch().run, server.launch(second).run]
    server.run(runs=2)
    assert [server.launch().run, server.launch(second).run] == runs
    assert runs[0] != runs[1]


@pytest.mark.parametrize(
    "name", ["OMPI_COMM_WORLD_RANK", "PALS_RANKID", "PBS_VNODENUM", "PBS_NODENUM"]
)
def test_tasks_that_are_jobs_of_their_own_keep_their_runs_in_any_order(server, name):
    runs = {task: server.launch(**{name: task}).run for task in "01"}
    server.run(runs=2)
    assert {task: server.launch(**{name: task}).run for task in "10"} == runs


def test_launches_that_differ_only_in_a_variable_keep_their_runs(server):
    runs = {seed: server.launch(SEED=seed).run for seed in "12"}
    server.run(runs=2)
    assert server.launch(SEED="2").run == runs["2"]


def test_a_rerun_without_an_answer_leaves_the_earlier_run_alone(server):
    first = server.launch()
    (server.folder / "record").unlink()
    assert server.launch().run != first.run
    server.run(runs=3)
    assert server.launch().run == first.run


@pytest.mark.parametrize("answers", [True, False])
@pytest.mark.parametrize("name", ["12[].head", "12[3].head", "12[]", "12[3]", "12_3"])
def test_a_run_is_found_by_the_id_that_qsub_printed(server, name, answers):
    server.run("12[3].head", state="R" if answers else "C")
    run = server.launch().run
    assert server.find(name) == [run]
