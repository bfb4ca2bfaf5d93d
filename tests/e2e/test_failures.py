"""Each planted fault is named by the job's report, and a healthy job raises no alarm."""

import json
import os
import re
import time
from pathlib import Path

import pytest
from harness import need, until

FAULTS = "$S/faults.py"


def attempts(result):
    """The log, cut after each attempt's last line."""
    return re.findall(r"(?s).*?(?:; restart \d+ of \d+|; the job has ended)\n", result.text)


@pytest.mark.parametrize("starter", ["srun -N2 --kill-on-bad-exit", "$MPIRUN -H n1,n2"])
def test_one_traceback_ends_the_log(site, starter):
    result = site.run(f"{starter} launch-safe --num_processes 4 {FAULTS} exception", code=1)
    assert result.text.count("Traceback") == result.text.count("ValueError: planted with") == 1
    assert "Connection" not in result.text
    assert re.search(
        r"rank 3 \(n2\) failed first:\nTraceback(?s:.*)in exception\n(?s:.*)"
        r"ranks? [0-2, ]+ then lost the connection to it\n"
        r"launch-safe: rank 3 \(n2\) failed with exit code 1; the job has ended\n",
        result.text,
    )
    (run,) = site.run("launch-safe report --json").json()["runs"]
    text = Path(run["events"]).read_text()
    (failure,) = (e for e in map(json.loads, text.splitlines()) if e["event"] == "failure")
    assert (failure["rank"], failure["host"], failure["type"]) == (3, "n2", "ValueError")
    assert "secret" not in text


def test_without_the_guard_each_rank_prints_its_own(local):
    line = f"launch-safe --no-guard progress --num_processes 2 {FAULTS} exception"
    assert local.run(line, code=1).text.count("Traceback") == 2


def test_deaths_without_a_traceback(site):
    line = f"srun -N2 launch-safe --max_restarts 3 {FAULTS} segfault kill leave stuck_exit"
    segfault, kill, leave, stuck = attempts(site.run(line, code=1))
    assert re.search(r"in segfault\n(?s:.*)rank 1 \(n2\) was killed by SIGSEGV", segfault)
    assert "rank 1 (n2) was killed by SIGKILL" in kill
    assert "the cause: rank 1 (n2) exited with 0 before a collective" in leave
    assert "rank 1 (n2) failed first" in stuck
    assert "KeyError: 'stuck'" in stuck


def test_out_of_memory_killer(local):
    own = re.search(r"(?m):memory:(.*)$", Path("/proc/self/cgroup").read_text())
    need(own and os.geteuid() == 0, "this test needs root and cgroup v1's memory controller")
    group = Path(f"/sys/fs/cgroup/memory{own[1]}", f"launch-safe-{os.getpid()}")
    group.mkdir()
    try:
        line = f"echo $$ > {group}/tasks; CGROUP={group} launch-safe --num_processes 2 {FAULTS} oom"
        assert local.run(line, code=137).lines("was killed by the out-of-memory killer")
    finally:
        until(lambda: not (group / "tasks").read_text())
        group.rmdir()


def test_hangs_are_named_and_restarted(site):
    flags = "--num_processes 4 --hang-timeout 3 --max_restarts 4"
    result = site.run(f"srun -N2 launch-safe {flags} {FAULTS} loader skip hold_gil stop alone")
    waiters = "ranks 0, 1, 2 (n1, n2) wait in `all_reduce`"
    odd = ("is in `load_batch`", "waits in `recv`", "is in `hold_gil`", "is a stopped process")
    reports = attempts(result)
    assert len(reports) == len(result.lines("no progress")) == len(odd)
    for report, doing in zip(reports, odd):
        last = report.splitlines()[-1]
        assert f"s: rank 3 (n2) {doing}" in last
        assert waiters in last
        assert 'faults.py", line' in report


def test_node_cut_from_the_network(site):
    site.change("n2", "true", "ip link set eth0 up")
    job = site.start(f"srun -N2 launch-safe --hang-warning 12 {FAULTS} cut")
    until(lambda: "rank 1 (n2) is on a node that is silent; rank 0 (n1) waits" in job.text)
    assert "n2 has fallen silent" in job.text
    site.run("ip link set eth0 up", host="n2")  # By default a hang is only reported.
    job.wait()


@pytest.mark.matrix
def test_long_phases_are_no_hang_and_a_repeated_failure_ends_the_job(local):
    flags = "--num_processes 2 --hang-timeout 2 --max_restarts 5"
    result = local.run(f"launch-safe {flags} $S/slow_trainer.py 4.5", code=1)
    assert not result.lines("no progress")
    for phase in ("in main_process_first", "evaluating", "saving", "replaying batches"):
        assert result.lines(f"still {phase} after")
    assert result.lines("first ended at") == ["first ended at 3"] * 2
    assert result.lines("resuming from second/checkpoint-3")
    assert result.lines("after step 4; it failed at the same step before")
    assert len(result.lines("; restart ")) == 1


def test_status_of_a_running_job(site):
    job = site.run(f"launch-safe sbatch --parsable -N2 -o log -- {FAULTS} slow").text.strip()

    def status():
        result = site.run(f"launch-safe status --json {job}", None)
        return not result.code and result.json()["runs"][0]["slowest"] == 1

    until(lambda: time.sleep(1) or status(), timeout=40)
    result = site.run(f"launch-safe status --stacks {job}")
    assert result.lines("slowest: rank 1 (n2)")
    assert re.search(r"(?m)^ +0 +n1 +- +running$", result.text)
    assert 'faults.py", line' in result.text
    site.run(f"scancel {job}")
    until(lambda: not site.run("squeue --noheader").text)
    assert site.run(f"launch-safe status {job}", code=1).lines("received SIGTERM")


def test_state_folder_that_cannot_be_written(local):
    result = local.run("launch-safe --state-dir /proc/none $S/report.py")
    assert result.lines("this run is not recorded")
