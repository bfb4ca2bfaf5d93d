from launch_safe.launcher.worker_spec import STUB_FOLDER

# The guards as a rank has them, without the seconds that a launcher takes to start.
RUN = f"PYTHONPATH={STUB_FOLDER} GLOO_SOCKET_IFNAME=lo python $S/timeouts.py"
EXPIRES = "Timed out waiting 3000ms"


def test_it_reaches_every_group_without_a_timeout_of_its_own(local):
    twin = local.start(f"LAUNCH_SAFE_NO_GUARD=ddp_timeout {RUN} cpu_path made_before not_set zero")
    result = local.run(f"{RUN} zero cpu_path made_before own_world not_set never")
    off = twin.wait().json()
    assert result.json() == {
        "zero": {"world": EXPIRES, "zero": EXPIRES},
        "cpu_path": {"world": EXPIRES, "later": EXPIRES, "own": 900},
        "made_before": {"world": EXPIRES, "earlier": EXPIRES, "own": 900, "changed": 900},
        "own_world": {"own": 900},
        "not_set": off["not_set"],
        "never": {"world": 3650 * 86400},
    }
    assert not result.lines("launch-safe:")

    assert off["zero"] == {"world": 600, "zero": 1800}
    assert off["cpu_path"] == {"world": 1800, "later": 1800, "own": 900}
    assert off["made_before"] == {"world": 1800, "earlier": 1800, "own": 900, "changed": 900}
