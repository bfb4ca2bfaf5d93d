"""The doctor's threads, child processes and result file."""

import errno
import os
import time

import pytest

from launch_safe.distributed.group import Group
from launch_safe.doctor import isolate, result_file
from launch_safe.protocol.doctor import RESULT_VARIABLE, ChildReport, ResultLine, Scratch


def test_a_stuck_disk_operation_times_out():
    with pytest.raises(OSError, match="no answer") as caught:
        isolate.within(0.05, "waiting", lambda: time.sleep(1))
    assert caught.value.errno == errno.ETIMEDOUT


@pytest.mark.parametrize(
    ("fault", "seconds", "text"),
    [
        (lambda: time.sleep(30), 0.5, "no end after 0.5 s, with {} still adding"),
        (lambda: os.kill(os.getpid(), 9), 30, "{} failed while adding: the process died: Kill"),
        (lambda: 1 / 0, 30, "{} failed while adding: ZeroDivisionError"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_check_that_hangs_or_dies_is_explained(fault, seconds, text):
    def work():
        yield ChildReport("adding")
        fault()

    results = [ChildReport(done=True), *isolate.run_on_all(Group(), "a sum", work(), seconds)]
    assert text.format(Group().name) in isolate.failure(results, seconds)


@pytest.fixture
def path(monkeypatch):
    """A result file that this process both writes and reads."""
    monkeypatch.setenv(RESULT_VARIABLE, "")
    monkeypatch.setattr(os, "getppid", os.getpid)
    return result_file.announce()


def test_the_exit_code_reaches_the_command(path):
    assert result_file.append(ResultLine(1))
    assert result_file.collect(path) == 1
    assert not os.path.exists(path)


def test_a_rank_of_another_launcher_writes_nothing(path, monkeypatch):
    monkeypatch.setattr(os, "getppid", lambda: 1)
    assert not result_file.append(ResultLine(1))
    assert result_file.collect(path) is None


@pytest.mark.parametrize(
    ("later", "removed"),
    [([], True), ([ResultLine(1)], True), ([ResultLine(scratch=None)], False)],
)
def test_the_command_removes_what_the_ranks_have_not(path, tmp_path, later, removed):
    scratch = Scratch(str(tmp_path / "new"), "abc", made=1)
    result_file.scratch_path(scratch.output_dir, scratch.token).mkdir(parents=True)
    for line in (ResultLine(scratch=scratch), *later):
        result_file.append(line)
    result_file.collect(path)
    assert os.listdir(tmp_path) == ([] if removed else ["new"])


def test_a_token_cannot_name_another_folder():
    with pytest.raises(ValueError, match="malformed"):
        result_file.scratch_path("out", "x/../checkpoint-4")
