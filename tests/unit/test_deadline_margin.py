"""How long before its deadline a job stops."""

import pytest

from launch_safe.runtime.stop import DeadlineEstimator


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
