"""A deadlock is told from slow work, and faults under NCCL are blamed on the right rank."""

import json
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
from torch.distributed import TCPStore

from launch_safe.checkpoint import storage_groups
from launch_safe.distributed import connections, job
from launch_safe.guards import progress
from launch_safe.launcher.monitor import failure_report, hangs, stack_groups
from launch_safe.launcher.monitor.heartbeat import LocalRanks
from launch_safe.launcher.processes import Spec
from launch_safe.protocol import reports
from launch_safe.protocol.attempt import HAS_EXITED, IS_STOPPED, RUNS, RankStatus
from launch_safe.protocol.shm import Phase
from launch_safe.runtime import collectives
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


def rank(place, phase=Phase.RUNNING, state=RUNS, **more):
    return PLACES[place], {"phase": phase, "state": state, **more}


SAVING, TRAINING = Phase.SAVING, Phase.TRAINING


@pytest.mark.parametrize(
    ("ranks", "hung"),
    [
        ([rank("store", SAVING), rank("barrier")], True),
        ([rank("store", SAVING), rank("backward", TRAINING)], True),
        ([rank("copy", Phase.LOADING), rank("store", Phase.LOADING)], True),
        ([rank("script", SAVING, stalled=True), rank("barrier")], True),
        ([rank("barrier", SAVING), rank("nowhere", state=HAS_EXITED)], True),
        ([rank("store", SAVING), rank("nowhere", SAVING, IS_STOPPED)], True),
        ([rank("script", stalled=True), rank("script", stalled=True)], True),
        ([rank("write", SAVING), rank("store", SAVING)], False),
        ([rank("write", SAVING), rank("nowhere", SAVING, IS_STOPPED)], False),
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
    signs = [RankStatus(number, "n1", **fields) for number, (_, fields) in enumerate(ranks)]
    groups = stack_groups.group_by_stack(
        signs, {number: frames for number, (frames, _) in enumerate(ranks)}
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
    signs = [RankStatus(0, "n1", HAS_EXITED, Phase.RUNNING, collectives=5)] + [
        RankStatus(
            1, "n1", RUNS, Phase.RUNNING, collectives=count, stalled=some, stalled_in_world=world
        )
        for count, some, world in others
    ]
    assert hangs.left_too_early(signs) == signs[:named]


def nccl_recorder(monkeypatch, dump):
    monkeypatch.setattr(collectives, "_SHORTEST_STALL", 0)
    c10d = SimpleNamespace(**({"_dump_nccl_trace_json": dump} if dump else {}))
    torch = SimpleNamespace(
        _C=SimpleNamespace(_distributed_c10d=c10d), version=SimpleNamespace(hip=None)
    )
    return collectives.of_nccl(torch)


def test_nccl_status_shows_progress_and_stalls(monkeypatch):
    row = {}

    def dump(includeCollectives=True):
        assert not includeCollectives  # The entries would query CUDA events.
        return json.dumps({"pg_status": {"3": row}}).encode()

    recorder, seen = nccl_recorder(monkeypatch, dump), []
    # At the end, an earlier receive finishes after the last one.
    for queued, finished in ((1, -1), (1, 1), (1, 1), (3, 1), (3, 1), (3, 3), (3, 2)):
        row.update(last_enqueued_collective=str(queued), last_completed_collective=str(finished))
        seen.append((recorder.update(), recorder.stalled_for() > 0))
    assert [moved for moved, _ in seen] == [True, True, False, True, False, True, True]
    assert [stalled for _, stalled in seen] == [True, False, False, True, True, False, False]


@pytest.mark.parametrize("dump", [None, lambda: b"{}", lambda **_: b"{}", lambda **_: b"\x80"])
def test_missing_or_changed_recorder_reports_nothing(monkeypatch, dump):
    recorder = nccl_recorder(monkeypatch, dump)
    assert not recorder.update() and not recorder.stalled_for()


def test_a_gpu_rank_waits_by_its_queue_and_not_by_its_stack(monkeypatch):
    """`status` names as slowest the rank that waits least."""
    sampler = progress._Sampler.__new__(progress._Sampler)
    sampler._main, sampler._torch = 0, SimpleNamespace(cuda=SimpleNamespace(is_initialized=object))
    for place, unfinished in (("backward", []), ("write", []), ("script", [7])):
        monkeypatch.setattr(progress, "_frames", lambda _, place=place: PLACES[place])
        sampler._nccl = SimpleNamespace(unfinished=unfinished)
        assert sampler._waits() == bool(unfinished)


def test_old_sample_is_no_sign_of_a_wait(tmp_path):
    ranks = LocalRanks(str(tmp_path), "n1", [0, 1])
    ranks.begin_attempt()
    for own, age in zip(ranks.boards, (-60, 60)):
        own.stalled_for, own.sampled_at = 5, time.time() - age
    assert [sign.stalled for sign in ranks.signs()] == [True, False]


@pytest.mark.parametrize(
    ("message", "stalled_for", "how"),
    [
        ("NCCL error: remote process exited or there was a network error", 60, "lost its"),
        ("CUDA error: an illegal memory access was encountered", 60, "was killed by SIGABRT"),
        (None, 600, "timed out"),
        (None, 0, "was killed by SIGABRT"),
    ],
)
def test_whose_fault_an_abort_is(tmp_path, message, stalled_for, how):
    ranks = LocalRanks(str(tmp_path), "n1", [0])
    ranks.begin_attempt()
    ranks.boards[0].stalled_for = stalled_for
    stderr = (
        "terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  "
        f"[Rank 0] NCCL watchdog thread terminated with exception: {message}\n"
    )
    failure = failure_report.of_exit(
        Spec("rank 0", [], {}), -6, "n1", ranks, False, stderr * bool(message)
    )
    assert failure.how.startswith(how)
    assert failure.collateral == (how == "lost its")
    assert failure.summary == (f"c10::DistBackendError: {message}" if message else "")


def test_timeout_on_the_store_is_the_absent_ranks_fault():
    store = TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=30))
    with pytest.raises(RuntimeError) as raised:
        store.wait(["0"], timedelta(seconds=0.01))
    assert reports.is_timeout(raised.value)
