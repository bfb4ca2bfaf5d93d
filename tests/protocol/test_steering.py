"""`launch-safe save` and `stop` against a lead's real files and memory. The tests play rank 0."""

import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import need, until

from launch_safe.cli import steer
from launch_safe.launcher import wrapper_link
from launch_safe.launcher.monitor.hangs import HangState
from launch_safe.launcher.steering import Steering
from launch_safe.protocol import events
from launch_safe.protocol.attempt import AttemptResult, JobStatus
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.shm import Loop, NodeState, StopReason
from launch_safe.protocol.steering import BatchJob, Order, Progress, Replies, Request
from launch_safe.protocol.steps import StepState
from launch_safe.runs import identity, state_folder, status_channel, steering_channel
from launch_safe.runs.history import History
from launch_safe.util.threads import repeat

COMMIT = events.Commit("/out/checkpoint-5", 5, 1, 0.1)
STOPPED = AttemptResult.of_stop(StopReason.ORDERED)


class Lead:
    def __init__(self, root, run):
        self.folder, self.hang = root / run, HangState()
        self.folder.mkdir()
        (self.folder / state_folder.FILE).touch()
        state_folder.index(self.folder, [run.partition("-")[0], "array"])
        self.shared = NodeState(str(self.folder))
        guards = ["stop", "checkpoint"]
        self.steering = Steering(self.shared, guards, lambda: self.hang, self.folder, None)
        self.status = status_channel.StatusServer(self.folder, lambda _: JobStatus())
        self.begin_attempt()
        self.thread = repeat("test.lead", self.serve, 0.05)

    def serve(self):
        self.status.serve()
        self.steering.serve()

    def begin_attempt(self):
        self.shared.reset([0])
        self.rank = self.shared.ranks[0]
        self.rank.loop = Loop.TRAINER
        self.steering.begin_attempt()

    def replies(self):
        return until(lambda: steering_channel.read_replies(self.folder))

    def await_orders(self, count=1):
        until(lambda: len(self.replies().by_id) == count)

    def obey_save(self):
        self.rank.save_call, self.rank.save_step = 1, 5
        self.rank.save_number = self.shared.control.save


@pytest.fixture
def leads(monkeypatch):
    """Makes leads in a state folder that every user can enter."""
    root, made = Path(tempfile.mkdtemp(dir="/tmp")), []
    root.chmod(0o755)
    monkeypatch.setenv("LAUNCH_SAFE_STATE_DIR", str(root))
    monkeypatch.setattr(wrapper_link, "_state", StepState())
    yield lambda run: made.append(Lead(root, run)) or made[-1]
    for each in made:
        each.thread.stop()
    shutil.rmtree(root)


@pytest.fixture
def lead(leads):
    return leads("7-a")


@pytest.fixture
def ask(lead):
    """Starts a command's exchange, and returns the future of its last reply."""
    with ThreadPoolExecutor(8) as pool:
        yield lambda order: pool.submit(steer._steer, lead.folder, order, True)
        lead.steering.end_attempt(AttemptResult(1))


def test_a_save_is_answered_only_by_its_own_commit(lead, ask):
    lead.steering.note(events.Commit("/out/checkpoint-4", 4, 1, 0.1))
    asked = ask(Order.SAVE)
    lead.await_orders()
    lead.obey_save()
    until(lambda: "being written" in str(lead.replies().by_id))
    assert not asked.done()
    lead.steering.note(COMMIT)
    assert (asked.result().progress, asked.result().path) == (Progress.DONE, COMMIT.path)


def test_many_requests_beside_a_status_are_all_answered(lead, ask):
    asked = [ask(Order.SAVE) for _ in range(6)]
    assert status_channel.ask(lead.folder, False, 20)
    lead.await_orders(6)
    lead.obey_save()
    lead.steering.note(COMMIT)
    assert [each.result().path for each in asked] == [COMMIT.path] * 6


def test_a_request_for_an_earlier_attempt_is_not_obeyed(lead):
    replies = until(lambda: (found := lead.replies()).token and found)
    lead.steering.end_attempt(AttemptResult(1))
    steering_channel.send(lead.folder, Request("a", replies.token, Order.STOP), replies)
    lead.steering.serve()
    lead.begin_attempt()
    lead.steering.serve()
    assert not (lead.shared.control.stop or lead.steering.for_good)


def test_a_request_without_an_answer_is_withdrawn(lead, ask, monkeypatch):
    monkeypatch.setattr(steer, "_ANSWER_TIMEOUT", 0.3)
    lead.thread.stop()
    assert "withdrawn" in ask(Order.STOP).result().text
    lead.steering.serve()
    assert not lead.shared.control.stop


def test_a_lead_that_dies_in_a_save_ends_the_wait(lead, ask, monkeypatch):
    monkeypatch.setattr(steer, "_SAVE_SILENCE", 1)
    asked = ask(Order.SAVE)
    lead.await_orders()
    lead.thread.stop()
    assert "does not answer" in asked.result().text


@pytest.mark.parametrize("cause", ["hangs", "has ended"])
def test_a_save_that_has_failed_is_not_made_later(lead, ask, cause):
    asked = ask(Order.SAVE)
    lead.await_orders()
    if cause == "hangs":
        lead.hang = HangState(reported=300)
    else:
        lead.rank.loop = Loop.NONE
    assert cause in asked.result().text
    assert (asked.result().progress, lead.shared.control.save) == (Progress.FAILED, 0)


@pytest.mark.parametrize(
    ("happened", "result", "progress", "path"),
    [
        ([events.Stop("", 5, 1), COMMIT], STOPPED, "done", COMMIT.path),
        ([COMMIT, events.Stop("", 6, 1)], STOPPED, "done", None),
        ([events.Commit("/own", None, 0, 1), events.Stop("", 6, 0)], STOPPED, "done", "/own"),
        ([COMMIT, events.Unresumable("why", 5, 1)], STOPPED, "failed", None),
        ([COMMIT], AttemptResult(1, "rank 1 failed"), "failed", None),
        ([COMMIT], AttemptResult(0), "done", None),
    ],
    ids=["saved", "older-commit", "own-loop", "unresumable", "failure", "finished"],
)
def test_what_a_stop_reports(lead, ask, happened, result, progress, path):
    asked = ask(Order.STOP)
    lead.await_orders()
    assert lead.shared.control.stop == StopReason.ORDERED
    assert wrapper_link._state.for_good and wrapper_link._state.no_requeue
    for event in happened:
        lead.steering.note(event)
    lead.steering.end_attempt(result)
    assert (asked.result().progress, asked.result().path) == (progress, path)


def test_a_refusal_changes_nothing_and_is_json_too(lead, capsys):
    lead.rank.loop = Loop.NONE
    assert steer.run_stop(["--json", "7"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert "not training yet" in printed.pop("message")
    assert printed == {"version": 1, "run": "7-a", "done": False, "path": None, "step": None}
    assert not (lead.shared.control.stop or lead.steering.for_good)


@pytest.mark.parametrize(("other", "job"), [("7-b", ["7"]), ("8-a", []), ("8-a", ["array"])])
def test_of_several_runs_none_is_guessed(lead, leads, other, job):
    leads(other)
    with pytest.raises(LaunchError, match=f"several runs match.*{other}"):
        steer.run_stop(job)
    assert not lead.steering.for_good


def test_a_run_that_was_killed_is_passed_over(lead, leads, monkeypatch):
    monkeypatch.setattr(steer, "_ANSWER_TIMEOUT", 1)
    leads("8-a").thread.stop()
    assert steer._choose(None, None) == lead.folder


def test_an_empty_job_is_not_taken_for_none(lead):
    with pytest.raises(SystemExit, match="2"):
        steer.run_stop([""])


def as_nobody(action):
    need(os.geteuid() == 0, "this test needs root")
    if not (pid := os.fork()):
        code = 99
        try:
            os.setgroups([])
            os.setgid(65534)
            os.setuid(65534)
            code = action()
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_another_user_is_refused(lead, capfd):
    lead.thread.stop()
    assert as_nobody(lambda: steer.run_stop(["7"])) == 1
    assert "only the job's owner" in capfd.readouterr().err


def test_a_request_file_of_another_user_is_not_obeyed(lead):
    need(os.geteuid() == 0, "this test needs root")
    lead.thread.stop()
    lead.steering.serve()
    replies = lead.replies()
    steering_channel.send(lead.folder, Request("a", replies.token, Order.STOP), replies)
    os.chown(lead.folder / steering_channel.REQUEST, 65534, 65534)
    lead.steering.serve()
    assert not lead.steering.for_good


@pytest.mark.parametrize(
    ("run", "has_begun", "cluster", "superseded", "is_forbidden"),
    [
        ("7-a", True, "c", False, True),
        ("7-b", False, "c", False, True),
        ("7-b", True, "c", False, False),
        ("7-b", False, "other", False, False),
        ("7-b", False, "c", True, False),
    ],
    ids=["the-run", "a-later-launch", "a-run-beside-it", "another-cluster", "an-older-job"],
)
def test_which_launches_a_stop_forbids(tmp_path, run, has_begun, cluster, superseded, is_forbidden):
    (stopped := tmp_path / "7-a").mkdir()
    steering_channel.create(stopped, Replies("", {}, job=BatchJob("7", "c", 0), for_good=True))
    if superseded:
        (stopped / identity.SUPERSEDED).touch()
    plan = events.Plan(run, "7", 0, "t.py", 1, [], [], "", "", "", "", "")
    history = History([state_folder.Entry(1, 0, plan)] * has_begun)
    record = identity.RunRecord(run, tmp_path / run, history)
    assert bool(steering_channel.find_stop(record, "7", cluster)) == is_forbidden
