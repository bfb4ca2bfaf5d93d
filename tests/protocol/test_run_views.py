"""What `status`, `status --watch` and `runs` print of records, and of a job that answers."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import records
from harness import BIN, until
from records import entries, plan, train

from launch_safe.cli import runs
from launch_safe.protocol.attempt import JobStatus, StatusRow, TrainingStatus
from launch_safe.protocol.events import End, Progress
from launch_safe.runs import state_folder, status_channel
from launch_safe.util.paths import is_script
from launch_safe.util.threads import repeat

TRAINS = [(0, plan()), (1, train(0)), (2, Progress(1, 100, 2.5))]
NOW = TrainingStatus(250, 1000, 1.25, False, 2.0, 375, 100, 2, 100)


class Job:
    def __init__(self, folder):
        self.folder, self.training, self.ranks = folder, NOW, 1
        records.write(folder, entries(TRAINS))
        self._server = status_channel.StatusServer(folder, self._describe)
        self.thread = repeat("test.status", self._server.serve, 0.01)

    def _describe(self, _):
        rows = (StatusRow(n, "n1", "running", "training", 250) for n in range(self.ranks))
        return JobStatus(tuple(rows), training=self.training)

    def end(self, code):
        records.write(self.folder, entries([*TRAINS, (3, End(code, 1000, 0.5))]))
        self._server.close()


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCH_SAFE_STATE_DIR", str(tmp_path))
    yield (made := Job(tmp_path / "7-run"))
    made.thread.stop()


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({}, "step 250 of 1000 (25%), loss 1.25, 2.00 steps/s\n"),
        ({}, "0:06:15 to finish, 0:01:40 to the limit: 2 requeues needed\n"),
        ({"requeues_left": 1}, "2 requeues needed, but only 1 allowed\n"),
        ({"requeues_left": 0}, "needed, but this job will not be requeued\n"),
        ({"requeues_needed": 0}, "the limit: no requeue needed\n"),
        ({"loss": None}, "loss 2.5,"),  # as the record has it from before a resume
        ({"loss": None, "diverged": True}, "loss NaN or infinite,"),
        ({"steps": None}, "step 250, loss"),
    ],
)
def test_status(job, capsys, changes, text):
    job.training = replace(NOW, **changes)
    assert runs.run_status([]) == 0
    assert text in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "code"), [([], 0), (["--json"], 1)])
def test_a_watch_in_a_pipe_prints_plain_lines_until_the_end(job, flags, code):
    argv = [BIN / "launch-safe", "status", "--watch", *flags]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        lines = [process.stdout.readline()]
        job.end(code)
        lines += process.stdout.readlines()
    if flags:
        found = [json.loads(line)["runs"][0] for line in lines]
        assert [(r["running"], r["training"]["step"]) for r in found] == [
            (True, 250),
            (False, 1000),
        ]
    else:
        assert [line[9:].split("; ")[:2] for line in lines] == [
            ["run 7-run, attempt 0: 1 rank", "step 250 of 1000 (25%), loss 1.25, 2.00 steps/s"],
            ["run 7-run, attempt 0: finished", "step 1000 of 1000 (100%), loss 0.5\n"],
        ]
    assert process.returncode == code


def test_a_watch_on_a_terminal_redraws_what_fits(job, tmp_path):
    job.ranks, screen = 60, tmp_path / "screen"
    argv = ["script", "-qefc", f"stty rows 20 cols 50; {BIN}/launch-safe status --watch", screen]
    env = {k: v for k, v in os.environ.items() if k not in ("LINES", "COLUMNS")} | {"TERM": "xterm"}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=env) as watch:
        until(lambda: screen.exists() and "as of" in screen.read_text())
        job.end(0)
        assert watch.wait(60) == 0
    _, first, *_, last = screen.read_text().split("\x1b[H")
    lines = first.split("\x1b[K\n")[:-1]
    assert (len(lines), max(map(len, lines))) == (19, 49)
    assert "step 250 of 1000" in first and "more lines" in first and "last checkpoint" in first
    assert "finished" in last


def test_runs_lists_the_latest_first(job, tmp_path, capfd):
    for number in range(22):
        own = [(number - 99, plan("/x/old.py")), (number - 98, End(number % 2, None))]
        records.write(tmp_path / f"old-{number}", entries(own))
        state_folder.index(tmp_path / f"old-{number}", [], number + 1)
    assert runs.run_runs([]) == 0
    out, err = capfd.readouterr()
    head, running, failed, *rest = (line.split() for line in out.splitlines())
    assert running[:1] + running[3:] == "7-run train.py 1 250 of 1000 1.25 running".split()
    assert failed[:1] + failed[3:] == "old-21 old.py 1 - - exit code 1".split()
    assert (head[0], len(rest), err) == ("run", 18, "launch-safe: --all also lists 3 older runs\n")
    runs.run_runs(["--all", "--json"])
    listed = json.loads(capfd.readouterr().out)["runs"]
    assert (len(listed), listed[-1]["run"], listed[-1]["ending"]) == (23, "old-0", "finished")


def test_runs_says_where_it_has_looked_and_what_it_cannot_read(tmp_path, capfd):
    (tmp_path / "broken" / state_folder.FILE).mkdir(parents=True)
    assert runs.run_runs(["--state-dir", str(tmp_path)]) == 0
    said = capfd.readouterr().err
    assert "broken: Is a directory" in said and f"there is no run in {tmp_path}" in said


def test_a_folder_is_a_script_only_if_python_can_run_it(tmp_path):
    assert not is_script(str(tmp_path))  # TensorBoard's are called `runs` and `logs`.
    (tmp_path / "__main__.py").touch()
    assert is_script(str(tmp_path))


def test_these_commands_import_no_torch():
    code = "import sys, launch_safe.cli.runs, launch_safe.cli.report_page; print(*sys.modules)"
    assert not {b"torch", b"accelerate"} & {
        *subprocess.check_output([sys.executable, "-c", code]).split()
    }
