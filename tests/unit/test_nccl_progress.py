"""A rank reads its progress and its waits from NCCL's queue."""

import json
from types import SimpleNamespace

import pytest

from launch_safe.guards import progress
from launch_safe.runtime import collectives
from launch_safe.util.stacks import Frame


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
    backward = Frame("/site-packages/torch/autograd/graph.py", "1", "_engine_run_backward")
    write = Frame("/site-packages/torch/distributed/checkpoint/filesystem.py", "1", "_write_item")
    for frame, unfinished in ((backward, []), (write, []), (Frame("train.py", "1", "main"), [7])):
        monkeypatch.setattr(progress, "_frames", lambda _, frame=frame: [frame])
        sampler._nccl = SimpleNamespace(unfinished=unfinished)
        assert sampler._waits() == bool(unfinished)
