"""`launch-safe logs` finds where a real process's output goes, and says where none was kept."""

import io
import os
import subprocess
import sys

import pytest
import records
from harness import BIN, until

from launch_safe.protocol.events import End, Output
from launch_safe.runs.logs import LogCopier

# Stands for a launch: it records what a lead does, and prints a line on each stream.
LAUNCH = """
import os, sys
from launch_safe import cluster
from launch_safe.protocol import events
from launch_safe.runs import identity, output
number = int(sys.argv[1])
given = identity.Invocation(["t.py"], {}, "7", "", number, ["7"])
record = identity.open_run(given, None)
for event in given.plan(record.run, 1, [], []), *output.find(cluster.scheduler({}), None):
    record.write(event)
os.write(1, b"out %d\\n" % number), os.write(2, b"err %d\\n" % number)
record.write(events.End(75, None))
record.flush()
"""


@pytest.fixture
def shell(tmp_path):
    def run(line):
        argv = ["bash", "-c", line]
        return subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, timeout=60)

    (tmp_path / "launch").write_text(f"#!{sys.executable}{LAUNCH}")
    (tmp_path / "launch").chmod(0o755)
    env = {"PATH": f"{BIN}:{os.environ['PATH']}", "LAUNCH_SAFE_STATE_DIR": str(tmp_path / "state")}
    run.env = env
    return run


BOTH = b"out 0\nerr 0\nout 1\nerr 1\n"


@pytest.mark.parametrize(
    ("line", "printed", "said"),
    [
        ("./launch 0 &>log; ./launch 1 &>>log", BOTH, "log, from attempts 0 to 1"),
        ("./launch 0 &>log; mv log log.3; echo other >log.1; ./launch 1 &>log", BOTH, "log.3,"),
        ("./launch 0 |& tee a 9>lock; ./launch 1 |& cat | grep . >'b [1]'", BOTH, "b [1], from"),
        ("./launch 0 >out 2>err; ./launch 1 >>out 2>>err", b"out 0\nout 1\nerr 0\nerr 1\n", "err,"),
        ("./launch 0 &>log; ./launch 1 &>log", b"out 1\nerr 1\n", "attempt 0 of run 7-"),
        ("./launch 0 &>a; rm a; ./launch 1 &>>b", b"out 1\nerr 1\n", "No such file"),
        ("./launch 0 &>a; mv a a.1; echo no module >a", b"out 0\nerr 0\nno module\n", "since"),
        ("./launch 0 &>a; echo other >b; mv b a", b"other\n", "may hold other output"),
        ("./launch 0 &>a; touch -d '1 min' a", b"out 0\nerr 0\n", "after the run's end"),
        ("./launch 0 &>a; printf '\\xff\\r' >>a", b"out 0\nerr 0\n\xff\r", "a, from attempt 0"),
        ("./launch 0 >a 2>/dev/null", b"out 0\n", "a part of the output"),
        ("./launch 0 &>a; rm a; mkfifo a", b"", "cannot read"),
        ("./launch 0 &>/dev/null", b"", "went to /dev/null, and was not kept"),
        ("script -qc './launch 0' /dev/null </dev/null", b"", "went to a terminal"),
        ("./launch 0", b"", "could not follow"),
    ],
)
def test_where_output_goes(shell, line, printed, said):
    assert shell(line).returncode == 0
    result = shell("launch-safe logs 7")
    assert (result.stdout, result.returncode) == (printed, 0 if printed else 1)
    assert said in result.stderr.decode()


def test_a_record_of_an_earlier_release_names_no_file(shell, tmp_path):
    records.write(tmp_path / "state/old", records.entries([(0, records.plan())]))
    result = shell("launch-safe logs")
    assert (result.returncode, b"its record does not name" in result.stderr) == (1, True)


def test_a_reader_may_leave_early(shell):
    shell("./launch 0 &>log; seq 1000000 >>log")
    result = shell("launch-safe logs | head -1")
    assert (result.stdout, b"Error" in result.stderr) == (b"out 0\n", False)


def test_a_file_is_followed_on_though_a_launch_names_it_late(tmp_path):
    (log := tmp_path / "log").touch()
    launch = [(0, records.plan()), (0, Output("file", "n1", str(log), log.stat().st_ino, True))]
    copier = LogCopier(printed := io.BytesIO())
    for text, second in (("1", []), ("12", launch[:1]), ("123", launch)):
        log.write_text(text)
        copier.copy("run", records.entries(launch, second), is_starting=True)
    assert printed.getvalue() == b"123"


def test_following_prints_each_byte_once_across_a_rename(shell, tmp_path):
    log, seen, folder = tmp_path / "log", tmp_path / "seen", tmp_path / "state/run"

    def launch(text):
        log.write_text(text)
        return [(0, records.plan()), (0, Output("file", "n1", str(log), log.stat().st_ino, False))]

    first = launch("one\n")
    records.write(folder, records.entries(first))
    (folder / "question").touch()  # So the job is waited for.
    with seen.open("w") as file:
        argv = ["launch-safe", "logs", "-f"]
        process = subprocess.Popen(argv, stdout=file, cwd=tmp_path, env=shell.env)
    until(lambda: seen.read_text() == "one\n")
    shell("mv log log.1; echo two >>log.1")
    records.write(folder, records.entries(first, [*launch("three\n"), (1, End(0, None))]))
    (folder / "question").unlink()
    assert (process.wait(60), seen.read_text()) == (0, "one\ntwo\nthree\n")
