"""`launch-safe doctor`: planted faults on the cluster, and the judging as pure functions."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest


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
