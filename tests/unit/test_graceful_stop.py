"""What a launcher does while its ranks stop, and when it stops waiting for them."""

import math

import pytest

from launch_safe.launcher.graceful_stop import Action, StopState, decide
from launch_safe.protocol.shm import Loop, Phase, RankState, StopReason

TRAINS = {"call": 1, "holds_sigterm": True}
AGREED = {**TRAINS, "stop": StopReason.TERMINATED}
SAVED = {**AGREED, "saved": True}
LOOP = {**SAVED, "call": 0, "stops_at_save": True}


def first_action(
    ranks, terminated=False, deadline=math.inf, scheduled=False, moves=False, save_at=None
):
    """Decide each second for two minutes. Return the first action that is no wait, with its time."""
    state, states = StopState(scheduled=scheduled), [RankState(**fields) for fields in ranks]
    for now in range(120):
        states[0].progress_count += moves
        save_in = save_at and save_at - now
        state, action, _ = decide(state, states, terminated, deadline - now, now, save_in)
        if action != Action.WAIT:
            return now, action
    return None


def during(phase):
    return {**TRAINS, "phase_number": list(Phase).index(phase)}


@pytest.mark.parametrize(
    ("ranks", "more", "expected"),
    [
        ([TRAINS], {}, None),
        ([TRAINS, {**TRAINS, "got_sigterm": True}], {}, (0, Action.PASS_ON_SIGTERM)),
        ([{"got_sigterm": True}], {}, (0, Action.INTERRUPT)),
        ([{}], {"deadline": 10}, (11, Action.WARN)),
        ([TRAINS], {"deadline": 10}, None),
        ([{"loop": Loop.SHOULD_STOP}], {"deadline": 10}, None),
        ([{"own_loop": True}], {"deadline": 10}, (11, Action.WARN)),
        ([{**LOOP, "stops_alone": True, "is_leaving": True}, {}], {}, (0, Action.END_OTHERS)),
        ([{**LOOP, "is_leaving": True}], {}, (61, Action.END_OTHERS)),
        ([LOOP], {}, None),
        ([LOOP], {"deadline": 100}, (97, Action.END_OTHERS)),
        ([SAVED], {}, (61, Action.KILL)),
        ([SAVED], {"deadline": 25}, (21, Action.KILL)),
        ([SAVED], {"deadline": 1}, (6, Action.KILL)),
        ([SAVED, AGREED], {}, None),
    ],
)
def test_without_a_sigterm_to_the_launcher(ranks, more, expected):
    assert first_action(ranks, **more) == expected


@pytest.mark.parametrize(
    ("rank", "more", "gives_up_at"),
    [
        (TRAINS, {}, 31),
        (TRAINS, {"moves": True}, None),
        ({**TRAINS, "longest_step": 20}, {}, 61),
        ({"call": 1}, {}, 0),  # The training has ended by itself.
        (AGREED, {}, None),
        # A hand-written loop, whose save then fails to come.
        (TRAINS, {"moves": True, "save_at": 10}, 15),
        (TRAINS, {"moves": True, "save_at": 20}, 0),
        (TRAINS, {"moves": True, "save_at": 20, "deadline": 90}, 0),
        (TRAINS, {"moves": True, "save_at": 20, "deadline": 90, "scheduled": True}, 78),
        (TRAINS, {"moves": True, "save_at": 80, "deadline": 90, "scheduled": True}, 0),
        (during(Phase.SAVING), {}, None),
        (during(Phase.EVALUATING), {}, 31),
        (during(Phase.EVALUATING), {"scheduled": True}, None),
    ],
)
def test_wait_for_a_save_after_sigterm(rank, more, gives_up_at):
    expected = None if gives_up_at is None else (gives_up_at, Action.INTERRUPT)
    assert first_action([rank], terminated=True, **more) == expected
