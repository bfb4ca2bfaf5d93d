"""What newer or busier Slurm controllers answer, given by a stand-in for scontrol and sbatch."""

import os
import subprocess
import sys

import pytest
from harness import until

from launch_safe.cluster.slurm import Slurm, job, requeue
from launch_safe.util import procfs

# The lines that we read, as Slurm 25.11 prints them.
RECORD = """\
JobId=7 JobName=a Requeue=0
   JobState={state} Reason=None Dependency=(null)
   Requeue={requeue} Restarts=0 BatchFlag=1 Reboot=0 ExitCode=0:0
   RunTime=00:00:01 TimeLimit=UNLIMITED TimeMin=N/A
   StartTime=1700000000 EndTime=Unknown Deadline=N/A
   Partition=gpu AllocNode:Sid=login:1
   Command={folder}/job.sh
   SubmitLine=sbatch job.sh Partition=train ArrayTaskId=3 PreemptTime=1 'two lines
JobId=7 JobState=FAILED
   WorkDir=/nowhere'
   WorkDir={folder}
   Extra=x Restarts=9
   StdErr=
   StdIn=/dev/null
   StdOut={folder}/my log

"""
# A file `show` or `requeue` holds one error a line, for the next calls of that command.
SCONTROL = """\
#!/bin/sh
cd "$(dirname "$0")"
echo "$1" >>calls
if [ -s "$1" ]; then
    [ "$1" = requeue ] && [ -e carried-out ] && mv carried-out record
    head -n1 "$1" >&2; sed -i 1d "$1"; exit 1
fi
[ "$1" = write ] && exec cat script
[ "$1" = requeue ] || cat record
"""
TIMED_OUT = "Socket timed out on send/recv operation\n"


class Controller:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"PATH": f"{folder}:/usr/bin:/bin", "SLURM_JOB_ID": "7", "SLURM_OPEN_MODE": "a"}
        self.env |= {"_LAUNCH_SAFE_LINK": '7 [[], "", 0]', "SLURM_CONF": os.devnull}
        self.write("scontrol", SCONTROL).chmod(0o755)
        self.write(
            "sbatch",
            f'#!/bin/sh\nprintf "%s\\n" "$@" >{folder}/submitted; cat >{folder}/next; echo 8',
        )
        (folder / "sbatch").chmod(0o755)
        self.write("script", "#!/bin/sh\n")
        self.set_job()

    def write(self, name, text):
        (self.folder / name).write_text(text)
        return self.folder / name

    def set_job(self, name="record", state="RUNNING", requeue=1):
        self.write(name, RECORD.format(folder=self.folder, state=state, requeue=requeue))

    @property
    def requeues(self):
        return (self.folder / "calls").read_text().split().count("requeue")

    @property
    def submitted(self):
        path = self.folder / "submitted"
        return path.read_text().splitlines() if path.exists() else None


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_RETRY_PAUSE", 0.01)
    return Controller(tmp_path)


def test_the_users_words_are_no_fields(slurm):
    fields = job.Job(slurm.env)
    expected = {"Partition": "gpu", "JobState": "RUNNING", "Restarts": "0", "Requeue": "1"}
    assert (expected | {"WorkDir": str(slurm.folder)}).items() <= fields.items()
    assert not {"ArrayTaskId", "PreemptTime"} & fields.keys()


def test_a_resubmitted_job_without_an_error_file_keeps_one_log(slurm):
    slurm.set_job(requeue=0)
    assert Slurm(slurm.env).requeue(False)
    assert {f"--{flag}={slurm.folder}/my log" for flag in ("output", "error")} <= {*slurm.submitted}


def test_a_script_from_the_first_release_is_resubmitted_with_its_count(slurm):
    line = """export _LAUNCH_SAFE_LINK="$SLURM_JOB_ID "'[["-N2"], "{}", {}]'"""
    slurm.env["_LAUNCH_SAFE_LINK"] = '7 [["-N2"], "", 0]'
    slurm.write("script", line.format("", 0))
    slurm.set_job(requeue=0)
    assert Slurm(slurm.env).requeue(False)
    assert (slurm.folder / "next").read_text() == line.format("7", 1)


def test_a_busy_controller_is_asked_again(slurm):
    slurm.write("show", "Unable to contact slurm controller (connect failure)\n" + TIMED_OUT)
    slurm.write("requeue", "Rate limit exceeded, please retry momentarily\n")
    assert Slurm(slurm.env).requeue(False)
    assert (slurm.requeues, slurm.submitted) == (2, None)


@pytest.mark.parametrize(("state", "requeued"), [("PENDING", True), ("CANCELLED", False)])
def test_the_job_is_looked_at_before_a_requeue_is_repeated(slurm, state, requeued):
    slurm.write("requeue", TIMED_OUT)
    slurm.set_job("carried-out", state)
    assert Slurm(slurm.env).requeue(False) == requeued
    assert (slurm.requeues, slurm.submitted) == (1, None)


def test_no_job_follows_one_whose_requeue_may_yet_happen(slurm, capfd):
    slurm.write("requeue", TIMED_OUT * 999)
    assert not Slurm(slurm.env).requeue(False, timeout=0.2)
    assert slurm.submitted is None
    assert "may not be requeued" in capfd.readouterr().err


def test_a_refused_requeue_is_not_repeated(slurm):
    slurm.write("requeue", "Requested operation is presently disabled\n")
    assert Slurm(slurm.env).requeue(False)
    assert slurm.requeues == 1
    assert "--dependency=afterany:7" in slurm.submitted


def test_the_start_of_a_job_waits_for_no_controller(slurm):
    slurm.write("show", TIMED_OUT * 2)
    Slurm(slurm.env).launcher_env()
    assert (slurm.folder / "show").read_text() == TIMED_OUT


@pytest.mark.parametrize(("code", "exits", "requeues"), [(76, 75, 1), (3, 1, 0)])
def test_a_requeue_after_an_out_of_memory_kill(slurm, code, exits, requeues):
    """srun then exits with 1, whatever its tasks exit with."""
    launcher = "import os; from launch_safe.cluster import scheduler"
    srun = f"#!/bin/sh\n{sys.executable} -c '{launcher}; scheduler(os.environ).request_requeue({code})'\nexit 1\n"
    slurm.write("srun", srun).chmod(0o755)
    argv = [sys.executable, "-m", "launch_safe", "srun", "--", __file__]
    done = subprocess.run(argv, env=slurm.env, stdin=subprocess.DEVNULL)
    assert (done.returncode, slurm.requeues) == (exits, requeues)


def test_the_log_of_open_mpi_5s_mpirun_is_kept(slurm):
    """It runs as prterun."""
    number = str(10**9 + os.getpid())
    (slurm.folder / "prterun").symlink_to("/bin/cat")
    with (slurm.folder / "out").open("w") as log:
        mpirun = subprocess.Popen(
            slurm.folder / "prterun",
            env={"SLURM_JOB_ID": number},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
        )
    with mpirun:
        until(lambda: procfs.having("SLURM_JOB_ID", number))
        fields = job.Job(slurm.env)
        fields["JobId"] = number
        assert requeue.rename_logs(fields) == {log.name: f"{log.name}.1"}


def test_a_node_that_was_cut_off_does_not_requeue_its_successor(slurm):
    record = slurm.folder / "record"
    record.write_text(record.read_text().replace("Restarts=0", "Restarts=1"))
    assert Slurm(slurm.env).requeue(False)
    assert slurm.requeues == 0


@pytest.mark.parametrize(
    ("other", "excluded"),
    [
        ("n3 alloc 8 gpu:8(S:1) (null)", True),
        ("n3 idle 8 gpu:4 (null)", False),
        ("n3 drain 8 gpu:8 (null)", False),
        ("n3 idle* 8 gpu:8 (null)", False),
    ],
)
def test_a_bad_node_is_left_out_only_if_another_can_replace_it(slurm, other, excluded):
    listing = f"n1 alloc 8 gpu:8(S:0) (null)\nn2 alloc 8 gpu:8(S:0) (null)\n{other}"
    slurm.write("sinfo", f"#!/bin/sh\necho '{listing}'").chmod(0o755)
    slurm.set_job(requeue=0)
    assert Slurm(slurm.env | {"SLURM_JOB_NODELIST": "n[1-2]"}).requeue(False, avoid=["n2"])
    assert ("--exclude=n2" in slurm.submitted) == excluded
