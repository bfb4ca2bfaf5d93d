import signal

RUN = "GLOO_SOCKET_IFNAME=lo launch-safe"


def test_exit_codes_are_the_scripts_own(local):
    twin = local.start(f"ulimit -c 0; {RUN} --no-guard teardown $S/teardown.py")
    result = local.run(f"{RUN} $S/teardown.py")
    codes = {"finished": 0, "failed": 3, "in_exit_handler": 0, "peer_never_comes": 0}
    assert result.json() == codes
    assert not result.lines("Traceback")

    off = twin.wait()
    assert off.json()["finished"] == off.json()["in_exit_handler"] == -signal.SIGABRT
    assert off.lines("terminate called without an active exception")
