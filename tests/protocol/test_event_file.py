"""The event file keeps its bytes, and is read whichever release wrote it."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st

from launch_safe.cli import report_page, runs
from launch_safe.cli.report_text import Report
from launch_safe.protocol import events
from launch_safe.runs import identity, state_folder
from launch_safe.runs.history import History
from launch_safe.runs.state_folder import Entry
from launch_safe.runs.summary import attempts_of


def line(name, **more):
    return json.dumps({"version": 1, "time": 1.5, "event": name, "attempt": 0, **more}) + "\n"


def test_version_1_event_file_opens_with_a_torn_line(tmp_path, capsys):
    path = shutil.copy(ROOT / "tests/support/data/events-v1.jsonl", tmp_path / "events.jsonl")
    with path.open("a") as file:
        file.write('{"version": 1, "ti')
    writer = state_folder.Writer(path)
    writer.write(Entry(time.time(), 4, events.Attempt("requeue")))
    writer.flush()
    runs.run_report(["--json", str(path)])
    attempts = json.loads(capsys.readouterr().out)["runs"][0]["attempts"]
    assert [attempt["steps_redone"] for attempt in attempts] == [0, 0, 0, 2, 0]
    assert attempts[3]["ending"] == "finished"


FIELDS = st.dictionaries(
    st.sampled_from("step steps loss call seconds pause folder code reason time attempt".split()),
    st.none() | st.integers(-1, 3) | st.floats() | st.text(max_size=2) | st.lists(st.none()),
)


NAMES = st.sampled_from("plan attempt train trained progress commit stop hang failure end".split())


@given(st.lists(st.tuples(NAMES, FIELDS)))
def test_any_event_file_can_be_read(tmp_path_factory, records):
    path = tmp_path_factory.getbasetemp() / "fuzz.jsonl"
    path.write_text("".join(line(name, **more) for name, more in records))
    sound = state_folder.load(path)
    numbers = {entry.attempt for entry in sound}
    assert History(sound).attempts == max({-1, *numbers}) + 1
    assert {attempt.summary.number for attempt in attempts_of(sound)} == numbers
    intact = [record for record in records if not record[1]]
    assert len(intact) <= len(sound) <= len(records)
    if sound:
        report = Report(path)
        assert min(report.costs.time.values()) >= 0
        assert report.as_text().startswith("run ")
        assert report_page.render([report]).count("<tr") > len(numbers)


@pytest.mark.parametrize(
    ("event", "keys"),
    [
        (events.Attempt("start"), {"cause": "start"}),
        (events.End(0, None), {"code": 0, "step": None}),
        (events.Hang(5.0, None, "r"), {"seconds": 5.0, "step": None, "reason": "r"}),
        (events.Failure("r", 1), {"reason": "r", "code": 1}),
        (
            events.RankFailure("r", 1, 0, "n1", None, "", ""),
            {
                "reason": "r",
                "code": 1,
                "rank": 0,
                "host": "n1",
                "step": None,
                "type": "",
                "place": "",
            },
        ),
    ],
)
def test_bytes_of_an_event(tmp_path, event, keys):
    record = identity.RunRecord("run", tmp_path)
    record.write(event, 1.5001)
    record.flush()
    assert (tmp_path / state_folder.FILE).read_text() == line(event.name, **keys)


def test_released_events_are_written_as_they_were():
    path = ROOT / "tests/support/data/events-v1.jsonl"
    for text, entry in zip(path.read_text().splitlines(), state_folder.load(path)):
        assert json.dumps(entry.to_json()).startswith(text[:-1])  # `train` has gained keys.


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (line("trained", call=1, step=2, newer=[]), [events.Trained(1, 2)]),
        (line("newer", step=2, version=2), [events.Event()]),
        (line("train", folder="/o"), [events.Train(0, 0, 0, "/o", None, True)]),
        (line("train", steps=1e5), [events.Train(0, 0, 1e5, "", None, True)]),
        (line("commit", step=None, call=None), [events.Commit("", None, 0, 0)]),
        (line("commit", step="2"), []),
        (line("commit", seconds=float("inf")), []),
        (line("end", time=-1), []),
        ("[]\n", []),
    ],
)
def test_how_an_odd_line_is_read(tmp_path, text, expected):
    (tmp_path / "file").write_text(text)
    assert [entry.event for entry in state_folder.load(tmp_path / "file")] == expected


def test_threads_record_one_at_a_time(tmp_path, monkeypatch):
    record, inside, most = identity.RunRecord("run", tmp_path), [], []

    def add(entry):
        inside.append(entry)
        time.sleep(0.01)
        most.append(len(inside))
        inside.pop()

    monkeypatch.setattr(record.history, "add", add)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(record.write, [events.Progress(1, 1)] * 4))
    assert most == [1] * 4
