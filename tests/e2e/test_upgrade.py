"""What the last release stored or printed holds under this code. It comes from git's history."""

import json
import subprocess

import pytest
from harness import ROOT, need, until
from runs import json_lines

pytestmark = pytest.mark.matrix

RELEASE = "80262de"
LIVE = ("PENDING", "RUNNING", "COMPLETING")
TRAININGS = """$S/requeued.py a '{"out": "out", "stop": 4}' '{"out": "unbroken"}'"""


def export_release(site):
    """Put the release's package into `released`, for use in PYTHONPATH."""
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", "--prefix=released/", RELEASE, "launch_safe"],
        capture_output=True,
    )
    need(archive.returncode == 0, f"this copy has no commit {RELEASE}: use a full git clone")
    subprocess.run(["tar", "-x", "-C", site.folder], input=archive.stdout, check=True)


def assert_contains(new, old, where):
    """Assert that two JSON values are equal, apart from keys that `new` adds."""
    if isinstance(old, dict):
        assert old.keys() <= new.keys(), where
        for key in old:
            assert_contains(new[key], old[key], f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for number, pair in enumerate(zip(new, old)):
            assert_contains(*pair, f"{where}[{number}]")
    elif isinstance(old, float):  # The record has milliseconds, and sums round differently.
        assert new == pytest.approx(old, rel=0, abs=1e-5), where
    else:
        assert new == old, where


@pytest.mark.parametrize(
    "loss", ["true", "truncate --size=0 state/*/events.jsonl"], ids=["record", "emptied-record"]
)
def test_an_upgrade_while_the_job_waits_for_its_requeue(site, loss):
    export_release(site)
    site.write(
        "job.sbatch",
        f"""#!/bin/bash
export PYTHONPATH=$PWD/released LAUNCH_SAFE_STATE_DIR=state
if [ -n "$SLURM_RESTART_COUNT" ]; then cp -a out stopped; rm -r released/launch_safe; {loss}; fi
srun launch-safe --requeue {TRAININGS}
""",
    )
    site.run("sbatch -N2 --requeue --open-mode=append -o log job.sbatch")
    until(lambda: not any(state in LIVE for state, _ in site.jobs().values()), timeout=300)
    print(log := (site.folder / "log").read_text())

    stopped, resumed, unbroken = json_lines(site.folder / "starts.jsonl")
    assert 0 < stopped["to"] == resumed["from"] < resumed["to"] == 20
    assert resumed["weights"] == unbroken["weights"]
    assert "launch-safe: warning" not in log
    # Only the later code writes this key, so the job did change its version.
    (before,), (after,) = (
        site.folder.glob(f"{folder}/checkpoint-*/launch-safe.json") for folder in ("stopped", "out")
    )
    assert "training" in json.loads(after.read_text()).keys() - json.loads(before.read_text())


def test_commands_print_what_the_release_prints(local):
    export_release(local)
    released = "PYTHONPATH=$PWD/released launch-safe"
    training = """$S/requeued.py a '{"out": "out", "crash": 5, "save_total_limit": 3}'"""
    local.run(f"{released} --num_processes 2 --max_restarts 1 --checksums {training}")
    for command in ("checkpoints --json --verify out", "report --json", "status --json"):
        old = local.run(f"{released} {command}", code=None)
        new = local.run(f"launch-safe {command}", code=old.code)
        assert_contains(new.json(), old.json(), command)
        assert "checkpoint-20" in new.text or "finished" in new.text


def test_a_job_of_the_release_is_said_not_to_know_stop(site):
    export_release(site)
    job = site.start("PYTHONPATH=$PWD/released launch-safe --num_processes 1 $S/waiting.py")
    site.await_records(1)
    assert site.run("launch-safe stop", 1).lines("an earlier release")
    site.write("end-0", "")
    job.wait()
