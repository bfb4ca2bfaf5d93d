"""`report` divides a run's time into parts that add up, and advises on the time between saves."""

import pytest
import records
from harness import ROOT
from records import commit, entries, failure, long_run, plan, train

from launch_safe.cli.report_text import Report
from launch_safe.protocol.events import Attempt, End, Hang, Progress, Result, Stop, Trained
from launch_safe.runs.costs import Costs
from launch_safe.runs.summary import attempts_of


def parts(*attempts):
    found = Costs.of(attempts_of(entries(*attempts))).time
    return {part: round(seconds, 6) for part, seconds in found.items() if seconds}


def broken_run(call):
    """A step a second: a stop, a wait in the queue, a failure 30 steps after a save, and an end."""
    stopped = [(0, plan()), (10, train(0, call)), (110, Stop("the deadline", 100, call))]
    stopped += [(115, commit(100, 5, call)), (118, End(75, 100))]
    failed = [(1118, plan(hosts=["n1"], gpus=8)), (1128, train(100, call))]
    failed += [(1183, commit(150, 5, call)), (1213, failure(180)), (1215, End(1, 180))]
    finished = [(1215, Attempt("restart")), (1225, train(150, call))]
    finished += [(1285, Progress(call, 210, 0.5))] + [(1325, Trained(call, 250))] * call
    return stopped, failed, [*finished, (1325, End(0, 250))]


@pytest.mark.parametrize("call", [1, 0], ids=["Trainer", "a hand-written loop"])
def test_each_second_goes_to_one_part(call):
    attempts = attempts_of(entries(*broken_run(call)))
    costs = Costs.of(attempts)
    assert list(costs.time.values()) == [250, 30, 10, 30, 5, 1000]
    assert costs.goodput == 250 / 325
    assert costs.node_hours * 3600 == pytest.approx(2 * 118 + 207)
    assert costs.gpu_hours == pytest.approx(8 * costs.node_hours)
    summaries = [attempt.summary for attempt in attempts]
    assert [(a.first_step, a.last_step, a.steps_redone, a.queued, a.lost) for a in summaries] == [
        (0, 100, 0, 0, 0),
        (100, 180, 0, 1000, 30),
        (150, 250, 30, 0, 0),
    ]


BEGIN = [(0, plan()), (10, train(0))]
CASES = {
    "a background save's pause is at its start, and is taken off once": (
        [[*BEGIN, (55, Progress(1, 43)), (56, commit(20, 26, pause=2)), (60, Progress(1, 48))]],
        {"starting": 10, "saving": 2, "useful": 48},
    ),
    "a last failure loses what was not saved": (
        [[*BEGIN, (32, commit(20, 2)), (50, failure(38)), (51, End(1, 38))]],
        {"starting": 10, "useful": 20, "saving": 2, "lost": 18, "ending": 1},
    ),
    "a hang at a saved step is lost, though no step is": (
        [[*BEGIN, (32, commit(20, 2)), (332, Hang(300, 20, "")), (400, failure(20))]],
        {"starting": 10, "useful": 20, "saving": 2, "lost": 368},
    ),
    "an attempt that runs has lost nothing yet": (
        [[*BEGIN, (70, Progress(1, 60))]],
        {"starting": 10, "useful": 60},
    ),
    "one that was killed outright loses what the next does again": (
        [[*BEGIN, (70, Progress(1, 60))], [(100, plan()), (110, train(45))]],
        {"starting": 20, "useful": 45, "lost": 15, "queued": 30},
    ),
    "a lost checkpoint loses the steps of an attempt that stopped well": (
        [[*BEGIN, (20, Stop("", 10, 1)), (20, End(75, 10))], [(20, plan()), (30, train(0))]],
        {"starting": 20, "lost": 10},
    ),
    "a new step is no wait in the queue": (
        [[(0, plan()), (10, failure(None)), (10, End(1, None))], [(25, plan(new_step=True))]],
        {"starting": 10, "ending": 15},
    ),
    "a failure after the training loses none of it": (
        [[*BEGIN, (20, Trained(1, 10)), (25, failure(10)), (25, End(1, 10))]],
        {"starting": 15, "useful": 10},
    ),
    "the final model's save is a part of the end": (
        [[*BEGIN, (20, Trained(1, 10)), (25, Result({}, False)), (26, End(0, 10))]],
        {"starting": 10, "useful": 10, "ending": 6},
    ),
    "a loop's save before its first step is no training": (
        [[(0, plan()), (8, commit(0, 2, 0)), (10, train(0, 0)), (20, End(0, 10))]],
        {"starting": 8, "saving": 2, "useful": 10},
    ),
}


@pytest.mark.parametrize(("attempts", "expected"), CASES.values(), ids=CASES)
def test_parts(attempts, expected):
    assert parts(*attempts) == expected


@pytest.mark.parametrize("step", [None, 3])
def test_a_hand_written_loop_of_an_earlier_release_has_times_and_no_steps(step):
    own = [(0, plan()), (30, commit(step, 2, 0)), (40, Stop("SIGUSR1", 9, 0)), (44, End(75, None))]
    (found,) = (attempt.summary for attempt in attempts_of(entries(own)))
    assert (found.starting, found.training, found.saving) == (0, 38, 2)
    assert (found.first_step, found.last_step, found.steps_redone) == (None, None, 0)


def test_what_is_not_known_is_not_given_as_zero():
    costs = Costs.of(attempts_of(entries([(0, plan(gpus=None)), (60, End(0, None))])))
    assert (costs.goodput, costs.gpu_hours, costs.save_interval) == (None, None, None)


def test_a_released_record_keeps_its_figures():
    report = Report(ROOT / "tests/support/data/events-v1.jsonl")
    times = [round(n, 3) for a in report.summaries for n in (a.starting, a.training, a.saving)]
    assert times[:3] + times[-3:] == [13.138, 2.231, 0.236, 7.231, 4.187, 0.227]
    assert sum(report.costs.time.values()) == pytest.approx(1798201477.032 - 1798201329.559)


def test_the_printed_parts_add_up(tmp_path):
    own = [(0, plan()), (1.4, train(0)), (4.2, commit(1, 1.4)), (5.6, failure(2)), (7, End(1, 2))]
    printed = Report(records.write(tmp_path, entries(own))).parts().values()
    assert sum(int(time[-2:]) for _, time, _ in printed) == 7
    assert sum(float(share[:-1]) for _, _, share in printed) == pytest.approx(100)


@pytest.mark.parametrize(
    ("how", "which"),
    [
        ({"save_every": 200, "fails": 0.6}, "shorter"),
        ({"save_every": 2, "fails": 0.3}, "longer"),
        ({"save_every": 2, "fails": 0}, "longer"),
        ({"save_every": 20, "fails": 0.3}, None),
        ({"save_every": 200, "fails": 0}, None),
    ],
)
def test_the_advised_save_interval_does_pay(tmp_path, how, which):
    report = Report(records.write(tmp_path, long_run(40, **how)))
    assert report.advice().split()[1:2] == ([which] if which else [])
    if which:
        minutes = round(report.costs.save_interval.better / 60)
        then = Costs.of(attempts_of(long_run(40, **{**how, "save_every": minutes})))
        assert then.goodput > report.costs.goodput + 0.01
        assert then.save_interval is None
