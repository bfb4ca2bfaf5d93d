"""What a launcher reads of its ranks, and sends to the lead."""

import time

from launch_safe.launcher.monitor.heartbeat import LocalRanks
from launch_safe.protocol import codec, events, reports
from launch_safe.protocol.attempt import Heartbeat, ProcessState, RankStatus
from launch_safe.protocol.shm import Phase


def test_old_sample_is_no_sign_of_a_wait(tmp_path):
    ranks = LocalRanks(str(tmp_path), "n1", [0, 1])
    ranks.begin_attempt()
    for own, age in zip(ranks.states, (-60, 60)):
        own.stalled_for, own.sampled_at = 5, time.time() - age
    assert [each.stalled for each in ranks.statuses()] == [True, False]


def test_heartbeat_carries_statuses_without_their_names():
    statuses = [RankStatus(3, "n1", ProcessState.SUSPENDED, Phase.SAVING, 1, 7, stalled=True)]
    text = codec.dumps(Heartbeat.of(1, statuses))
    assert "phase" not in text
    assert codec.loads(Heartbeat, text).statuses() == statuses


def test_ranks_event_is_recorded_with_its_own_time(tmp_path, monkeypatch):
    monkeypatch.setenv("_LAUNCH_SAFE_REPORTS", str(tmp_path))
    monkeypatch.setenv("RANK", "0")
    reports.event(event := events.Train(1, 0, 1e5, "/out", "mark", False))
    sent, recorded = time.time(), {}
    LocalRanks(str(tmp_path), "n1", [0]).read_reports(recorded.__setitem__)
    assert recorded[event] <= sent
