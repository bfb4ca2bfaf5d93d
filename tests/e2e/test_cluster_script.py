"""slurm/cluster.py, which builds the test cluster."""

import subprocess
import tempfile
from pathlib import Path

import psutil
from cluster import Cluster
from harness import ROOT


def test_shared_disk_shows_a_file_on_other_nodes(site):
    site.run("touch a", host="n1")
    site.run("test -e a", host="n2")


def test_private_disk_does_not(site):
    site.run("mkdir $PRIVATE; touch $PRIVATE/a", host="n1")
    site.run("test ! -e $PRIVATE/a", host="n2")


def test_lagging_disk_shows_it_late(site):
    late = "test ! -e $LAGGING/a && ssh n1 touch $LAGGING/a && test ! -e $LAGGING/a"
    site.run(f"{late} && sleep 3.1 && test -e $LAGGING/a", host="n2")


def test_a_second_copy_runs_beside_it_and_leaves_nothing(site):
    root = tempfile.mkdtemp(prefix="ls-", dir="/tmp")
    mounts = Path("/proc/self/mountinfo").read_text()
    script = ROOT / "slurm" / "cluster.py"
    subprocess.run([script, "up", root], check=True)
    try:
        holding = site.start("srun -N3 --exclusive sleep 2")
        command = [script, "run", root, "--", "srun", "-N3", "--exclusive", "hostname"]
        assert sorted(subprocess.check_output(command, text=True).split()) == ["n1", "n2", "n3"]
        holding.wait()
        processes = psutil.Process(Cluster(root)._init_pid()).children(recursive=True)
    finally:
        subprocess.run([script, "down", root], check=True)
    assert len(processes) > 10
    assert not [process for process in processes if process.is_running()]
    assert not Path(root).exists()
    assert Path("/proc/self/mountinfo").read_text() == mounts
