"""`ddp_timeout` reaches every process group that has no timeout of its own."""

import pytest
from harness import GUARDED_PYTHON, shared_job

RUN = f"GLOO_SOCKET_IFNAME=lo {GUARDED_PYTHON} $S/timeouts.py"
EXPIRES = "Timed out waiting 3000ms"
GUARDED = {
    "zero": {"world": EXPIRES, "zero": EXPIRES},
    "cpu_path": {"world": EXPIRES, "later": EXPIRES, "own": 900},
    "made_before": {"world": EXPIRES, "earlier": EXPIRES, "own": 900, "changed": 900},
    "own_world": {"own": 900},
    "never": {"world": 3650 * 86400},
}
UNGUARDED = {
    "zero": {"world": 600, "zero": 1800},
    "cpu_path": {"world": 1800, "later": 1800, "own": 900},
    "made_before": {"world": 1800, "earlier": 1800, "own": 900, "changed": 900},
}


@shared_job
def guarded(local):
    return local.run(f"{RUN} zero cpu_path made_before own_world not_set never")


@shared_job
def unguarded(local):
    return local.run(f"LAUNCH_SAFE_NO_GUARD=ddp_timeout {RUN} cpu_path made_before not_set zero")


@pytest.mark.parametrize("case", GUARDED)
def test_timeout_of_each_group(guarded, case):
    assert guarded.json()[case] == GUARDED[case]


@pytest.mark.matrix
def test_nothing_changes_if_it_is_not_set(guarded, unguarded):
    assert guarded.json()["not_set"] == unguarded.json()["not_set"]


def test_nothing_is_printed(guarded):
    assert not guarded.lines("launch-safe:")


@pytest.mark.parametrize("case", UNGUARDED)
@pytest.mark.matrix
def test_without_the_guard_groups_keep_their_defaults(unguarded, case):
    assert unguarded.json()[case] == UNGUARDED[case]
