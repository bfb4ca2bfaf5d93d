"""Which run a launch belongs to, what its record says, and when it stops."""

import json
import os
import shutil
import socket
import threading
import time

import pytest
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st

from launch_safe.cli import flags, report
from launch_safe.coordination import brief
from launch_safe.coordination.lease import Lease
from launch_safe.coordination.pace import Pace
from launch_safe.coordination.store import Store
from launch_safe.guards.checkpoints import calls
from launch_safe.runs import account, events, journal
from launch_safe.runs.history import History


@pytest.fixture
def launch(tmp_path):
    def start(line, requeues=0, code=75, **env):
        given = journal.Launch(line.split(), env, "7", "c", requeues, began=time.time)
        run = journal.open_run(given, str(tmp_path))
        run.write("plan", **given.marks)
        run.write("end", code=code)
        run.flush()
        return run

    return start


def test_each_stage_of_a_batch_script_finds_its_own_run(launch):
    first, second = launch("t.py --lr 1", code=0), launch("t.py --lr 2 --out 2026-01-02_03-04")
    assert launch("t.py --lr 1", 1).run == first.run
    again = launch("t.py --lr 2 --out 2026-01-02_07-04", 1)
    assert (again.run, again.attempt, again.certain) == (second.run, 1, True)
    assert launch("t.py --lr 3", 1).run not in (first.run, second.run)


def test_the_same_command_twice_is_two_runs(launch):
    one, two = launch("t.py", SEED="1"), launch("t.py", SEED="2")
    assert (one.attempt, two.attempt, one.run != two.run) == (0, 0, True)
    assert [launch("t.py", 1, SEED=seed).run for seed in "12"] == [one.run, two.run]


def test_a_finished_run_is_not_taken_for_one_that_looks_alike(launch):
    done = launch("t.py --data 2026-01-01", code=0)
    assert launch("t.py --data 2026-01-02", 1).run != done.run


def test_runs_that_look_the_same_go_by_their_order_and_trust_no_other_folder(launch):
    runs = [launch("t.py --out 1769851800", code=0), launch("t.py --out 1769851900")]
    assert launch("t.py --out 1769860000", 1).run not in [run.run for run in runs]
    again = launch("t.py --out 1769860100", 1)
    assert (again.run, again.certain) == (runs[1].run, False)


def test_an_older_job_with_the_same_id_is_another_job(launch):
    old = launch("t.py", code=0)
    os.utime(old.folder / events.FILE, (1, 1))
    new = launch("t.py")
    assert launch("t.py", 1).run == new.run != old.run


@pytest.mark.parametrize(
    ("folders", "asked", "expected"),
    [
        (["/a", "/b"], ("/a", "1"), (1, 9, False)),
        (["/a", "/b"], ("/b", "2"), (2, None, False)),  # The script skips the finished fold.
        (["/a", "/a"], ("/a", "2"), (2, None, False)),
        (["/a", "/a"], ("/a", "3"), (1, None, True)),
    ],
)
def test_a_call_is_known_by_its_folder_and_data(monkeypatch, folders, asked, expected):
    history = History()
    for call, folder in enumerate(folders, 1):
        history.add(events.new("train", 0, call=call, folder=folder, mark=str(call)))
    history.add(events.new("trained", 0, call=1, step=9))
    monkeypatch.setattr(brief, "current", lambda: brief.Brief(calls=history.calls))
    known = calls.recall(1, *asked)
    assert (known["number"], known["ended"], known["anew"]) == expected


def test_a_jobs_only_run_is_found_under_other_arguments(launch):
    first = launch("t.py")
    again = launch("t.py --resume_from out/checkpoint-8", 1)
    assert (again.run, again.certain) == (first.run, False)


def test_launches_that_save_nothing_new_are_counted():
    history = History()
    for step, idle in ((5, 0), (5, 1), (None, 2), (6, 0)):
        history.add(events.new("plan", 0))
        if step:
            history.add(events.new("commit", 0, call=1, step=step))
        assert history.idle_launches == idle


def test_version_1_event_file_opens_with_a_torn_line(tmp_path, capsys):
    path = shutil.copy(ROOT / "tests/data/events-v1.jsonl", tmp_path / "events.jsonl")
    with path.open("a") as file:
        file.write('{"version": 1, "ti')
    writer = events.Writer(path)
    writer.write(events.new("attempt", 4, cause="requeue"))
    writer.flush()
    report.run(["--json", str(path)])
    attempts = json.loads(capsys.readouterr().out)["runs"][0]["attempts"]
    assert [attempt["steps_redone"] for attempt in attempts] == [0, 0, 0, 2, 0]
    assert attempts[3]["ending"] == "finished"


FIELDS = st.dictionaries(
    st.sampled_from(["step", "call", "seconds", "folder", "code", "reason", "time", "attempt"]),
    st.none() | st.integers(-1, 3) | st.floats() | st.text(max_size=2) | st.lists(st.none()),
)
NAMES = st.sampled_from(["plan", "attempt", "train", "trained", "commit", "stop", "failure", "end"])


@given(st.lists(st.tuples(NAMES, FIELDS)))
def test_any_event_file_can_be_read(tmp_path_factory, records):
    path = tmp_path_factory.getbasetemp() / "fuzz.jsonl"
    path.write_text("".join(json.dumps(events.new(n, 0) | more) + "\n" for n, more in records))
    sound = list(events.read(path))
    assert History(sound).attempts >= bool(sound) - 1
    for attempt in account.attempts(sound):
        assert len(report._row(attempt)) == 9


@pytest.mark.parametrize(
    ("left", "more", "stops"),
    [
        (500, {}, False),
        (100, {}, True),
        (100, {"steps_to_go": 3}, False),  # It finishes in time.
        (500, {"evaluates": True}, True),
    ],
)
def test_margin_follows_the_measured_times(left, more, stops):
    pace = Pace(longest_save=40, longest_evaluation=400, span=3600)
    pace.steps.extend([5, 5, 8])
    assert pace.must_stop(left, 1, **more) == stops
    pace.save_before = 600
    assert pace.must_stop(599, 1)
    assert not pace.must_stop(601, 1)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("3h 30min", 12600), ("1.5H", 5400), ("1-02:00:05", 93605), ("0:10:00", 600)],
)
def test_durations(text, seconds):
    assert flags._duration(text) == seconds


@pytest.mark.parametrize("text", ["10", "10:00", "0s", "-5m", "5x", "5ms", "1e9s", ""])
def test_unclear_durations_are_refused(text):
    with pytest.raises(ValueError, match="with its unit"):
        flags._duration(text)


def test_all_ranks_get_the_action_at_the_same_step():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    host, stopped = Store.host(listener), {}

    def rank(number):
        lease, step = Lease(Store.connect("127.0.0.1", port), number, ""), 0
        while True:
            together.wait()
            step += 1
            if lease.step(int(number == 3 and step > 100), lambda wish, _: wish):
                stopped[number] = step
                return

    together = threading.Barrier(4, timeout=20)
    threads = [threading.Thread(target=rank, args=(number,)) for number in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert len(stopped) == 4
    assert len(set(stopped.values())) == 1
    assert not host.has("20")  # A hundred steps took a few keys.
