"""`launch-safe doctor`: planted faults on the cluster, and the judging as pure functions."""

import errno
import itertools
import json
import os
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest
from harness import BIN, ROOT

from launch_safe.cli.doctor import _launch_flags
from launch_safe.doctor import disks, faults, hosts, speed, versions
from launch_safe.doctor.apart import Child, within
from launch_safe.doctor.crew import failure
from launch_safe.guards import GUARDS
from launch_safe.messages import LaunchError


def found(report, severity):
    return [(f["check"], f["hosts"]) for f in report["findings"] if f["severity"] == severity]


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_planted_faults_are_named(site, old_stack):
    """n2 has other libraries; n3 has a full disk and a slow link; the cache lags."""
    site.share_between("n1", "n2")
    small = "mkdir -p $PRIVATE && mount -t tmpfs -o size=64k tmpfs $PRIVATE"
    site.change("n3", f"{small} && fallocate -l 64k $PRIVATE/fill", "umount --lazy $PRIVATE")
    slow = "qdisc add dev eth0 root tbf rate 400mbit burst 256kb latency 50ms"
    site.change("n3", f"tc {slow}", "tc qdisc del dev eth0 root")
    site.write(
        "task.sh",
        f"[ $(hostname) = n2 ] && PATH={old_stack}:$PATH\n"
        "exec launch-safe doctor --json --output-dir $PRIVATE/out",
    )
    site.run("HF_HOME=$LAGGING srun -N3 sh task.sh > report.json", code=1)
    report = json.loads((site.folder / "report.json").read_text())

    assert (report["version"], report["ok"]) == (1, False)
    assert [(r["rank"], r["host"]) for r in report["ranks"]] == [(0, "n1"), (1, "n2"), (2, "n3")]
    assert [(r["interface"], r["address"]) for r in report["network"]] == [
        ("eth0", site.cluster.address(host)) for host in ("n1", "n2", "n3")
    ]
    assert found(report, "problem") == [("disks", ["n3"]), *[("versions", ["n2"])] * 3]
    full, _, transformers = (finding["text"] for finding in report["findings"][:3])
    assert "is full on n3" in full
    assert "transformers differs" in transformers and "4.36.2 on n2" in transformers
    assert report["all_reduce"]["error"] is None
    assert ("all_reduce", ["n3"]) in found(report, "warning")

    output, cache = report["disks"]
    assert (output["sharing"], output["groups"]) == ("partly shared", [["n1", "n2"], ["n3"]])
    assert (output["nodes"][1]["locks"], cache["nodes"][1]["locks"]) == ("held", "not held")
    assert cache["sharing"] == "shared" and cache["nodes"][1]["lag"] > 1
    # n2's Accelerate imports transformers 4.36, which writes hub/version.txt.
    assert {path.name for path in files(site.lagging)} <= {"hub", "version.txt"}
    assert not files(site.folder / "partly-shared")
    assert site.run("ls -A $PRIVATE", host="n3").text == "fill\n"


@pytest.mark.matrix
def test_drill_passes_on_a_healthy_cluster_and_leaves_all_as_it_was(site):
    site.write("out/checkpoint-4/trainer_state.json", "the user's")
    before = files(site.folder)
    result = site.run("$MPIRUN -H n1,n2 launch-safe doctor --drill --output_dir out")
    assert result.lines("rank 0 (n1) was killed by SIGKILL")
    assert result.lines("Trainer: killed in the save of step 4, resumed from step 2, and ended bit")
    assert result.lines("doctor: 0 problems, 0 warnings")
    assert files(site.folder) == before


def test_drill_fails_without_the_guards(local, tmp_path_factory):
    """On one rank, in an environment that has neither transformers nor DeepSpeed."""
    bare = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare], check=True)
    (packages,) = bare.glob("lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith(("transformers", "deepspeed")):
            (packages / path.name).symlink_to(path)
    doctor = f"{bare}/bin/python -m launch_safe doctor --drill --json --output-dir new/out"
    report = local.run(f"{doctor} --no-guard checkpoint,resume", code=1).json()
    assert "transformers" not in report["versions"]
    assert found(report, "problem") == [("drill", [])]
    assert "failed while resuming" in report["drill"]["error"]
    assert "optimizer.bin" in report["drill"]["error"]
    assert {f["guard"] for f in report["faults"] if f["exposed"]} == {"checkpoint", "resume"}
    assert not files(local.folder)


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
    (finding,) = versions.judge(versions.summarise(ranks))
    assert (finding.severity, finding.hosts) == (severity, ["n1"])


def test_faults_follow_the_versions_and_the_guards():
    def exposed(transformers, torch, defences):
        known = faults.summarise([("n1", {"transformers": transformers, "torch": torch}, defences)])
        return " ".join(finding.text for finding in faults.judge(known))

    on, workaround = list(GUARDS), "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
    assert not exposed("4.36.2", "2.1.0+cu118", on)
    assert "a resume fails" in exposed("4.36.2", "2.10.0", on)
    assert not exposed("4.36.2", "2.10.0", [*on, workaround])
    assert "a resume fails" in exposed("5.0.0.dev0", "2.5.1", on)
    on.remove("checkpoint")
    text = exposed("4.38.2", "2.1.0", on)
    assert "guard checkpoint is off" in text and "delete tmp" in text and "torn" not in text


def test_every_guard_has_a_row_among_the_faults():
    assert {fault.guard for fault in faults.FAULTS} - {None} == set(GUARDS)
