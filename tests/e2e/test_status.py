"""`launch-safe status` of a real job, and the state folder that it reads."""

import re
import time
from types import SimpleNamespace

from harness import shared_job, until


@shared_job
def status(site):
    """What it prints while rank 1 is slow, and after the job is cancelled."""
    job = site.submit("launch-safe sbatch --parsable -N2 -o log -- $S/faults.py slow")

    def knows_the_slowest():
        time.sleep(1)
        result = site.run(f"launch-safe status --json {job}", None)
        return not result.code and result.json()["runs"][0]["slowest"] == 1

    until(knows_the_slowest, timeout=40)
    running = site.run(f"launch-safe status --stacks {job}")
    site.run(f"scancel {job}")
    site.drain()
    return SimpleNamespace(running=running, ended=site.run(f"launch-safe status {job}", code=1))


def test_the_slowest_rank_is_named(status):
    assert status.running.lines("slowest: rank 1 (n2)")


def test_a_rank_has_a_row(status):
    assert re.search(r"(?m)^ +0 +n1 +- +running$", status.running.text)


def test_stacks_are_shown(status):
    assert 'faults.py", line' in status.running.text


def test_a_cancelled_job_shows_how_it_ended(status):
    assert status.ended.lines("received SIGTERM")


def test_a_job_runs_although_its_state_folder_cannot_be_written(local):
    result = local.run("launch-safe --state-dir /proc/none $S/report.py")
    assert result.lines("this run is not recorded")
