"""Which jobs save or stop on request, and what the others say."""

import pytest

from launch_safe.launcher.steering_policy import JobView, decide
from launch_safe.protocol.shm import Loop, Phase
from launch_safe.protocol.steering import Order, Progress

TRAINER = {"loop": Loop.TRAINER, "has_trained": True}
OWN = {"own_loop": True}
OWN_CODE = "no: saves only when its own code does"


@pytest.mark.parametrize(
    ("job", "save", "stop"),
    [
        (TRAINER, "yes: saves after this step", "yes: saves and stops after this step"),
        (TRAINER | {"phase": Phase.EVALUATING}, "yes: after its evaluation", "yes: evaluation"),
        (TRAINER | {"guards": ["checkpoint"]}, "no: `stop` guard is off", "no: `stop` guard"),
        (TRAINER | {"guards": ["stop"]}, "no: `checkpoint` guard is off", "yes: after this step"),
        (TRAINER | {"hangs": True, "still_for": 300}, "no: no progress for 300 s", "no: hangs"),
        (TRAINER | {"is_ending": True}, "no: attempt is ending", "no: attempt is ending"),
        ({"is_stopping": True, "is_ending": True}, "yes: stopping", "yes: stopping"),
        ({}, "no: not training yet", "no: not training yet"),
        ({"has_trained": True}, "no: after the last", "no: after the last"),
        ({"loop": Loop.SEARCH}, "no: hyperparameter search", "no: hyperparameter search"),
        (OWN | {"stops_at_save": True}, OWN_CODE, "yes: at the script's next save"),
        (OWN, "no: --resume-args", "no: scancel or kill"),
        (OWN | {"loop": Loop.SHOULD_STOP}, OWN_CODE, "yes: next call of should_stop()"),
        ({"loop": Loop.SHOULD_STOP}, OWN_CODE, "yes: next call of should_stop()"),
    ],
)
def test_an_order_is_accepted_or_refused(job, save, stop):
    view = JobView(**{"guards": ["stop", "checkpoint"], **job})
    for order, expected in ((Order.SAVE, save), (Order.STOP, stop)):
        answer, _, words = expected.partition(": ")
        reply = decide(order, view)
        assert reply.progress == (Progress.PENDING if answer == "yes" else Progress.FAILED)
        assert words in reply.text
    assert stop.startswith("yes") or "scancel or kill" in reply.text
