"""Under the sbatch and srun wrappers, a job outlives its launchers and its nodes."""

import json
import re
import shlex
import signal
import time

import pytest
from harness import by_hand, shared_job, until

SBATCH = "launch-safe sbatch --parsable -o log"
WAITING = "$S/waiting.py"
matrix = pytest.mark.matrix


class Job:
    """A batch job, or an salloc whose wrapper runs on the login host."""

    def __init__(self, site, line):
        self.site, self.shell, self.id = site, None, None
        site.env["LAUNCH_SAFE_STATE_DIR"] = "state"
        if "sbatch" in line:
            self.id = site.submit(line)
        else:
            self.shell = site.start(line)

    @property
    def log(self):
        path = self.site.folder / "log"
        return self.shell.text if self.shell else path.read_text() if path.exists() else ""

    def ranks(self, attempt, count, timeout=90):
        """Wait until an attempt's ranks have left their records."""

        def found():
            records = self.site.records()
            own = [r for r in records if r["env"]["LAUNCH_SAFE_ATTEMPT"] == str(attempt)]
            return len(own) == count and own

        try:
            return until(found, timeout)
        except AssertionError:
            self.site.run(f"squeue; sinfo; tail {self.site.cluster.root}/log/slurmctld.log")
            pytest.fail(f"attempt {attempt} has not begun:\n{self.log}")

    def kill(self, pid):
        self.site.run(f"kill -KILL {pid}")

    def end(self):
        """Wait for the end, and return the state, the count of requeues and the exit code."""
        try:
            self.site.run("while squeue -h | grep -q .; do sleep 0.2; done", timeout=150)
        finally:
            print(self.log)
        if self.shell:
            return self.shell.wait(None).code
        fields = self.site.run(f"scontrol --oneliner show job {self.id}").text.split()
        shown = dict(field.split("=", 1) for field in fields if "=" in field)
        return shown["JobState"], int(shown["Restarts"]), int(shown["ExitCode"].split(":")[0])

    def report(self):
        (run,) = self.site.run("launch-safe report --json").json()["runs"]
        return run

    def weights(self):
        return json.loads((self.site.folder / "weights.json").read_text())


def hosts(ranks):
    return " ".join(rank["host"] for rank in ranks)


def starting_launcher(site, node):
    find = "pgrep --ns $$ --nslist uts -f '^[^ ]*python[^ ]* -m launch_safe --max'"
    return site.run(f"until {find}; do sleep 0.05; done", host=node).text.split()[0]


def training(site, line, ranks, holds=(5,), folder="out"):
    """Start held.py. Its attempts wait after the steps in `holds`, one after each checkpoint."""
    for attempt, step in enumerate(holds):
        site.write(f"hold-{attempt}", str(step))
    return Job(site, f"{line} $S/held.py {folder} {ranks}")


@shared_job
def unbroken(site):
    site.run(f"{by_hand(2)} $S/held.py out 2'")
    return json.loads((site.folder / "weights.json").read_text())["weights"]


def test_a_killed_lead_uses_a_restart_and_a_spare_takes_a_lost_nodes_place(site):
    job = Job(site, f"{SBATCH} -N3 -- --spare-nodes 1 --max_restarts 1 {WAITING}")
    job.kill(job.ranks(0, 2)[0]["parent"])
    assert hosts(job.ranks(1, 2)) == "n1 n2"
    site.lose("n2")
    assert hosts(job.ranks(2, 2)) == "n1 n3"
    site.write("end-2", "")
    assert job.end() == ("COMPLETED", 0, 0)
    assert "the launcher on n1 is lost; restart 1 of 1" in job.log
    assert "n2 is lost; a new step begins, with n3 in place of n2" in job.log
    assert len({record["env"]["LAUNCH_SAFE_RUN_ID"] for record in site.records()}) == 1
    assert [each["cause"] for each in job.report()["attempts"]] == ["start", "restart", "restart"]
    assert site.run("launch-safe report").lines("bad node") == ["bad node n2: it was lost"]


@matrix
def test_the_training_outlives_the_lead_and_another_launcher(site, unbroken):
    job = training(site, f"{SBATCH} -N2 -- --max_restarts 2", 2, holds=(5, 9))
    job.kill(job.ranks(0, 2)[0]["parent"])
    ranks = job.ranks(1, 2)
    job.kill(ranks[1]["parent"])
    assert job.end() == ("COMPLETED", 0, 0)
    assert (ranks[0]["first"], job.weights()["first"]) == (4, 8)
    assert job.weights()["weights"] == unbroken
    assert "the launcher on n2 is lost; restart 2 of 2" in job.log
    assert job.report()["bad_nodes"] == {}


@matrix
@pytest.mark.parametrize("state", ["state", "$PRIVATE/state"])
def test_the_training_outlives_the_leads_node_and_its_private_disk(site, unbroken, state):
    line = f"salloc -N3 --no-kill launch-safe srun -- --spare-nodes 1 --state-dir {state}"
    job = training(site, line, 2, folder="$PRIVATE/out")
    job.ranks(0, 2)
    site.lose("n1")
    assert job.end() == 0
    assert job.weights() == {"first": 4, "ranks": 2, "weights": unbroken}
    folder = site.folder if state == "state" else site.private("n2")
    site.env["LAUNCH_SAFE_STATE_DIR"] = str(folder / "state")
    assert list(job.report()["bad_nodes"]) == ["n1"]


@matrix
def test_a_zero_training_outlives_a_node_with_its_shard_and_saves_in_the_background(site):
    site.env["ZERO"] = "1"
    site.run(f"{by_hand(2)} $S/held.py whole 2'")
    unbroken = json.loads((site.folder / "weights.json").read_text())["weights"]
    job = training(
        site, f"{SBATCH} -N3 -- --spare-nodes 1 --background-saves on", 2, folder="$PRIVATE/out"
    )
    job.ranks(0, 2)
    until((site.private("n1") / "out/checkpoint-4").exists)
    site.lose("n2")
    assert job.end() == ("COMPLETED", 0, 0)
    assert job.weights() == {"first": 4, "ranks": 2, "weights": unbroken}


@matrix
def test_the_training_shrinks_before_slurm_has_noticed_the_lost_node(site, unbroken):
    job = training(site, f"{SBATCH} -N3 -- --min-nodes 2 --num_processes 3 --num_machines 3", 3)
    job.ranks(0, 3)
    site.lose("n2", noticed=False)
    until((site.folder / "weights.json").exists, 200)
    site.run("scontrol update NodeName=n2 State=DOWN Reason=lost")
    assert job.end() == ("COMPLETED", 0, 0)
    assert "n2 is lost; a new step begins on 2 nodes: n1, n3" in job.log
    assert job.weights() == {"first": 4, "ranks": 2, "weights": pytest.approx(unbroken, abs=1e-5)}


@matrix
@pytest.mark.parametrize(
    ("flags", "node"),
    [
        pytest.param("", "n2", id="a node"),
        pytest.param("", "n1", id="the batch host"),
        pytest.param("--min-nodes 2", "n2", id="too few nodes under --no-kill"),
        pytest.param("--min-nodes 1", "n1", id="the batch host under --no-kill"),
    ],
)
def test_the_training_is_requeued_after_a_lost_node(site, unbroken, flags, node):
    job = training(site, f"{SBATCH} -N2 -- {flags}", 2)
    job.ranks(0, 2)
    site.lose(node)
    assert job.end() == ("COMPLETED", 1, 0)
    assert job.weights() == {"first": 4, "ranks": 2, "weights": unbroken}
    assert job.report()["bad_nodes"] == {node: ["it was lost"]}


@matrix
def test_a_lost_node_is_left_out_of_the_requeue_before_slurm_has_noticed(site):
    job = Job(site, f"{SBATCH} -N2 -- {WAITING}")
    job.ranks(0, 2)
    site.lose("n2", noticed=False)
    until(lambda: "will not run on n2 again" in job.log, 150)
    time.sleep(2)  # Slurm 22.05 drops a job whose node it marks down in the second of its requeue.
    site.cluster.revive("n2")
    assert hosts(job.ranks(1, 2)) == "n1 n3"


@matrix
@pytest.mark.parametrize(
    ("flags", "followed"), [("--no-requeue --", False), ("--no-requeue -- --requeue", True)]
)
def test_a_job_that_cannot_be_requeued_gives_its_nodes_up_with_its_batch_host(
    site, flags, followed
):
    job = Job(site, f"{SBATCH} -N2 {flags} --min-nodes 1 {WAITING}")
    job.ranks(0, 2)
    site.lose("n1")
    site.write("end-1", "")
    until(lambda: "n1, the batch host, is lost" in job.log, 20)
    assert job.end()[0] == "CANCELLED"
    assert hosts(site.records()) == ("n1 n2 n2 n3" if followed else "n1 n2")


@matrix
def test_a_watcher_that_is_cancelled_starts_again(site):
    def watchers():
        return set(site.run("squeue -hs -o '%i %j' | awk '/launch-safe/ {print $1}'").text.split())

    job = Job(site, f"{SBATCH} -N2 -- --min-nodes 1 {WAITING}")
    job.ranks(0, 2)
    (first,) = until(watchers)
    site.run(f"scancel --signal=KILL {first}")
    until(lambda: watchers() - {first})
    time.sleep(5)  # It starts, and reads the wrapper's state.
    site.lose("n1")
    assert hosts(job.ranks(1, 2)) == "n2 n3"


@matrix
def test_without_the_watchers_a_job_outlives_its_batch_host_with_nothing_to_do(site):
    line = f"exec launch-safe srun -- --requeue {WAITING}"
    job = Job(site, f"sbatch --parsable -o log -N2 --no-kill --wrap {shlex.quote(line)}")
    job.ranks(0, 2)
    site.lose("n1")
    with pytest.raises(AssertionError):
        until(lambda: "batch host" in job.log, 20)
    assert site.jobs()[job.id] == ("RUNNING", 0)


@matrix
@pytest.mark.parametrize("rank", [0, 1])
def test_with_no_restart_and_no_requeue_a_killed_launcher_ends_the_job_with_1(site, rank):
    job = Job(site, f"{SBATCH} -N2 --no-requeue -- {WAITING}")
    job.kill(job.ranks(0, 2)[rank]["parent"])
    assert job.end() == ("FAILED", 0, 1)
    assert f"the launcher on n{rank + 1} is lost, and no restart is left" in job.log


@matrix
def test_with_no_restart_left_the_job_is_requeued_until_it_has_saved_nothing_twice(site):
    job = Job(site, f"{SBATCH} -N1 -- {WAITING}")
    for attempt in (0, 1):
        job.kill(job.ranks(attempt, 1)[0]["parent"])
    assert job.end() == ("FAILED", 1, 1)
    assert "not requeued: the last 2 launches saved no new step" in job.log


@matrix
def test_without_the_wrapper_a_killed_launcher_ends_the_job(site):
    line = f"srun -K launch-safe --max_restarts 1 {WAITING}"
    job = Job(site, f"sbatch --parsable -o log -N2 --wrap {shlex.quote(line)}")
    job.kill(job.ranks(0, 2)[1]["parent"])
    assert job.end()[:2] == ("FAILED", 0)


@matrix
def test_ranks_and_launchers_share_the_restarts(site):
    job = Job(site, f"salloc -N2 launch-safe srun -- --max_restarts 2 {WAITING}")
    job.kill(job.ranks(0, 2)[0]["pid"])
    job.kill(job.ranks(1, 2)[1]["parent"])
    job.kill(job.ranks(2, 2)[0]["pid"])
    assert job.end() == 128 + signal.SIGKILL
    assert len(site.records()) == 6


@matrix
def test_a_spare_takes_the_place_of_a_node_whose_ranks_died_twice(site):
    job = Job(site, f"{SBATCH} -N3 --gpus-per-node 1 --spare-nodes 1 -- --max_restarts 2 {WAITING}")
    for attempt in (0, 1):
        site.run(f"kill -SEGV {job.ranks(attempt, 2)[1]['pid']}")
    assert hosts(job.ranks(2, 2)) == "n1 n3"
    assert job.report()["bad_nodes"] == {"n2": ["rank 1 was killed by SIGSEGV"] * 2}


@matrix
def test_a_node_whose_ranks_died_twice_is_left_out_of_a_requeue(site, unbroken):
    job = training(site, f"{SBATCH} -N2 -- --max_restarts 2", 2, holds=(3, 5, 7, 11))
    for attempt in (0, 1):
        job.kill(job.ranks(attempt, 2)[1]["pid"])
    assert hosts(job.ranks(2, 2)) == "n1 n2"
    site.run(f"scancel --batch --signal=USR1 {job.id}")
    until(lambda: "SIGUSR1" in job.log)
    (site.folder / "hold-2").unlink()
    assert hosts(job.ranks(3, 2)) == "n1 n3"
    (site.folder / "hold-3").unlink()
    assert job.end() == ("COMPLETED", 1, 0)
    assert job.weights()["weights"] == unbroken


@matrix
def test_a_cancelled_job_gets_no_new_step(site):
    job = Job(site, f"{SBATCH} -N3 -- --spare-nodes 1 --max_restarts 2 {WAITING}")
    job.ranks(0, 2)
    site.run(f"scancel --signal=KILL {job.id}")
    assert job.end()[:2] == ("CANCELLED", 0)
    assert len(site.records()) == 2


@matrix
def test_tasks_that_are_jobs_of_their_own_get_no_new_step(site):
    job = Job(site, f"{SBATCH} -N2 -- --num_processes 1 --max_restarts 1 {WAITING}")
    job.kill(job.ranks(0, 2)[0]["parent"])
    assert job.end()[:2] == ("FAILED", 0)
    assert len(site.records()) == 2


@matrix
@pytest.mark.parametrize("saves", ["off", "on"])
@pytest.mark.parametrize("fenced", [True, False], ids=["", "without the guard"])
def test_a_node_that_was_cut_off_cannot_commit_over_its_successor(site, fenced, saves):
    line = f"salloc -N2 --no-kill launch-safe srun -- --spare-nodes 1 --background-saves {saves}"
    job, out = training(site, line, 1), site.folder / "out"
    (old,) = job.ranks(0, 1)
    (record,) = site.folder.glob("state/*/events.jsonl")
    (commit,) = until(lambda: re.findall(".*checkpoint-4.*", record.read_text()))
    assert ('"pause"' in commit) == (saves == "on")  # The writer process has committed it.
    site.lose("n1", killed=False)
    assert job.end() == 0
    final = (out / "checkpoint-12/launch-safe.json").read_text()
    if not fenced:
        (out / "_launch-safe-fence").unlink()
    (site.folder / "hold-0").unlink()
    # Slurm's daemons stay frozen, or they would end the old step.
    site.run(f"kill -CONT {old['parent']} $(pgrep -P {old['parent']})")
    until(lambda: not site.alive([old["pid"]]))
    assert [path.name for path in out.glob("checkpoint-*")] == ["checkpoint-12"]
    assert ((out / "checkpoint-12/launch-safe.json").read_text() == final) == fenced


@matrix
@pytest.mark.parametrize("early", [False, True], ids=["", "before the lead has reported"])
def test_a_step_whose_only_node_is_lost_has_not_succeeded(site, early):
    prefix = "--prefix \"sh -c 'touch began; sleep 300'\"" * early
    job = Job(
        site,
        f"salloc -N2 --no-kill launch-safe srun -N1 -w n1 {prefix} -- --max_restarts 1 {WAITING}",
    )
    until((site.folder / "began").exists) if early else job.ranks(0, 1)
    site.lose("n1")
    assert job.end() == 1
    assert "n1 is lost, and no spare node is left; the job has ended" in job.log


@matrix
@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ("--gpus-per-node 2 -c 4 --exclusive", 4),
        ("--ntasks-per-node 2 --gpus-per-task 1 -c 4", 4),
        ("--gres gpu:2 --array 5", 4),
        ("-n 3 -c 8 --export=NONE", 2),
    ],
)
def test_a_new_step_has_the_tasks_and_gpus_of_the_first(site, shape, count):
    def given(ranks):
        names = ("CUDA_VISIBLE_DEVICES", "SLURM_CPUS_PER_TASK", "LOCAL_RANK")
        return [[rank["env"].get(name) for name in names] for rank in ranks]

    job = Job(site, f"{SBATCH} -N3 {shape} -- --spare-nodes 1 {WAITING}")
    before = job.ranks(0, count)
    site.lose("n2")
    after = job.ranks(1, count)
    assert (given(after), after[-1]["host"]) == (given(before), "n3")
    assert "watcher" not in job.log


@matrix
def test_a_launcher_that_is_killed_as_a_new_step_starts_uses_a_restart(site):
    job = Job(site, f"{SBATCH} -N2 -- --max_restarts 2 {WAITING}")
    ranks = job.ranks(0, 2)
    job.kill(ranks[0]["parent"])
    until(lambda: "restart 1 of 2" in job.log)
    job.kill(starting_launcher(site, "n2"))
    assert hosts(job.ranks(2, 2)) == "n1 n2"
    assert "restart 2 of 2" in job.log


@matrix
def test_sigterm_to_a_job_that_is_starting_ends_it(site):
    site.write("late", '#!/bin/sh\n[ "$SLURM_PROCID" = 0 ] || sleep 300\nexec "$@"\n').chmod(0o755)
    job = Job(site, f"{SBATCH} -N2 --prefix ./late -- --max_restarts 2 {WAITING}")
    site.run("until ss -ltn | grep -q :29500; do sleep 0.1; done", host="n1")
    site.run(f"scancel --signal=TERM {job.id}")
    assert job.end() == ("FAILED", 0, 128 + signal.SIGTERM)
    assert "new step" not in job.log


@matrix
def test_a_lead_that_ends_with_an_error_of_its_own_is_not_lost(site):
    words = f"--num_processes 2 --cpu --max_restarts 2 --tee 3 --log_dir /proc {WAITING}"
    job = Job(site, f"{SBATCH} -N1 -- {words}")
    assert job.end() == ("FAILED", 0, 2)
    assert "new step" not in job.log


@matrix
def test_a_new_step_keeps_a_request_to_stop(site):
    job = training(site, f"{SBATCH} -N1 --no-requeue -- --max_restarts 1", 1)
    (rank,) = job.ranks(0, 1)
    site.run(f"scancel --batch --signal=USR1 {job.id}")
    until(lambda: "SIGUSR1" in job.log)
    job.kill(rank["parent"])
    assert job.end() == ("FAILED", 0, 75)


def under_salloc(site):
    wrapper = f"echo $BASHPID >pid; exec launch-safe srun -- --max_restarts 1 {WAITING}"
    line = f"({wrapper}); echo ended $?; sleep 100"
    job = Job(site, f"salloc -N2 bash -c {shlex.quote(line)}")
    return job, job.ranks(0, 2)


@matrix
@pytest.mark.parametrize("name", ["TERM", "KILL"])
def test_a_wrapper_that_is_ended_under_salloc_takes_its_step_along(site, name):
    job, ranks = under_salloc(site)
    site.run(f"kill -{name} $(cat pid)")
    until(lambda: not site.alive([rank["pid"] for rank in ranks]), 30)
    until(lambda: "ended 137" in job.log or "ended 143" in job.log)
    assert len(site.records()) == 2


@matrix
def test_a_single_ctrl_c_under_salloc_leaves_the_restarts_in_place(site):
    job, ranks = under_salloc(site)
    site.run("kill -INT $(cat pid); sleep 3")
    job.kill(ranks[1]["parent"])
    assert hosts(job.ranks(1, 2)) == "n1 n2"
