"""The job's report names each planted failure: its rank, its node and its cause."""

import re
from pathlib import Path

import pytest
from harness import in_matrix, shared_job
from logs import attempts
from runs import json_lines

FAULTS = "$S/faults.py"


@shared_job(params=["srun -N2 --kill-on-bad-exit", in_matrix("$MPIRUN -H n1,n2")])
def raised(site, starter):
    """The job's log, and its event file."""
    result = site.run(f"{starter} launch-safe --num_processes 4 {FAULTS} exception", code=1)
    (run,) = site.run("launch-safe report --json").json()["runs"]
    return result.text, Path(run["events"])


def test_only_the_first_traceback_is_printed(raised):
    log, _ = raised
    assert log.count("Traceback") == log.count("ValueError: planted with") == 1
    assert "Connection" not in log


def test_the_report_ends_the_log(raised):
    log, _ = raised
    assert re.search(
        r"rank 3 \(n2\) failed first:\nTraceback(?s:.*)in exception\n(?s:.*)"
        r"ranks? [0-2, ]+ then lost the connection to it\n"
        r"launch-safe: rank 3 \(n2\) failed with exit code 1; the job has ended\n",
        log,
    )


def test_the_event_file_has_the_exceptions_type_and_not_its_text(raised):
    _, events = raised
    (failure,) = (event for event in json_lines(events) if event["event"] == "failure")
    assert (failure["rank"], failure["host"], failure["type"]) == (3, "n2", "ValueError")
    assert "secret" not in events.read_text()


@pytest.mark.matrix
def test_without_the_guard_each_rank_prints_its_own(local):
    line = f"launch-safe --no-guard progress --num_processes 2 {FAULTS} exception"
    assert local.run(line, code=1).text.count("Traceback") == 2


@shared_job
def deaths(site):
    """The log of each attempt, by its fault."""
    faults = "segfault kill leave stuck_exit"
    logs = attempts(site.run(f"srun -N2 launch-safe --max_restarts 3 {FAULTS} {faults}", code=1))
    assert len(logs) == 4
    return dict(zip(faults.split(), logs))


def test_a_segfault_is_reported_with_its_stack(deaths):
    assert re.search(r"in segfault\n(?s:.*)rank 1 \(n2\) was killed by SIGSEGV", deaths["segfault"])


def test_a_killed_rank_is_named(deaths):
    assert "rank 1 (n2) was killed by SIGKILL" in deaths["kill"]
    assert "likely causes: `kill -9` by a person" in deaths["kill"]
    assert "likely causes" not in deaths["segfault"]


def test_a_rank_that_exits_early_is_named(deaths):
    assert "the cause: rank 1 (n2) exited with 0 before a collective" in deaths["leave"]


def test_an_exception_is_reported_although_a_thread_keeps_its_rank_alive(deaths):
    assert "rank 1 (n2) failed first" in deaths["stuck_exit"]
    assert "KeyError: 'stuck'" in deaths["stuck_exit"]


@pytest.mark.matrix
def test_a_restart_does_not_wait_for_the_exit_of_a_rank_that_has_lost_its_peer(local):
    patient = "from launch_safe.launcher import supervisor as s; s._TERM_AFTER = 600; s._KILL_AFTER = 605; s._EXIT_TIMEOUT = 600"
    local.write("patient.py", f"{patient}\nfrom launch_safe.cli import main; exit(main())")
    line = f"SLOW_EXIT=1 python patient.py --num_processes 2 --max_restarts 1 {FAULTS} kill kill"
    result = local.run(line, code=137, timeout=90)
    assert len(result.lines("rank 0 then lost the connection")) == 2


def test_the_out_of_memory_killer_is_named(memory_cgroup, local):
    group = memory_cgroup
    line = f"echo $$ > {group}/tasks; CGROUP={group} launch-safe --num_processes 2 {FAULTS} oom"
    result = local.run(line, code=137)
    assert result.lines("was killed by the out-of-memory killer")
    assert result.lines("likely causes: each data loader worker")
    (used,) = re.findall(r"rank 1 .* last used ([\d.]+) MB .* limit on \S+ is 1.1 GB", result.text)
    (path,) = local.folder.rglob("events.jsonl")
    (failure,) = (event for event in json_lines(path) if event["event"] == "failure")
    assert (failure["memory"] > 4e8, failure["memory_limit"]) == (True, 2**30)
    assert float(used) == pytest.approx(failure["memory"] / 1e6, abs=0.1)
