"""What the lead makes of rank 0's steps and loss."""

import time

import pytest

from launch_safe.launcher.monitor import progress
from launch_safe.protocol.events import Progress
from launch_safe.protocol.shm import Phase, RankState


def training(**fields):
    state = RankState(**{"call": 1, "steps": 1000, **fields})
    state.enter(Phase.TRAINING)
    return state


def follow(state, steps, watch=None):
    """Show it one of `steps` each second, up to now."""
    watch, began, found = watch or progress.ProgressWatch(), time.monotonic() - len(steps) + 1, []
    for second, state.step in enumerate(steps):
        found.append(watch.sample(state, 0, began + second))
    return watch, list(filter(None, found))


@pytest.mark.parametrize(
    ("seconds", "least", "most"), [(30, 28, 30), (600, 90, 130), (86400, 1440, 1600)]
)
def test_a_short_run_has_a_curve_and_a_long_one_an_event_a_minute(seconds, least, most):
    assert least <= len(follow(training(), range(seconds))[1]) <= most


def test_neither_a_resume_nor_a_slow_first_step_counts_as_speed():
    state = training()
    state.enter(Phase.LOADING)
    watch, _ = follow(state, [0, 0])
    assert watch.describe(state, 0, None, 0).step is None
    state.enter(Phase.TRAINING)
    follow(state, [500] * 20 + [502, 504, 506], watch)
    found = watch.describe(state, 0, None, 0)
    assert (found.steps_per_second, found.time_to_finish) == pytest.approx((2, 247))
    assert (found.time_to_limit, found.requeues_needed) == (None, None)


def test_the_time_to_finish_allows_for_earlier_pauses():
    state = training()
    watch, _ = follow(state, [0, *[1] * 100, *range(2, 102)])
    found = watch.describe(state, time.time() + 401, 100, 0)
    assert found.steps_per_second == pytest.approx(1)
    assert found.time_to_finish == pytest.approx(899 * 1.99)
    assert found.requeues_needed == 3  # 301 s now, then 500 s, 500 s and the rest


def test_a_new_attempt_has_no_speed_at_first():
    watch, _ = follow(training(), range(9))
    assert watch.describe(training(step=20), 0, None, 0).steps_per_second is None


def test_a_hand_written_loop_without_a_last_step():
    state = RankState(own_loop=True, loss=0.123456789, has_loss=True)
    watch, recorded = follow(state, [1, 2, 3])
    assert recorded == [Progress(0, 2, 0.123457), Progress(0, 3, 0.123457)]
    found = watch.describe(state, time.time() + 60, None, 0)
    assert (found.step, found.steps, found.time_to_finish) == (3, None, None)


@pytest.mark.parametrize("loss", ["nan", "inf"])
def test_a_loss_that_json_cannot_hold(loss):
    _, (event,) = follow(training(loss=float(loss), has_loss=True), [0, 1])
    assert event.to_json() == {"call": 1, "step": 1, "diverged": True}


@pytest.mark.parametrize(
    ("to_finish", "left", "span", "needed"),
    [(50, 50, 100, 0), (51, 50, 100, 1), (140, 50, 100, 1), (141, 50, 100, 2), (99, 5, 9, None)],
)
def test_requeues_needed(to_finish, left, span, needed):
    assert progress.requeues_needed(to_finish, left, span, 10) == needed
