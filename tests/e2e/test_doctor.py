"""`launch-safe doctor` names the faults that are planted on the cluster."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import shared_job, stack


def found(report, severity):
    return [(f["check"], f["hosts"]) for f in report["findings"] if f["severity"] == severity]


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@shared_job
def examined(site):
    """n2 has other libraries; n3 has a full disk and a slow link; the cache lags."""
    site.share_between("n1", "n2")
    small = "mkdir -p $PRIVATE && mount -t tmpfs -o size=64k tmpfs $PRIVATE"
    site.change("n3", f"{small} && fallocate -l 64k $PRIVATE/fill", "umount --lazy $PRIVATE")
    slow = "qdisc add dev eth0 root tbf rate 400mbit burst 256kb latency 50ms"
    site.change("n3", f"tc {slow}", "tc qdisc del dev eth0 root")
    site.write(
        "task.sh",
        f"[ $(hostname) = n2 ] && PATH={stack('4.36')}:$PATH\n"
        "exec launch-safe doctor --json --output-dir $PRIVATE/out",
    )
    site.run("HF_HOME=$LAGGING srun -N3 sh task.sh > report.json", code=1)
    return site.run("ls -A $PRIVATE", host="n3")


@pytest.fixture
def report(examined):
    return json.loads((examined.site.folder / "report.json").read_text())


def test_report_has_its_version_and_fails(report):
    assert (report["version"], report["ok"]) == (1, False)


def test_report_lists_the_ranks(report):
    assert [(r["rank"], r["host"]) for r in report["ranks"]] == [(0, "n1"), (1, "n2"), (2, "n3")]


def test_report_lists_each_nodes_interface(report, cluster):
    assert [(r["interface"], r["address"]) for r in report["network"]] == [
        ("eth0", cluster.address(host)) for host in ("n1", "n2", "n3")
    ]


def test_only_the_planted_problems_are_found(report):
    assert found(report, "problem") == [("disks", ["n3"]), *[("versions", ["n2"])] * 3]


def test_full_disk_is_named(report):
    assert "is full on n3" in report["findings"][0]["text"]


def test_other_library_version_is_named(report):
    text = report["findings"][2]["text"]
    assert "transformers differs" in text and "4.36.2 on n2" in text


def test_slow_link_is_a_warning(report):
    assert report["all_reduce"]["error"] is None
    assert ("all_reduce", ["n3"]) in found(report, "warning")


def test_partly_shared_disk_is_grouped(report):
    output, _ = report["disks"]
    assert (output["sharing"], output["groups"]) == ("partly shared", [["n1", "n2"], ["n3"]])


def test_locks_that_do_not_hold_across_nodes_are_found(report):
    assert [disk["nodes"][1]["locks"] for disk in report["disks"]] == ["held", "not held"]


def test_lag_of_a_shared_disk_is_measured(report):
    _, cache = report["disks"]
    assert cache["sharing"] == "shared" and cache["nodes"][1]["lag"] > 1


def test_no_file_is_left_behind(examined):
    # n2's Accelerate imports transformers 4.36, which writes hub/version.txt.
    assert {path.name for path in files(examined.site.lagging)} <= {"hub", "version.txt"}
    assert not files(examined.site.folder / "partly-shared")
    assert examined.text == "fill\n"


@pytest.mark.matrix
def test_drill_passes_on_a_healthy_cluster_and_leaves_all_as_it_was(site):
    site.write("out/checkpoint-4/trainer_state.json", "the user's")
    before = files(site.folder)
    result = site.run("$MPIRUN -H n1,n2 launch-safe doctor --drill --output_dir out")
    assert result.lines("rank 0 (n1) was killed by SIGKILL")
    assert result.lines("Trainer: killed in the save of step 4, resumed from step 2, and ended bit")
    assert result.lines("doctor: 0 problems, 0 warnings")
    assert files(site.folder) == before


@pytest.mark.matrix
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
