"""A rank's decision to stop, for a request or for the deadline."""

import math

import pytest

from launch_safe.protocol.shm import StopReason
from launch_safe.runtime.stop import DeadlineEstimator

DEADLINE = StopReason.DEADLINE


@pytest.mark.parametrize(
    ("measured", "request_", "left", "ahead", "reason"),
    [
        ({}, 0, 500, {}, 0),
        ({}, 0, 100, {}, DEADLINE),
        ({}, 0, math.inf, {}, 0),
        ({}, 0, 100, {"to_go": 3}, 0),  # It finishes in time.
        ({}, 0, 100, {"to_go": 30}, DEADLINE),
        ({}, 0, 500, {"evaluates": True}, DEADLINE),
        ({}, StopReason.ASKED, math.inf, {}, StopReason.ASKED),
        ({}, StopReason.TERMINATED, 100, {"to_go": 3}, StopReason.TERMINATED),
        ({"save_before": 600}, 0, 599, {}, DEADLINE),
        ({"save_before": 600}, 0, 601, {}, 0),
        # No save has been timed: the model's size counts, up to a quarter of the job's time.
        ({"longest_save": 0}, 0, 100, {}, 0),
        ({"longest_save": 0, "parameters": 10**9}, 0, 100, {}, DEADLINE),
        ({"longest_save": 0, "parameters": 10**12}, 0, 1500, {}, 0),
    ],
)
def test_reason_to_stop(measured, request_, left, ahead, reason):
    times = {"longest_save": 40, "longest_evaluation": 400, "span": 3600} | measured
    estimator = DeadlineEstimator(**times)
    estimator.steps.extend([5, 5, 8])
    assert estimator.decide(request_, left, 1, **ahead) == reason


def test_the_margin_leaves_time_for_a_save_that_is_in_flight():
    blocking, background = (
        DeadlineEstimator(longest_save=40, span=3600, in_background=each) for each in (False, True)
    )
    assert background.margin == blocking.margin + 40
