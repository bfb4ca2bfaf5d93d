"""Which run a launch belongs to, what its record says, and when it stops."""

import contextlib
import json
import os
import shutil
import socket
import sys
import threading
import time

import pytest
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st

from launch_safe.cli import flags, runs
from launch_safe.distributed.step_consensus import StepConsensus
from launch_safe.distributed.store import Store
from launch_safe.protocol import config
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.runs import event_file, folders, identity
from launch_safe.runs.history import History, summarize
from launch_safe.runtime import own_checkpoints
from launch_safe.runtime.stop import DeadlineEstimator


@pytest.fixture
def launch(tmp_path):
    def start(line, requeues=0, code=75, **env):
        given = identity.Launch(line.split(), env, "7", "c", requeues, began=time.time)
        run = identity.open_run(given, str(tmp_path))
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
    os.utime(old.folder / event_file.FILE, (1, 1))
    new = launch("t.py")
    assert launch("t.py", 1).run == new.run != old.run


@pytest.mark.parametrize(
    ("used", "asked", "expected"),
    [
        (["/a", "/b"], ("/a", "1"), (1, 9, False)),
        (["/a", "/b"], ("/b", "2"), (2, None, False)),  # The script skips the finished fold.
        (["/a", "/a"], ("/a", "2"), (2, None, False)),
        (["/a", "/a"], ("/a", "3"), (1, None, True)),
    ],
)
def test_a_call_is_known_by_its_folder_and_data(monkeypatch, used, asked, expected):
    history = History()
    for call, folder in enumerate(used, 1):
        history.add(event_file.new("train", 0, call=call, folder=folder, mark=str(call)))
    history.add(event_file.new("trained", 0, call=1, step=9))
    monkeypatch.setattr(
        config, "current", lambda: config.RankConfig(calls=history.call_histories())
    )
    known = own_checkpoints.recall(1, *asked)
    assert (known.number, known.ended, known.anew) == expected


def test_a_jobs_only_run_is_found_under_other_arguments(launch):
    first = launch("t.py")
    again = launch("t.py --resume_from out/checkpoint-8", 1)
    assert (again.run, again.certain) == (first.run, False)


@pytest.mark.parametrize(
    ("launches", "idle"),
    [
        (["commit 5", "commit 5", "", "commit 6"], [0, 1, 2, 0]),
        # The first launch's last save is cut short, at a step that the next two do not reach.
        (["train 0 commit 100 stop 500", "train 100 commit 200", "train 200 commit 300"], [0] * 3),
        (["train 0 stop 500", "train 0 stop 501"], [1, 2]),  # No save is ever completed.
        (["train 0 commit 9", "train 0 commit 9", "train 0 commit 8"], [0, 1, 2]),  # No resume.
        # The checkpoints are lost once.
        (["train 0 commit 500", "train 0 commit 100", "train 100 commit 200"], [0, 1, 0]),
        # A subclass saves by itself, so only the next start shows the progress.
        (["train 0 stop 5", "train 5 stop 9", "train 9 stop 12", "train 9 stop 12"], [1, 1, 1, 2]),
        (["train 50", "train 50 commit 50"], [1, 2]),
    ],
)
def test_launches_that_save_nothing_new_are_counted(launches, idle):
    history, counts = History(), []
    for words in map(str.split, launches):
        history.add(event_file.new("plan", 0, guards=["checkpoint"]))
        for name, step in zip(words[::2], words[1::2]):
            history.add(event_file.new(name, 0, call=1, step=int(step), folder="/out"))
        counts.append(history.idle_launches)
    assert counts == idle


@pytest.mark.parametrize(("guards", "call"), [(["stop"], 1), (["checkpoint", "stop"], 0)])
def test_a_stop_counts_as_a_save_where_no_commit_is_reported(guards, call):
    history = History()
    for step in (5, 9):
        history.add(event_file.new("plan", 0, guards=guards))
        history.add(event_file.new("stop", 0, call=call, step=step))
        assert history.idle_launches == 0


def record(root, job, aliases=(), requeues=0):
    given = identity.Launch(["t.py"], {}, job, "c", requeues, [job, *aliases])
    run = identity.open_run(given, str(root))
    run.write("plan", **given.marks)
    run.flush()
    return run.folder


def as_0_1_0_recorded(root, job, *aliases):
    (folder := root / f"{job}-f510677d").mkdir()
    shutil.copy(ROOT / "tests/support/data/events-v1.jsonl", folder / event_file.FILE)
    (folder / "launch-0").write_text(" ".join((job, *aliases)) + "\n")
    return folder


def file_operations(root, name):
    """Count the calls that open, list or look at a file during one look-up."""
    count = 0

    def note(_, kind, function):
        nonlocal count
        count += (
            kind == "c_call"
            and function.__module__ in ("posix", "io", "_io")
            and (
                function.__name__
                in ("stat", "lstat", "open", "listdir", "scandir", "mkdir", "utime")
            )
        )

    sys.setprofile(note)
    try:
        with contextlib.suppress(LaunchError):
            folders.find(name, str(root))
    finally:
        sys.setprofile(None)
    return count


def test_a_look_up_costs_the_same_however_many_records_there_are(tmp_path):
    costs = []
    for jobs in (range(40), range(40, 200)):
        for job in jobs:
            (record if job % 2 else as_0_1_0_recorded)(tmp_path, str(job))
        folders.find(None, str(tmp_path))  # It indexes the records of 0.1.0.
        costs.append([file_operations(tmp_path, name) for name in (None, "6", "7", "unknown")])
    assert costs[0] == costs[1]
    assert 0 < max(costs[0][1:]) <= 4
    assert len(list(tmp_path.glob(f"*/{event_file.FILE}"))) == 200


@pytest.mark.parametrize("can_index", [True, False])
def test_runs_are_found_by_any_of_their_names(tmp_path, can_index):
    def find(name):
        return folders.find(name, str(tmp_path))

    if not can_index:
        (tmp_path / "_index").touch()
    old, task = as_0_1_0_recorded(tmp_path, "5", "4", "4_0"), record(tmp_path, "6", ["4", "4_1"])
    chained = record(tmp_path, "7")
    assert record(tmp_path, "7", ["8[1].a,b/c"], requeues=1) == chained
    for age, folder in enumerate((task, chained, old), 1):
        os.utime(folder / event_file.FILE, (time.time() - age,) * 2)
    for _ in range(2):
        assert find("4") == [task, old]
        assert find("4_0") == find(old.name) == [old]
        assert find("7") == find("8[1].a,b/c") == [chained]
        assert find(None) == [task]
    assert as_0_1_0_recorded(tmp_path, "9") == find("9")[0]  # 0.1.0 may share the folder.
    shutil.rmtree(chained)
    with pytest.raises(LaunchError, match="no record of job 7"):
        find("7")


def test_version_1_event_file_opens_with_a_torn_line(tmp_path, capsys):
    path = shutil.copy(ROOT / "tests/support/data/events-v1.jsonl", tmp_path / "events.jsonl")
    with path.open("a") as file:
        file.write('{"version": 1, "ti')
    writer = event_file.Writer(path)
    writer.write(event_file.new("attempt", 4, cause="requeue"))
    writer.flush()
    runs.run_report(["--json", str(path)])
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
    path.write_text("".join(json.dumps(event_file.new(n, 0) | more) + "\n" for n, more in records))
    sound = list(event_file.read(path))
    numbers = {event["attempt"] for event in sound}
    assert History(sound).attempts == max({-1, *numbers}) + 1
    assert {attempt.number for attempt in summarize(sound)} == numbers
    intact = [record for record in records if not record[1]]
    assert len(intact) <= len(sound) <= len(records)
    for attempt in summarize(sound):
        assert len(runs._row(attempt)) == 9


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
    pace = DeadlineEstimator(longest_save=40, longest_evaluation=400, span=3600)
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
        lease, step = StepConsensus(Store.connect("127.0.0.1", port), number, ""), 0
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
