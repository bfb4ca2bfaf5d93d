"""The pause of a background save, against Trainer's own save and the peers, on one GPU."""

import importlib.util

import pytest
from harness import ROOT
from hosts import GPU, OURS, STOCK

pytest_plugins = ["hosts"]

# With Adam's state, 1 B parameters take 12 GB. The steps leave time for the write.
SIZE = "12 300 3" if GPU else "0.2 20 0.3"


@pytest.mark.timeout(1500)
def test_the_pause_is_a_fifth_of_trainers_own(hosts):
    def pause(launcher, saver):
        line = f"{launcher} --num_processes 1 {ROOT}/benchmarks/jobs/pause.py {saver} {SIZE}"
        (result,) = hosts.run(f"{line} && rm -rf out", timeout=400).lines("result ")
        return float(result.split()[1])

    peers = ["copy", "dcp", *(["dlrover"] if importlib.util.find_spec("dlrover") else [])]
    pauses = {saver: pause(STOCK, saver) for saver in ("trainer", *peers)}
    ours = pause(OURS, "trainer")
    print(f"pauses in seconds: launch-safe {ours}, and {pauses}")
    # Without a GPU the model is too small for its tensors to be most of the pause.
    assert ours <= (0.2 if GPU else 1) * pauses["trainer"]
    assert not GPU or all(ours <= pauses[peer] for peer in peers[1:])
