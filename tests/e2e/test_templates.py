"""Each template runs as a job."""

import pytest
from harness import ROOT, SCRIPTS

SERVER = """#!/bin/sh
# vllm serve MODEL --host HOST --port PORT
exec python -m http.server --bind "$4" "$6"
"""
# What each template's ranks must find in their environment.
SETTINGS = {
    "ddp": {"ACCELERATE_MIXED_PRECISION": "bf16"},
    "deepspeed": {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "2"},
    "fsdp": {"ACCELERATE_USE_FSDP": "true", "FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT"},
    "openmpi": {},
    "inference-server": {"SERVER_URL": "http://n3:8000"},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_slurm_template_runs_four_ranks_on_two_nodes(site, name):
    site.write("bin/vllm", SERVER).chmod(0o755)
    site.env["PATH"] += f":{site.folder}/bin"
    site.run("for name in ddp deepspeed fsdp; do launch-safe template $name.yaml >$name.yaml; done")
    flags = "--config_file ddp.yaml" if name == "ddp" else ""
    site.run(f"launch-safe template {name} >job && sbatch -o log job {flags} $S/report.py")
    site.drain()
    ranks = site.records()
    assert [r["env"]["RANK"] for r in ranks] == list("0123"), site.run("cat log").text
    assert len({r["host"] for r in ranks}) == 2
    for rank in ranks:
        assert (SETTINGS[name] | {"WORLD_SIZE": "4"}).items() <= rank["env"].items()


def fake_apptainer(site):
    """This cluster has no Apptainer. This one records its arguments."""
    site.write("bin/apptainer", f'#!/bin/sh\nexec python {SCRIPTS}/report.py "$@"\n').chmod(0o755)
    site.env["PATH"] += f":{site.folder}/bin"


def test_apptainer_template_starts_a_launcher_in_each_nodes_container(site):
    fake_apptainer(site)
    site.run(f"IMAGE='my image.sif' sbatch {ROOT}/templates/apptainer.sbatch train.py")
    site.drain()
    wanted = ["exec", "--nv", "my image.sif", "launch-safe", "train.py"]
    records = site.records()
    assert [record["argv"][1:] for record in records] == [wanted] * 2
    assert records[0]["env"]["LAUNCH_SAFE_STATE_DIR"] == f"{site.folder}/.launch-safe"


@pytest.mark.parametrize("name", ["pbs", "lsf"])
def test_other_schedulers_template_starts_one_task_on_each_host(site, name):
    """This cluster has no PBS or LSF, so the test sets their variables."""
    fake_apptainer(site)
    site.write("hosts", "n1\nn1\nn2\nn2\n")
    site.run(
        f"launch-safe template {name} | sed 's/ -- / --prefix apptainer -- /' | "
        "PBS_O_WORKDIR=$PWD PBS_NODEFILE=hosts LSB_DJOB_HOSTFILE=hosts bash"
    )
    assert [record["host"] for record in site.records()] == ["n1", "n2"]
