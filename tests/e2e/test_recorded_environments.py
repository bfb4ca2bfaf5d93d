"""The environments that unit/test_recorded_tasks.py replays are those of real Slurm and Open MPI."""

import pytest
from recorded_tasks import RECORDED, tasks_of

OF_ONE_JOB = ("SLURM_JOB_ID", "PMIX_NAMESPACE")


@pytest.mark.parametrize("name", RECORDED)
def test_the_cluster_gives_what_was_recorded(site, name):
    site.run(f"{RECORDED[name]['command']} python $S/report.py")
    records = site.records()
    records.sort(key=lambda r: r["env"].get("OMPI_COMM_WORLD_RANK") or r["env"]["SLURM_PROCID"])
    assert [record["host"] for record in records] == [host for host, _ in tasks_of(name)]
    for record, (_, env) in zip(records, tasks_of(name)):
        assert {key for key in env if record["env"][key] != env[key]} <= set(OF_ONE_JOB)
