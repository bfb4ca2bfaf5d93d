"""What a run's events tell its next attempt."""

import pytest

from launch_safe.protocol import config, events
from launch_safe.runs import identity
from launch_safe.runs.history import History
from launch_safe.runs.state_folder import Entry
from launch_safe.runtime import own_checkpoints

AT_STEP = {
    "train": lambda step: events.Train(1, step, 999, "/out", "mark", True),
    "commit": lambda step: events.Commit("/out/c", step, 1, 0.1),
    "stop": lambda step: events.Stop("SIGUSR1", step, 1),
}


def plan(guards):
    return Entry(1, 0, identity.Invocation(["t.py"], {}).plan("run", 1, ["n1"], guards))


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
        history.add(Entry(1, 0, events.Train(call, 0, 9, folder, str(call), True)))
    history.add(Entry(1, 0, events.Trained(1, 9)))
    monkeypatch.setattr(
        config, "current", lambda: config.RankConfig(calls=history.call_histories())
    )
    known = own_checkpoints.recall(1, *asked)
    assert (known.number, known.ended, known.anew) == expected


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
        history.add(plan(["checkpoint"]))
        for name, step in zip(words[::2], words[1::2]):
            history.add(Entry(1, 0, AT_STEP[name](int(step))))
        counts.append(history.idle_launches)
    assert counts == idle


@pytest.mark.parametrize(("guards", "call"), [(["stop"], 1), (["checkpoint", "stop"], 0)])
def test_a_stop_counts_as_a_save_where_no_commit_is_reported(guards, call):
    history = History()
    for step in (5, 9):
        history.add(plan(guards))
        history.add(Entry(1, 0, events.Stop("SIGUSR1", step, call)))
        assert history.idle_launches == 0


@pytest.mark.parametrize(
    ("launches", "idle"),
    [
        ([(0, 20), (20, 40), (40, 60)], [0, 0, 0]),
        ([(0, 20), (0, 20), (0, 20)], [0, 1, 2]),
    ],
)
def test_a_hand_written_loop_must_save_new_steps_too(launches, idle):
    history, counts = History(), []
    for first, saved in launches:
        history.add(plan(["checkpoint"]))
        history.add(Entry(1, 0, events.Train(0, first, 0, "", None, False)))
        history.add(Entry(1, 0, events.Commit("/out/c", saved, 0, 0.1)))
        history.add(Entry(1, 0, events.Stop("SIGUSR1", saved, 0)))
        counts.append(history.idle_launches)
    assert counts == idle
