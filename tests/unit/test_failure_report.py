"""Faults under NCCL are blamed on the right rank."""

from datetime import timedelta

import pytest
from torch.distributed import TCPStore

from launch_safe.launcher.monitor import failure_report
from launch_safe.launcher.monitor.heartbeat import LocalRanks
from launch_safe.launcher.processes import Spec
from launch_safe.protocol import reports
from launch_safe.protocol.attempt import AttemptResult, ExceptionReport, Failure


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
    ranks.states[0].stalled_for = stalled_for
    stderr = (
        "terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  "
        f"[Rank 0] NCCL watchdog thread terminated with exception: {message}\n"
    )
    failure = failure_report.of_exit(
        Spec("rank 0", [], {}), -6, "n1", ranks, False, stderr * bool(message)
    )
    assert failure.how.startswith(how)
    assert failure.error.collateral == (how == "lost its")
    assert failure.error.summary == (f"c10::DistBackendError: {message}" if message else "")


def test_timeout_on_the_store_is_the_absent_ranks_fault():
    store = TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=30))
    with pytest.raises(RuntimeError) as raised:
        store.wait(["0"], timedelta(seconds=0.01))
    assert reports.is_timeout(raised.value)


def test_exceptions_message_stays_out_of_the_event_and_the_debug_log():
    error = ExceptionReport("ValueError", "ValueError: secret", "t.py:1", "secret\n")
    result = AttemptResult.of(Failure(0, "n1", "rank 0", 1, "failed", error))
    assert "secret" not in repr((result, failure_report.explain(result, [], "", False)))
