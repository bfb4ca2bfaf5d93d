"""A script that ends while a gloo thread is still at work exits with its own code."""

import signal

import pytest
from harness import in_matrix, stack

RUN = "ulimit -c 0; GLOO_SOCKET_IFNAME=lo launch-safe"


@pytest.mark.parametrize("version", [None, in_matrix("torch-2.1")])
def test_exit_codes_are_the_scripts_own(local, version):
    if version:
        local.use(stack(version))
    local.use_plain_python()
    result = local.run(f"{RUN} $S/teardown.py")
    codes = {
        "finished": 0,
        "failed": 3,
        "destroyed": 0,
        "in_exit_handler": 0,
        "peer_never_comes": 0,
    }
    assert result.json() == codes
    assert not result.lines("Traceback")


@pytest.mark.matrix
def test_without_the_guard_the_script_aborts(local):
    local.use_plain_python()
    result = local.run(f"{RUN} --no-guard teardown $S/teardown.py")
    assert result.json()["finished"] == result.json()["in_exit_handler"] == -signal.SIGABRT
    assert result.lines("terminate called without an active exception")


@pytest.mark.matrix
def test_without_the_guard_the_oldest_torch_hangs_in_destroy_process_group(local):
    local.use(stack("torch-2.1"))
    result = local.run(f"{RUN} --no-guard teardown $S/teardown.py")
    assert result.json()["destroyed"] == -signal.SIGALRM
