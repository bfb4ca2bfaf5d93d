"""A script that ends while a gloo thread is still at work exits with its own code."""

import signal

RUN = "ulimit -c 0; GLOO_SOCKET_IFNAME=lo launch-safe"


def test_exit_codes_are_the_scripts_own(local):
    local.use_plain_python()
    result = local.run(f"{RUN} $S/teardown.py")
    codes = {"finished": 0, "failed": 3, "in_exit_handler": 0, "peer_never_comes": 0}
    assert result.json() == codes
    assert not result.lines("Traceback")


def test_without_the_guard_the_script_aborts(local):
    local.use_plain_python()
    result = local.run(f"{RUN} --no-guard teardown $S/teardown.py")
    assert result.json()["finished"] == result.json()["in_exit_handler"] == -signal.SIGABRT
    assert result.lines("terminate called without an active exception")
