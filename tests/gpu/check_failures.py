"""A rank dies, stalls or leaves, or its GPU fails. The job ends soon, and names that rank."""

import re
import time

import pytest
from hosts import BACKEND, GPU, needs_gpu

pytest_plugins = ["hosts"]

LOOP = "$JOBS/loop.py"
HANG = "--hang-timeout 20"
# The promise is 15 s, but other checks share the machine and the GPU.
SOON = 30


def ended(hosts, words, code="fails", within=SOON):
    """The job's output, once it has ended in time."""
    text = hosts.launch(f"--multi_gpu {words}", code).text
    assert time.time() - float((hosts.folder / "fault-time").read_text()) < within
    return text


@pytest.mark.parametrize(
    ("arguments", "environment", "culprit"),
    [
        ("--timeout 20", {}, 1),
        ("--ddp-timeout 20", {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500"}, 1),
        ("--timeout 20 --rank 0 --step 0", {}, 0),
        pytest.param("--timeout 20", {"TORCH_NCCL_BLOCKING_WAIT": "1"}, 1, marks=needs_gpu),
    ],
    ids=["group", "ddp_timeout", "first_collective", "blocking_wait"],
)
def test_a_timeout_names_the_rank_that_did_not_come(hosts, arguments, environment, culprit):
    hosts.env |= environment
    # By default NCCL's watchdog waits another minute for its dump before it aborts.
    text = ended(hosts, f"{LOOP} load_batch {arguments}", within=20 + SOON + (70 if GPU else 0))
    assert re.search(
        rf"timed out in a collective while rank {culprit} \S+ is in `load_batch`", text
    )
    assert "failed first" not in text


def test_a_stalled_rank_is_named_and_the_restart_has_the_gpus_memory(hosts):
    result = hosts.launch(f"--multi_gpu {HANG} --max_restarts 1 {LOOP} load_batch --fill-memory")
    assert re.search(r"no progress .*rank 1 \S+ is in `load_batch`", result.text)
    assert len(result.lines(f"finished with 2 over {BACKEND}")) == 2


@needs_gpu
def test_a_stuck_gpu_ends_the_job(hosts):
    text = ended(hosts, f"{HANG} {LOOP} stuck_gpu", code=124, within=20 + SOON)
    assert re.search(r"no progress .*ranks 0, 1 \S+ wait for a queued collective", text)
    assert 'loop.py", line' in text


def test_a_killed_rank(hosts):
    text = ended(hosts, f"{LOOP} kill", code=137)
    assert re.search(r"rank 1 \S+ was killed by SIGKILL.*; the job has ended", text)


def test_a_rank_that_leaves_with_0(hosts):
    assert re.search(r"rank 1 \S+ exited with 0 before a collective", ended(hosts, f"{LOOP} leave"))


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("exception", "ValueError: planted"),
        pytest.param("out_of_memory", "CUDA out of memory", marks=needs_gpu),
        pytest.param("device_assert", "device-side assert triggered", marks=needs_gpu),
    ],
)
def test_an_error_is_in_the_report(hosts, fault, error):
    text = ended(hosts, f"{LOOP} {fault}")
    report = re.search(r"(?s)rank 1 \S+ failed first.*; the job has ended", text)
    assert report and error in report[0]
