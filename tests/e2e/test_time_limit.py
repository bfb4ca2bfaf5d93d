"""The end of a job's time, as read from real Slurm."""

import pytest
from harness import until

MINUTES_LEFT = """\
import os, time
from launch_safe import cluster
print(round(((cluster.scheduler(os.environ).end_time() or time.time()) - time.time()) / 60))
"""


@pytest.mark.parametrize(
    ("limit", "overtime", "minutes"), [(None, 0, 10), (20, 0, 20), (20, 5, 25), ("UNLIMITED", 5, 0)]
)
def test_the_end_follows_slurm(site, limit, overtime, minutes):
    job = site.submit("sbatch --parsable -p high -t 10 --wrap 'sleep 60'")
    until(lambda: site.jobs()[job][0] == "RUNNING")
    if limit:
        site.run(f"scontrol update job {job} TimeLimit={limit}")
    allow = "scontrol update PartitionName=high OverTimeLimit="
    site.change("login", f"{allow}{overtime}", f"{allow}0")
    site.write("left.py", MINUTES_LEFT)
    assert site.run(f"SLURM_JOB_ID={job} TZ=Asia/Tokyo python left.py").text == f"{minutes}\n"
