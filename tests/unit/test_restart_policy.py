"""What follows an attempt: a restart, a requeue or the exit."""

from signal import SIGINT, SIGTERM

import pytest

from launch_safe.cluster.base import JobInfo
from launch_safe.launcher.command import Options
from launch_safe.launcher.restart_policy import Action, AttemptEnd, decide_requeue, decide_restart
from launch_safe.protocol import events
from launch_safe.protocol.attempt import AttemptResult, FailurePoint
from launch_safe.protocol.shm import StopReason
from launch_safe.runs.history import History
from launch_safe.runs.state_folder import Entry

POINT = FailurePoint(1, 7, "ValueError")
CRASH = AttemptResult(3, restartable=True, point=POINT)
STOP, PREEMPTED = map(AttemptResult.of_stop, (StopReason.DEADLINE, StopReason.TERMINATED))
PLAN = events.Plan("run", "7", 0, "t.py", 1, [], ["checkpoint"], "", "", "", "", "")
COMMIT = events.Commit("/out/checkpoint-5", 5, 1, 0.1)
UNRESUMABLE = events.Unresumable("why", 5, 1)
BATCH = JobInfo("7")
EXIT, RESTART, REQUEUE = Action.EXIT, Action.RESTART, Action.REQUEUE


@pytest.mark.parametrize(
    ("result", "state", "action", "reason"),
    [
        (CRASH, {}, RESTART, "restarts left"),
        (CRASH, {"restart": 1}, RESTART, "restarts left"),
        (CRASH, {"restart": 2}, EXIT, "no restarts left"),
        (CRASH, {"previous_point": POINT}, EXIT, "the failure repeats"),
        (CRASH, {"previous_point": FailurePoint(1, 7, "hang")}, RESTART, "restarts left"),
        (CRASH, {"previous_point": FailurePoint(1, 6, "ValueError")}, RESTART, "restarts left"),
        (AttemptResult(3, restartable=True), {"restart": 1}, RESTART, "restarts left"),
        (CRASH, {"all_exited": False}, EXIT, "ranks still run"),
        (CRASH, {"launcher_lost": True}, EXIT, "a launcher is lost"),
        (CRASH, {"ending_signals": {SIGINT}}, EXIT, "told to end"),
        (CRASH, {"for_good": True, "can_move": True}, EXIT, "told to end"),
        (AttemptResult(126), {}, EXIT, "not restartable"),
        (CRASH, {"can_move": True, "previous_point": POINT}, Action.MOVE, "a node is bad"),
        (CRASH, {"can_move": True, "restart": 2}, EXIT, "no restarts left"),
    ],
)
def test_restart(result, state, action, reason):
    decision = decide_restart(AttemptEnd(result, max_restarts=2, **state))
    assert (decision.action, decision.code, decision.reason) == (action, result.code, reason)


def requeue(result, recorded=(COMMIT,), job=BATCH, supervised=False, received=(), **options):
    history = History(Entry(1, 0, event) for event in (PLAN, *recorded))
    end = AttemptEnd(result, ending_signals=frozenset(received))
    return decide_requeue(end, history, Options(**{"requeue": True, **options}), job, supervised)


@pytest.mark.parametrize(
    ("result", "state", "expected"),
    [
        (STOP, {}, (REQUEUE, 75, "requeues left")),
        (PREEMPTED, {}, (REQUEUE, 143, "requeues left")),
        (AttemptResult(143, signal=SIGTERM), {}, (REQUEUE, 143, "requeues left")),
        (AttemptResult(130, signal=SIGINT), {}, (EXIT, 130, "the job was not stopped")),
        (AttemptResult(0), {}, (EXIT, 0, "the job was not stopped")),
        (CRASH, {"received": [SIGTERM]}, (EXIT, 3, "the job was not stopped")),
        (AttemptResult(76), {}, (EXIT, 76, "the job was not stopped")),
        (AttemptResult(76), {"supervised": True}, (EXIT, 1, "the job was not stopped")),
        (STOP, {"supervised": True}, (EXIT, 76, "the wrapper requeues")),
        (PREEMPTED, {"supervised": True}, (EXIT, 77, "the wrapper requeues")),
        (STOP, {"supervised": True, "received": [SIGTERM]}, (EXIT, 77, "the wrapper requeues")),
        (STOP, {"requeue": False}, (EXIT, 75, "requeues are off")),
        (STOP, {"job": None}, (EXIT, 75, "requeues are off")),
        (STOP, {"job": JobInfo("7", batch=False)}, (EXIT, 75, "requeues are off")),
        (STOP, {"job": JobInfo("7", requeues=100)}, (EXIT, 75, "no requeues left")),
        (STOP, {"recorded": []}, (REQUEUE, 75, "requeues left")),
        (STOP, {"recorded": [PLAN]}, (EXIT, 75, "no progress")),
        (STOP, {"recorded": [UNRESUMABLE]}, (EXIT, 75, "not resumable")),
    ],
)
def test_requeue(result, state, expected):
    decision = requeue(result, **state)
    assert (decision.action, decision.code, decision.reason) == expected


@pytest.mark.parametrize("supervised", [False, True])
@pytest.mark.parametrize("result", [STOP, PREEMPTED, AttemptResult(143, signal=SIGTERM)])
def test_no_requeue_once_a_stop_is_ordered(result, supervised):
    end, history = AttemptEnd(result, for_good=True), History([Entry(1, 0, COMMIT)])
    decision = decide_requeue(end, history, Options(requeue=True), BATCH, supervised)
    assert (decision.action, decision.code) == (EXIT, 143)


@pytest.mark.parametrize(
    ("result", "state", "ending"),
    [
        (STOP, {"requeue": False}, "with --resume and the output folder /out"),
        (STOP, {"requeue": False, "recorded": []}, "have it load what it saved"),
        (STOP, {"recorded": [UNRESUMABLE]}, "no later attempt could resume from this stop"),
        (STOP, {"recorded": [UNRESUMABLE], "requeue": False}, None),
        (PREEMPTED, {"requeue": False}, None),
    ],
)
def test_advice_after_a_stop(result, state, ending):
    message = requeue(result, **state).message
    assert message.endswith(ending) if ending else not message
