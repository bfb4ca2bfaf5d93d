"""`launch-safe doctor`: planted faults on the cluster, and the judging as pure functions."""

import errno
import itertools
import os
import subprocess
import sys
import time

import pytest
from harness import BIN, ROOT

from launch_safe.cli.doctor import _launch_flags
from launch_safe.doctor import disks, hosts, libraries, speed
from launch_safe.doctor.crew import failure
from launch_safe.doctor.isolate import Child, within
from launch_safe.guards import GUARDS
from launch_safe.protocol.exit_codes import LaunchError


def test_help_imports_no_torch():
    argv = [sys.executable, "-X", "importtime", BIN / "launch-safe", "doctor", "--help"]
    result = subprocess.run(argv, capture_output=True, text=True, cwd=ROOT, check=True)
    assert "--drill" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported and "torch" not in imported


def test_no_word_can_become_the_script():
    flags = _launch_flags(["--num_processes", "2", "-q", "--cpu", "train.py"])
    assert flags == ["--num_processes=2", "-q", "--cpu=train.py"]  # which argparse refuses
    for words in (["out"], ["--num_processes", "2", "out"]):
        with pytest.raises(LaunchError, match="--output-dir"):
            _launch_flags(words)


def test_a_stuck_disk_operation_times_out():
    with pytest.raises(OSError, match="no answer") as caught:
        within(0.05, "waiting", lambda: time.sleep(1))
    assert caught.value.errno == errno.ETIMEDOUT


@pytest.mark.parametrize(
    ("fault", "seconds", "text"),
    [
        (lambda: time.sleep(30), 0.5, "no end after 0.5 s, with rank 1 still adding"),
        (lambda: os.kill(os.getpid(), 9), 30, "rank 1 failed while adding: the process died: Kill"),
        (lambda: 1 / 0, 30, "rank 1 failed while adding: ZeroDivisionError"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_check_that_hangs_or_dies_is_explained(fault, seconds, text):
    def work():
        yield {"stage": "adding"}
        fault()

    with Child(work) as child:
        facts = child.watch(seconds, lambda: False, speaks=False)
    assert text in failure([{"done": True}, {**facts, "who": "rank 1"}], seconds)


def test_the_cause_is_blamed_before_its_victims():
    victim = {"who": "rank 0", "stage": "adding", "error": "reset", "collateral": True}
    assert failure([victim, {**victim, "who": "rank 1", "collateral": False}], 1)[:6] == "rank 1"


@pytest.mark.parametrize(
    ("speeds", "slow"),
    [
        ([9, 1, 1], ["n2"]),
        ([9, 9, 9, 1, 1], ["n4"]),
        ([9, 1, 9, 9], None),  # One bad try: both ends are fast with their other partner.
        ([9, 4, 3, 5], None),
        ([1], None),
    ],
)
def test_slow_node(speeds, slow):
    nodes = max(len(speeds), 2)
    links = [{"hosts": [f"n{n}", f"n{(n + 1) % nodes}"], "speed": s} for n, s in enumerate(speeds)]
    findings = speed.judge_all_reduce({"error": None, "links": links})
    assert [finding.hosts for finding in findings] == ([slow] if slow else [])


def rank(number, name="A100", **more):
    device = "cuda:0" if name else "cpu"
    facts = {"rank": number, "host": f"n{number}", "device": device, "device_name": name}
    return {**facts, "granted_gpus": False, "flops": 100, **more}


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([rank(0), rank(1, flops=80)], []),
        ([rank(0), rank(1, flops=50)], [("warning", ["n1"])]),
        ([rank(0, None), rank(1, None, flops=50)], []),
        ([rank(0), rank(1), rank(2, "V100", flops=30)], [("warning", ["n2"])]),
        ([rank(0), rank(1, None, flops=1)], [("problem", ["n1"])]),
        ([rank(0, None, granted_gpus=True)], [("problem", ["n0"])]),
    ],
)
def test_devices(ranks, expected):
    findings = itertools.chain(hosts.judge_ranks(ranks), speed.judge_devices(ranks))
    assert [(finding.severity, finding.hosts) for finding in findings] == expected


@pytest.mark.parametrize(
    ("backend", "value", "severity"),
    [
        ("GLOO", "eth0", None),
        ("GLOO", "eth0,ib0", "problem"),
        ("NCCL", "ib,eth", None),
        ("NCCL", "^lo,docker", None),
        ("NCCL", "=eth", "warning"),
        ("NCCL", "^lo,eth", "warning"),
    ],
)
def test_interface_settings(backend, value, severity):
    route = {"host": "n1", "interface": "eth0", "interfaces": ["eth0", "lo"]}
    findings = hosts.judge_routes(
        [{**route, "settings": {f"{backend}_SOCKET_IFNAME": value}}], "gloo"
    )
    assert [finding.severity for finding in findings] == ([severity] if severity else [])


@pytest.mark.parametrize(
    ("change", "as_output", "as_cache"),
    [
        ({}, None, None),
        ({"free": None, "lag": 0.4}, None, None),
        ({"free": 5e9}, "problem", None),
        ({"free": 5e8}, "problem", "warning"),
        ({"errno": errno.EDQUOT, "error": "quota"}, "problem", "problem"),
        ({"errno": errno.ETIMEDOUT, "error": "no answer"}, "problem", "problem"),
        ({"errno": errno.EROFS, "error": "read-only"}, "problem", "warning"),
        ({"lag": 3.0}, "note", "note"),
        ({"lag": 10.0, "lag_exceeded": True}, "warning", "warning"),
        ({"locks": "unsupported"}, "note", "warning"),
        ({"group": 1}, "note", "note"),
    ],
)
def test_disks(change, as_output, as_cache):
    good = {"path": "/p", "free": 1e12, "group": 0, "lag_exceeded": False}
    good |= dict.fromkeys(("error", "errno", "lag", "locks"))
    nodes = [{**good, "host": "n1"}, {**good, "host": "n2", **change}]
    for role, severity in ((disks.OUTPUT, as_output), (disks.HOME, as_cache)):
        findings = disks.judge(disks.summarise(role, nodes), min_free=10)
        assert [finding.severity for finding in findings] == ([severity] if severity else [])


def test_a_cache_outside_hf_home_is_measured_too(tmp_path):
    paths = disks.caches({"XDG_CACHE_HOME": str(tmp_path), "HF_HUB_CACHE": "/elsewhere"})
    assert paths[disks.DATASETS] == f"{tmp_path}/huggingface/datasets"
    assert disks.worth_measuring(paths, 10) == [disks.OUTPUT, disks.HOME, disks.HUB]


@pytest.mark.parametrize(
    ("name", "usual", "odd", "severity"),
    [
        ("torch", "2.6.0+cu124", "2.6.0+cpu", "problem"),
        ("deepspeed", "0.16.0", None, "problem"),
        ("python", "3.11.7", "3.12.7", "problem"),
        ("python", "3.11.7", "3.11.9", "warning"),
        ("numpy", "2.0.0", "1.26.4", "warning"),
    ],
)
def test_versions(name, usual, odd, severity):
    ranks = [("n1", {name: odd}), ("n2", {name: usual}), ("n3", {name: usual})]
    (finding,) = libraries.judge_versions(libraries.summarise_versions(ranks))
    assert (finding.severity, finding.hosts) == (severity, ["n1"])


def test_faults_follow_the_versions_and_the_guards():
    def exposed(transformers, torch, defences):
        known = libraries.summarise_faults(
            [("n1", {"transformers": transformers, "torch": torch}, defences)]
        )
        return " ".join(finding.text for finding in libraries.judge_faults(known))

    on, workaround = list(GUARDS), "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
    assert not exposed("4.36.2", "2.1.0+cu118", on)
    assert "a resume fails" in exposed("4.36.2", "2.10.0", on)
    assert not exposed("4.36.2", "2.10.0", [*on, workaround])
    assert "a resume fails" in exposed("5.0.0.dev0", "2.5.1", on)
    on.remove("checkpoint")
    text = exposed("4.38.2", "2.1.0", on)
    assert "guard checkpoint is off" in text and "delete tmp" in text and "torn" not in text


def test_every_guard_has_a_row_among_the_faults():
    assert {fault.guard for fault in libraries.FAULTS} - {None} == set(GUARDS)
