"""A hang is told from slow work, and is reported and ended on time."""

import pytest

from launch_safe.checkpoint import storage_groups
from launch_safe.distributed import connections, job
from launch_safe.launcher.monitor import hangs
from launch_safe.protocol.attempt import FailurePoint, ProcessState, RankStatus
from launch_safe.protocol.shm import Phase
from launch_safe.util.stacks import Frame

TORCH = "/site-packages/torch"


PLACES = {
    "barrier": [Frame(f"{TORCH}/distributed/distributed_c10d.py", "1", "barrier")],
    "get_rank": [Frame(f"{TORCH}/distributed/distributed_c10d.py", "1", "get_rank")],
    "backward": [Frame(f"{TORCH}/autograd/graph.py", "1", "_engine_run_backward")],
    "write": [Frame(f"{TORCH}/distributed/checkpoint/filesystem.py", "1", "_write_item")],
    "script": [Frame("train.py", "1", "main")],
    "store": [Frame(job.__file__, "1", job.Job.wait.__name__)],
    "recover": [Frame(job.__file__, "1", job.Job.once.__name__), Frame("shutil.py", "1", "rmtree")],
    "copy": [Frame(connections.__file__, "1", connections.FileChannel.receive.__name__)],
    "disk": [
        Frame(storage_groups.__file__, "1", storage_groups.measure.__name__),
        Frame(job.__file__, "1", "wait"),
    ],
    "nowhere": [],
}


def rank(place, phase=Phase.RUNNING, state=ProcessState.RUNNING, **more):
    return PLACES[place], {"phase": phase, "state": state, **more}


SAVING = Phase.SAVING


TRAINING = Phase.TRAINING


@pytest.mark.parametrize(
    ("ranks", "hung"),
    [
        ([rank("store", SAVING), rank("barrier")], True),
        ([rank("store", SAVING), rank("backward", TRAINING)], True),
        ([rank("copy", Phase.LOADING), rank("store", Phase.LOADING)], True),
        ([rank("script", SAVING, stalled=True), rank("barrier")], True),
        ([rank("barrier", SAVING), rank("nowhere", state=ProcessState.EXITED)], True),
        ([rank("store", SAVING), rank("nowhere", SAVING, ProcessState.SUSPENDED)], True),
        ([rank("script", stalled=True), rank("script", stalled=True)], True),
        ([rank("write", SAVING), rank("store", SAVING)], False),
        ([rank("write", SAVING), rank("nowhere", SAVING, ProcessState.SUSPENDED)], False),
        ([rank("write"), rank("write")], False),
        ([rank("recover", Phase.LOADING), rank("store", Phase.LOADING)], False),
        ([rank("disk", SAVING), rank("disk", SAVING)], False),
        ([rank("nowhere", SAVING), rank("store", SAVING)], False),
        ([rank("script"), rank("store", Phase.LEADING)], False),
        ([rank("script", TRAINING), rank("store", SAVING)], False),
        ([rank("script", SAVING, collectives=9), rank("barrier")], False),
        ([rank("backward", Phase.LEADING), rank("store", Phase.LEADING)], False),
        ([rank("get_rank", Phase.LEADING), rank("store", Phase.LEADING)], False),
    ],
)
def test_deadlock_or_slow_work(ranks, hung):
    statuses = [RankStatus(number, "n1", **fields) for number, (_, fields) in enumerate(ranks)]
    groups = hangs.group_by_stack(
        statuses, {number: frames for number, (frames, _) in enumerate(ranks)}
    )
    assert hangs.is_hung(groups) == hung


@pytest.mark.parametrize(
    ("others", "named"),
    [
        ([(6, True, True)], True),
        ([(5, True, True)], False),  # It has done its part in that collective.
        ([(6, True, False)], False),  # The others go on in a group of their own.
        ([(6, True, True), (5, False, False)], False),  # They wait for one that still works.
        ([], False),
    ],
)
def test_whether_a_rank_has_left_too_early(others, named):
    statuses = [RankStatus(0, "n1", ProcessState.EXITED, Phase.RUNNING, collectives=5)] + [
        RankStatus(
            1,
            "n1",
            ProcessState.RUNNING,
            Phase.RUNNING,
            collectives=count,
            stalled=some,
            stalled_in_world=world,
        )
        for count, some, world in others
    ]
    assert hangs.left_too_early(statuses) == statuses[:named]


def watch(ranks, seconds, warning=10, timeout=None, **common):
    """Check each second on ranks that make no progress. Return the decisions that act, by time."""
    statuses = [RankStatus(n, "n1", **fields, **common) for n, (_, fields) in enumerate(ranks)]
    groups = hangs.group_by_stack(statuses, dict(enumerate(frames for frames, _ in ranks)))
    state, found = hangs.HangState(), {}
    for now in range(seconds + 1):
        decision = hangs.check(state, statuses, hangs.Limits(warning, timeout, grace=30), now)
        if decision.needs_stacks:
            decision = hangs.diagnose(decision.state, statuses, groups)
        state = decision.state
        if decision.message or decision.result:
            found[now] = decision
        if decision.result:
            break
    return found


DEADLOCK = [rank("store", SAVING), rank("barrier")]
SLOW_SAVE = [rank("write", SAVING), rank("store", SAVING)]
ONE_LEFT = [
    rank("nowhere", state=ProcessState.EXITED),
    rank("barrier", collectives=1, stalled=True, stalled_in_world=True),
]
HANG, SLOW, ENDED = "a hang", "slow work", "a hang past its timeout"


@pytest.mark.parametrize(
    ("ranks", "more", "expected"),
    [
        (DEADLOCK, {}, {10: HANG, 20: HANG, 40: HANG}),
        (DEADLOCK, {"timeout": 25}, {10: HANG, 20: HANG, 25: ENDED}),
        (DEADLOCK, {"warning": None, "timeout": 5}, {5: ENDED}),
        (DEADLOCK, {"warning": None, "terminated": True}, {31: ENDED}),
        (DEADLOCK, {"warning": None, "terminated": True, "longest_step": 15}, {46: ENDED}),
        (SLOW_SAVE, {"timeout": 25}, {10: SLOW, 20: SLOW, 40: SLOW}),
        (SLOW_SAVE, {"warning": None, "terminated": True}, {31: SLOW}),
        (ONE_LEFT, {}, {8: "a rank has left"}),
        ([rank("script")], {"timeout": 5}, {}),
        ([rank("script", TRAINING)], {"timeout": 5}, {5: ENDED}),
        ([rank("script"), rank("script")], {"timeout": 5}, {}),
        ([rank("nowhere", state=ProcessState.EXITED)] * 2, {"timeout": 5}, {}),
    ],
)
def test_what_is_decided_when(ranks, more, expected):
    assert {now: each.reason for now, each in watch(ranks, 60, **more).items()} == expected


@pytest.mark.parametrize(("longest_step", "first_report"), [(0, 300), (100, 500)])
def test_default_warning_allows_for_long_steps(longest_step, first_report):
    assert min(watch(DEADLOCK, 500, None, longest_step=longest_step)) == first_report


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"timeout": 5}, (124, True, None)),
        ({"timeout": 5, "call": 1, "step": 7}, (124, True, FailurePoint(1, 7, "hang"))),
        ({"terminated": True}, (143, False, None)),
    ],
)
def test_result_of_a_hang(more, expected):
    (result,) = (each.result for each in watch(DEADLOCK, 60, None, **more).values())
    assert (result.code, result.restartable, result.point) == expected


def test_progress_after_a_report_is_announced():
    moved = [RankStatus(0, "n1", ProcessState.RUNNING, TRAINING, progress_count=1)]
    decision = hangs.check(watch(DEADLOCK, 10)[10].state, moved, hangs.Limits(10, None, 30), 11)
    assert decision.message == "the job makes progress again, after 10 s"


def test_progress_while_stacks_are_taken_is_no_hang():
    moved = [RankStatus(0, "n1", ProcessState.RUNNING, TRAINING, progress_count=1)]
    groups = hangs.group_by_stack(moved, {0: PLACES["barrier"]})
    assert hangs.diagnose(watch(DEADLOCK, 10)[10].state, moved, groups).reason == "progress"
