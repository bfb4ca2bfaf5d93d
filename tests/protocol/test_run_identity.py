"""Which run a launch belongs to."""

import os
import time

import pytest

from launch_safe.protocol import events
from launch_safe.protocol.steps import StepStart, StepState
from launch_safe.runs import identity, state_folder


@pytest.fixture
def launch(tmp_path):
    def start(line, requeues=0, code=75, **env):
        given = identity.Invocation(line.split(), env, "7", "c", requeues, began=time.time)
        run = identity.open_run(given, str(tmp_path))
        run.write(given.plan(run.run, 1, ["n1"], []))
        run.write(events.End(code, None))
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


@pytest.mark.parametrize("in_one_millisecond", [False, True])
def test_runs_that_look_the_same_go_by_their_order_and_trust_no_other_folder(
    launch, monkeypatch, in_one_millisecond
):
    if in_one_millisecond:
        monkeypatch.setattr(time, "time", lambda now=time.time(): now)  # noqa: B008
    runs = [launch("t.py --out 1769851800", code=0), launch("t.py --out 1769851900")]
    assert launch("t.py --out 1769860000", 1).run not in [run.run for run in runs]
    again = launch("t.py --out 1769860100", 1)
    assert (again.run, again.certain) == (runs[1].run, False)


def test_an_older_job_with_the_same_id_is_another_job(launch):
    old = launch("t.py", code=0)
    os.utime(old.folder / state_folder.FILE, (1, 1))
    new = launch("t.py")
    assert launch("t.py", 1).run == new.run != old.run


def test_a_jobs_only_run_is_found_under_other_arguments(launch):
    first = launch("t.py")
    again = launch("t.py --resume_from out/checkpoint-8", 1)
    assert (again.run, again.certain) == (first.run, False)


@pytest.mark.parametrize("folder", ["", "another node's"])
def test_a_new_step_goes_on_with_its_run(launch, tmp_path, folder):
    first = launch("t.py", code=1)
    step = StepStart("7", "id", "", 0, "", number=1, last=StepState(run=first.run, attempt=0))
    given = identity.Invocation(["t.py"], {}, "7", "c", step=step)
    again = identity.open_run(given, str(tmp_path / folder))
    told = identity.describe(given, again)
    assert (again.run, again.attempt, told.id, told.follows_loss) == (first.run, 1, "id", True)


@pytest.mark.parametrize(("code", "follows_loss"), [(75, False), (143, False), (1, True)])
def test_ranks_of_an_earlier_launch_may_still_run_unless_it_stopped(
    launch, tmp_path, code, follows_loss
):
    launch("t.py", code=code)
    given = identity.Invocation(["t.py"], {}, "7", "c", 1)
    told = identity.describe(given, identity.open_run(given, str(tmp_path)))
    assert told.follows_loss == follows_loss
