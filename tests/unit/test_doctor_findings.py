"""What the doctor concludes from its measurements."""

import errno
import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from launch_safe.doctor import disks, drill, hosts, isolate, libraries, report
from launch_safe.guards import GUARDS
from launch_safe.protocol import doctor
from launch_safe.protocol.doctor import Locks, NodeDisk, Role, StorageGroup


def test_the_cause_is_blamed_before_its_effects():
    effect = doctor.ChildReport("adding", who="rank 0", error="reset", collateral=True)
    cause = replace(effect, who="rank 1", collateral=False)
    assert isolate.failure([effect, cause], 1).startswith("rank 1")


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
    links = [doctor.Link([f"n{n}", f"n{(n + 1) % nodes}"], s) for n, s in enumerate(speeds)]
    findings = hosts.judge_all_reduce(doctor.AllReduce(links=links))
    assert [finding.hosts for finding in findings] == ([slow] if slow else [])


def rank(number, name="A100", granted_gpus=False, flops=100):
    device = "cuda:0" if name else "cpu"
    return doctor.Rank(number, 0, number, f"n{number}", 1, granted_gpus, device, name, flops)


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
    findings = [*hosts.judge_devices(ranks, "Slurm"), *hosts.judge_speeds(ranks)]
    assert [(finding.severity, finding.hosts) for finding in findings] == expected


def test_the_scheduler_that_granted_the_gpus_is_named(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    measured = doctor.Report(ranks=[rank(0, None, granted_gpus=True)])
    (finding,) = report.judge(measured, doctor.Settings())
    assert finding.text == "torch can use no GPU on n0, although Slurm granted some"


@pytest.mark.parametrize(("all_reduce", "keys"), [(None, 6), (doctor.AllReduce(), 9)])
def test_a_rank_has_its_device_keys_once_the_all_reduce_has_ended(all_reduce, keys):
    measured = doctor.Report([doctor.Rank(0, 0, 0, "n1", 1, False)], all_reduce=all_reduce)
    (described,) = json.loads(report.render(measured, [], as_json=True))["ranks"]
    names = "rank local_rank node host cores granted_gpus device device_name flops".split()
    assert list(described) == names[:keys]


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
    settings = {f"{backend}_SOCKET_IFNAME": value}
    route = doctor.Route("n1", "n0", 1, None, "eth0", 0.0, ["eth0", "lo"], settings)
    findings = hosts.judge_routes([route], "gloo")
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
        ({"locks": Locks.UNSUPPORTED}, "note", "warning"),
        ({"group": 1}, "note", "note"),
    ],
)
def test_disks(change, as_output, as_cache):
    good = NodeDisk("n1", "/p", free=10**12, group=0)
    nodes = [good, replace(good, host="n2", **change)]
    for role, severity in ((Role.OUTPUT, as_output), (Role.HF_HOME, as_cache)):
        findings = disks.judge(disks.summarise(role, nodes), min_free=10)
        assert [finding.severity for finding in findings] == ([severity] if severity else [])


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {}, [StorageGroup(0, 0, "/f0")] * 2),
        ({"error": "full"}, {}, [StorageGroup(0, 1, "/f1")] * 2),
        ({"error": "full"}, {"error": "full"}, [StorageGroup(0)] * 2),
        ({}, {"group": 1}, [StorageGroup(0), StorageGroup(1)]),
        ({}, {"path": "/q"}, [StorageGroup(0), StorageGroup(1)]),
        ({"group": None}, {"group": None}, [StorageGroup()] * 2),
    ],
)
def test_one_node_that_can_write_does_so_for_its_group(first, second, expected):
    nodes = {
        number: replace(NodeDisk(f"n{number}", "/p", folder=f"/f{number}", group=0), **change)
        for number, change in enumerate((first, second))
    }
    assert disks.choose_writers(nodes) == dict(enumerate(expected))


def test_a_cache_outside_hf_home_is_measured_too(tmp_path):
    paths = disks.caches({"XDG_CACHE_HOME": str(tmp_path), "HF_HUB_CACHE": "/elsewhere"})
    assert paths[Role.DATASETS_CACHE] == f"{tmp_path}/huggingface/datasets"
    assert disks.worth_measuring(paths, 10) == [Role.HF_HOME, Role.HUB_CACHE]


def test_the_cache_paths_are_those_of_the_libraries():
    pytest.importorskip("datasets")
    cases = [
        {},
        {"XDG_CACHE_HOME": "/xdg"},
        {"XDG_CACHE_HOME": "/xdg", "HF_HOME": "~/hf"},
        {"HF_HOME": "/hf", "HUGGINGFACE_HUB_CACHE": "/old"},
        {"HUGGINGFACE_HUB_CACHE": "/old", "HF_HUB_CACHE": "~/hub", "HF_DATASETS_CACHE": "/data"},
    ]
    script = """if True:
        import importlib, json, os, sys
        from datasets import config
        from huggingface_hub import constants

        for case in json.loads(sys.argv[1]):
            os.environ.update(case)
            importlib.reload(constants), importlib.reload(config)
            print(constants.HF_HOME, constants.HF_HUB_CACHE, config.HF_DATASETS_CACHE)
            for name in case:
                del os.environ[name]
    """
    env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING", "XDG_"))}
    argv = [sys.executable, "-c", script, json.dumps(cases)]
    theirs = subprocess.check_output(argv, env=env, text=True).splitlines()
    assert [" ".join(disks.caches(case).values()) for case in cases] == theirs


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
    versions = {"n1": odd, "n2": usual, "n3": usual}
    ranks = [doctor.Installation(host, {name: version}, []) for host, version in versions.items()]
    (finding,) = libraries.judge_versions(libraries.variants(ranks))
    assert (finding.severity, finding.hosts) == (severity, ["n1"])


def exposed(transformers, torch, protections):
    versions = {"transformers": transformers, "torch": torch}
    known = libraries.faults([doctor.Installation("n1", versions, protections)])
    return " ".join(finding.text for finding in libraries.judge_faults(known))


@pytest.mark.parametrize(
    ("transformers", "torch", "workarounds", "fails"),
    [
        ("4.36.2", "2.1.0+cu118", [], False),
        ("4.36.2", "2.10.0", [], True),
        ("4.36.2", "2.10.0", ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"], False),
        ("5.0.0.dev0", "2.5.1", [], True),
        ("4.52.0.dev0", "2.5.1", [], True),
        ("4.52.0", "2.6.0a0+git1234", [], False),
    ],
)
def test_faults_without_a_guard_follow_the_versions(transformers, torch, workarounds, fails):
    text = exposed(transformers, torch, [*GUARDS, *workarounds])
    assert "a resume fails" in text if fails else not text


@pytest.mark.parametrize(
    ("transformers", "present", "absent"),
    [("4.38.2", "delete tmp", "incomplete"), ("4.39.0.dev0", "incomplete", "delete tmp")],
)
def test_a_guard_that_is_off_exposes_the_faults_of_this_version(transformers, present, absent):
    text = exposed(transformers, "2.1.0", [guard for guard in GUARDS if guard != "checkpoint"])
    assert "guard checkpoint is off" in text and present in text and absent not in text


def test_every_guard_has_a_row_among_the_faults():
    everything = dict.fromkeys(("torch", "accelerate", "transformers"), "9.0")
    known = libraries.faults([doctor.Installation("n1", everything, [])])
    assert {fault.guard for fault in known} - {None} == set(GUARDS)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"difference": 1e-12}, None),
        ({"step": 0}, "rank 1 resumed from step 0, not 2"),
        ({"difference": 0.5}, "the weights of rank 1 differ from an unbroken run's by 5.0e-01"),
        ({"weights": "b"}, "rank 1 ended with other weights than rank 0"),
        ({"checkpoints": {"c-4": "torn"}}, "c-4 was not committed whole: it is torn"),
    ],
)
def test_drill(change, text):
    good = doctor.Resumed(2, 0.0, "a", {"c-2": "whole"})
    assert drill.mismatch({"rank 0": good, "rank 1": replace(good, **change)}) == text
