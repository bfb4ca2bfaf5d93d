"""A deadlock is told from slow work, and faults under NCCL are blamed on the right rank."""

import json
import re
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
from harness import until
from torch.distributed import TCPStore

from launch_safe.checkpoint import storage
from launch_safe.coordination import board, job, link, reports
from launch_safe.coordination.stacks import Frame
from launch_safe.guards import flight_recorder, progress
from launch_safe.launcher.processes import Spec
from launch_safe.launcher.watch import diagnosis, failures, likeness
from launch_safe.launcher.watch.ranks import HAS_EXITED, IS_STOPPED, RUNS, Ranks, Sign

JOB = "launch-safe --preload --num_processes 2"


def attempts(result):
    """The log without its host names, cut after each attempt's last line."""
    text = re.sub(r"(ranks? [0-9, ]*[0-9]) \([^)]*\)", r"\1", result.text)
    return re.findall(r"(?s).*?(?:; restart \d+ of \d+|; the job has ended)\n", text)


def test_faults_as_they_look_under_nccl(local):
    line = (
        f"{JOB} --hang-timeout 3 --max_restarts 2 $S/queued.py stuck watchdog_timeout device_assert"
    )
    stuck, timeout, device = attempts(local.run(line, code=134))
    assert "s: ranks 0, 1 wait for a queued collective in `item`" in stuck
    assert "a GPU or a link may be stuck" in stuck
    assert "failed first" not in timeout and "SIGABRT" not in timeout
    assert re.search(r"rank 1:\n.*\n.*\n.*in load_batch\n", timeout)
    assert "rank 0 timed out in a collective while rank 1 is in `load_batch`; restart" in timeout
    report = device.partition("rank 1 failed first:")[2]
    assert "in load_batch" in report or "in abort" in report
    assert "Assertion `i < n` failed.\nc10::DistBackendError: CUDA error: device-side" in report


@pytest.mark.matrix
def test_stall_in_a_subgroup_and_a_timeout_over_gloo(local):
    flags = "--preload --hang-timeout 3 --max_restarts 1 --num_processes"
    (subgroup,) = attempts(local.run(f"launch-safe {flags} 3 $S/queued.py subgroup own_work"))
    assert "rank 0 waits for a queued collective in `item`" in subgroup
    assert "ranks 1, 2 are in `load_batch`" in subgroup
    (timeout,) = attempts(local.run(f"{JOB} $S/queued.py gloo_timeout", code=1))
    assert "rank 0 timed out in a collective while rank 1 is in `load_batch`; the job" in timeout


@pytest.mark.matrix
def test_rank_that_leaves_without_an_error_for_its_peers(local):
    try:
        (report,) = attempts(local.run(f"{JOB} $S/queued.py leave", code=1, timeout=50))
    finally:
        local.run("kill $(cat child)", None)
    assert "rank 1 exited with 0 before a collective that the others entered; the job" in report


@pytest.mark.matrix
def test_rank_that_works_on_after_the_others_have_left(local):
    result = local.run(f"{JOB} --hang-timeout 3 $S/queued.py last_rank_works_on")
    assert not result.lines("no progress")


def test_ranks_that_disagree_on_a_save(local):
    (report,) = attempts(local.run(f"{JOB} --hang-timeout 3 $S/deadlocks.py save", code=124))
    assert "this is a deadlock" in report
    assert re.search(r"after step 2: .*rank 0 waits .* while saving", report)
    assert re.search(r"after step 2: .*rank 1 waits ", report)


@pytest.mark.matrix
def test_ranks_that_disagree_on_a_save_are_an_error_without_a_timeout(local):
    line = f"{JOB} --max_restarts 1 $S/deadlocks.py slow_steps last_rank_saves"
    text = re.sub(r" \([^)]*\)", "", local.run(line, code=1).text)
    named = re.findall(r"rank (.) began to save checkpoint-2, and rank (.) went on without", text)
    assert named == [("0", "1"), ("1", "0")]


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("fault", "ending"), [("in_save", "after SIGTERM, no progress"), ("slow_save", "stopped by")]
)
def test_sigterm_ends_a_deadlocked_save_and_waits_for_a_slow_one(local, fault, ending):
    local.env["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "3"
    job = local.start(f"exec {JOB} --max_restarts 1 $S/deadlocks.py {fault}")
    until(lambda: "rank 0 saves" in job.text)
    job.process.terminate()
    result = job.wait(143, timeout=40)
    assert result.lines(ending) and not result.lines("restart 1")
    assert (local.folder / fault / "checkpoint-1").exists() == (fault == "slow_save")


@pytest.mark.matrix
def test_deadlocks_before_and_after_the_training(local):
    line = f"{JOB} --hang-timeout 5 --max_restarts 1 $S/deadlocks.py block evaluate"
    block, evaluation = attempts(local.run(line, code=124))
    assert "rank 1 waits for other ranks while in main_process_first" in block
    assert "rank 0 waits in `barrier`" in block
    assert re.search(r"rank 0 waits .* while evaluating", evaluation)
    assert "rank 1 waits in `barrier`" in evaluation


@pytest.mark.matrix
def test_zero3_model_saved_by_one_rank_without_the_guard(local):
    line = f"{JOB} --no-guard checkpoint --hang-timeout 15 $S/deadlocks.py zero3"
    (report,) = attempts(local.run(line, code=124, timeout=200))
    assert re.search(r"rank 0 waits .* while saving", report)
    assert "rank 1 waits in `barrier`" in report and "in save_model" in report


TORCH = "/site-packages/torch"
PLACES = {
    "barrier": [Frame(f"{TORCH}/distributed/distributed_c10d.py", "1", "barrier")],
    "get_rank": [Frame(f"{TORCH}/distributed/distributed_c10d.py", "1", "get_rank")],
    "backward": [Frame(f"{TORCH}/autograd/graph.py", "1", "_engine_run_backward")],
    "write": [Frame(f"{TORCH}/distributed/checkpoint/filesystem.py", "1", "_write_item")],
    "script": [Frame("train.py", "1", "main")],
    "store": [Frame(job.__file__, "1", job.Job.wait.__name__)],
    "recover": [Frame(job.__file__, "1", job.Job.once.__name__), Frame("shutil.py", "1", "rmtree")],
    "copy": [Frame(link.__file__, "1", link.Link.receive.__name__)],
    "disk": [Frame(storage.__file__, "1", storage.ask.__name__), Frame(job.__file__, "1", "wait")],
    "nowhere": [],
}


def rank(place, phase=board.RUNNING, state=RUNS, **more):
    return PLACES[place], {"phase": phase, "state": state, **more}


SAVING, TRAINING = board.SAVING, board.TRAINING


@pytest.mark.parametrize(
    ("ranks", "hung"),
    [
        ([rank("store", SAVING), rank("barrier")], True),
        ([rank("store", SAVING), rank("backward", TRAINING)], True),
        ([rank("copy", board.LOADING), rank("store", board.LOADING)], True),
        ([rank("script", SAVING, stalled=True), rank("barrier")], True),
        ([rank("barrier", SAVING), rank("nowhere", state=HAS_EXITED)], True),
        ([rank("store", SAVING), rank("nowhere", SAVING, IS_STOPPED)], True),
        ([rank("script", stalled=True), rank("script", stalled=True)], True),
        ([rank("write", SAVING), rank("store", SAVING)], False),
        ([rank("write", SAVING), rank("nowhere", SAVING, IS_STOPPED)], False),
        ([rank("write"), rank("write")], False),
        ([rank("recover", board.LOADING), rank("store", board.LOADING)], False),
        ([rank("disk", SAVING), rank("disk", SAVING)], False),
        ([rank("nowhere", SAVING), rank("store", SAVING)], False),
        ([rank("script"), rank("store", board.LEADING)], False),
        ([rank("script", TRAINING), rank("store", SAVING)], False),
        ([rank("script", SAVING, collectives=9), rank("barrier")], False),
        ([rank("backward", board.LEADING), rank("store", board.LEADING)], False),
        ([rank("get_rank", board.LEADING), rank("store", board.LEADING)], False),
    ],
)
def test_deadlock_or_slow_work(ranks, hung):
    signs = [Sign(number, "n1", **fields) for number, (_, fields) in enumerate(ranks)]
    groups = likeness.groups(signs, {number: frames for number, (frames, _) in enumerate(ranks)})
    assert diagnosis.is_hung(groups) == hung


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
    signs = [Sign(0, "n1", HAS_EXITED, board.RUNNING, collectives=5)] + [
        Sign(1, "n1", RUNS, board.RUNNING, collectives=count, stalled=some, stalled_in_world=world)
        for count, some, world in others
    ]
    assert diagnosis.left_too_early(signs) == signs[:named]


def nccl_recorder(monkeypatch, dump):
    monkeypatch.setattr(flight_recorder, "_SHORTEST_STALL", 0)
    c10d = SimpleNamespace(**({"_dump_nccl_trace_json": dump} if dump else {}))
    torch = SimpleNamespace(
        _C=SimpleNamespace(_distributed_c10d=c10d), version=SimpleNamespace(hip=None)
    )
    return flight_recorder.of_nccl(torch)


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
    ranks = Ranks(str(tmp_path), "n1", [0, 1])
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
    ranks = Ranks(str(tmp_path), "n1", [0])
    ranks.begin_attempt()
    ranks.boards[0].stalled_for = stalled_for
    stderr = (
        "terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  "
        f"[Rank 0] NCCL watchdog thread terminated with exception: {message}\n"
    )
    failure = failures.of_exit(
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
