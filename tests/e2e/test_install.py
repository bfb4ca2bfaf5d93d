"""Each way to install, used from outside the checkout. torch comes from the test's environment."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import ROOT, TRAIN
from packaging_fixtures import OFFLINE

# The guards attach only in a process that has run the stub.
JOB = """\
import os, sys
sys.path.append(os.environ["S"])
from common import record
record(guards=sys.modules["launch_safe.guards"].__file__)
"""


def environment(site, name):
    """A Python that has this one's libraries and no launch-safe, and is alone on the PATH."""
    folder = site.folder / name
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "launch_safe" not in entry.name and entry.suffix != ".pth":
            (packages / entry.name).symlink_to(entry)
    site.env["PATH"] = f"{folder}/bin:/usr/bin:/bin:/usr/sbin"
    site.use_plain_python()
    site.write("job.py", JOB)
    return packages


def assert_ran_from(folder, site, ranks):
    records = site.records(clear=True)
    assert [record["guards"] for record in records] == [
        f"{folder}/launch_safe/guards/__init__.py"
    ] * ranks


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_job(source, site, wheel, repository):
    packages = environment(site, "venv")
    given = wheel if source == "wheel" else f"git+file://{repository}"
    site.run(f"python -m pip install {OFFLINE} --no-deps --no-compile {given}")
    templates = sorted(path.name for path in (ROOT / "templates").iterdir())
    assert [line.split()[0] for line in site.run("launch-safe template").lines("")] == templates
    site.run("launch-safe template ddp.yaml >ddp.yaml")
    site.run("PATH=/usr/bin:/bin venv/bin/srun-safe -N1 -- --config_file ddp.yaml job.py")
    assert_ran_from(packages, site, ranks=1)


@pytest.mark.matrix
@pytest.mark.parametrize("source", ["wheel", "git", "folder"])
def test_an_installed_copy_trains_and_resumes_on_two_nodes(source, site, wheel, repository):
    environment(site, "venv")
    given = {"wheel": wheel, "git": f"git+file://{repository}", "folder": f"--target opt {wheel}"}
    site.run(f"python -m pip install {OFFLINE} --no-deps {given[source]}")
    if source == "folder":
        site.env["PATH"] += f":{site.folder}/opt/bin"
        site.env["PYTHONPATH"] = f"{site.folder}/opt"
    shutil.copy(ROOT / "examples/train.py", site.folder)
    train = f"train.py {TRAIN.partition(' ')[2]} --save_steps 2 --output_dir out --max_steps"
    sbatch = "sbatch -o log --gpus-per-node 1 job.sbatch"
    site.run(f"launch-safe template ddp >job.sbatch && {sbatch} {train} 2")
    site.drain()
    assert "finished step 2 on 2 ranks" in (site.folder / "log").read_text()
    result = site.run(f"srun-safe -N2 -- {train} 4")
    assert result.lines("resuming from out/checkpoint-2") and result.lines("step 4 on 2 ranks")
    rows = site.run("launch-safe checkpoints --json out").json()["checkpoints"]
    assert [(row["step"], row["state"]) for row in rows] == [(2, "whole"), (4, "whole")]


def test_one_mounted_folder_and_a_read_only_home(site, wheel):
    environment(site, "image")
    site.run(f"python -m pip install {OFFLINE} --no-deps --no-compile --target built {wheel}")
    site.write("setup", "export FROM_SETUP=yes")
    mounts = "mkdir -p opt home && mount -o bind,ro built opt && mount -o bind,ro home home"
    for host in ("login", "n1", "n2"):
        site.change(host, mounts, "umount --lazy opt home")
    del site.env["XDG_STATE_HOME"], site.env["HF_HOME"]
    start = "HOME=$PWD/home PYTHONPATH=$PWD/opt python -m launch_safe"

    result = site.run(f"{start} srun -N2 -w n[1-2] --setup setup -- job.py")
    assert site.layout() == "n1:0/0 n2:0/1" and not result.lines("warning")
    assert_ran_from(site.folder / "opt", site, ranks=2)
    (record,) = site.folder.glob(".launch-safe/*/events.jsonl")
    assert record.parent.name in site.run(f"{start} report").text


@pytest.fixture
def without_dependencies(local, wheel):
    """Runs the command in a Python that can import nothing else."""
    shutil.unpack_archive(wheel, local.folder / "only", "zip")
    local.write("t.py", "")
    start = f"PYTHONPATH=only {sys.executable} -S -m launch_safe"
    return lambda words, code=0: local.run(f"{start} {words}", code).text


@pytest.mark.parametrize(
    "command", ["", "srun", "mpirun", "sbatch", "template", "checkpoints", "completion"]
)
def test_help_needs_no_dependency(without_dependencies, command):
    assert "usage: launch-safe" in without_dependencies(f"{command} --help")


@pytest.mark.parametrize(("wrapper", "text"), [("sbatch", "#SBATCH -N2"), ("srun", "srun -N2")])
def test_wrappers_need_no_dependency(without_dependencies, wrapper, text):
    assert text in without_dependencies(f"{wrapper} -N2 --dry-run -- t.py")


def test_completion_names_its_missing_dependency(without_dependencies):
    assert "pip install shtab" in without_dependencies("completion bash", code=2)
