"""`launch-safe template`, and each template as a job."""

from harness import ROOT, SCRIPTS

SERVER = """#!/bin/sh
# vllm serve MODEL --host HOST --port PORT
exec python -m http.server --bind "$4" "$6"
"""


def test_the_slurm_templates_run(site):
    site.write("bin/vllm", SERVER).chmod(0o755)
    site.env["PATH"] += f":{site.folder}/bin"
    site.run("for name in ddp deepspeed fsdp; do launch-safe template $name.yaml >$name.yaml; done")
    expected = {
        "ddp": {"ACCELERATE_MIXED_PRECISION": "bf16"},
        "deepspeed": {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "2"},
        "fsdp": {"ACCELERATE_USE_FSDP": "true", "FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT"},
        "openmpi": {},
        "inference-server": {"SERVER_URL": "http://n3:8000"},
    }
    for name in expected:
        flags = "--config_file ddp.yaml" if name == "ddp" else ""
        site.run(
            f"launch-safe template {name} >{name}.sbatch && "
            f"sbatch -o {name}.log {name}.sbatch {flags} $S/report.py {name}"
        )
    site.drain()
    records = site.records()
    for name, settings in expected.items():
        ranks = [record for record in records if record["argv"][1] == name]
        assert [r["env"]["RANK"] for r in ranks] == list("0123"), site.run(f"cat {name}.log").text
        assert len({r["host"] for r in ranks}) == 2
        for rank in ranks:
            assert (settings | {"WORLD_SIZE": "4"}).items() <= rank["env"].items()


def test_the_other_templates_run_with_their_programs_stood_in_for(site):
    """This cluster has no PBS, LSF or Apptainer."""
    site.write("hosts", "n1\nn1\nn2\nn2\n")
    site.write("bin/apptainer", f'#!/bin/sh\nexec python {SCRIPTS}/report.py "$@"\n').chmod(0o755)
    site.env["PATH"] += f":{site.folder}/bin"
    site.run(f"IMAGE='my image.sif' sbatch {ROOT}/templates/apptainer.sbatch train.py")
    site.drain()
    wanted = ["exec", "--nv", "my image.sif", "launch-safe", "train.py"]
    records = site.records(clear=True)
    assert [record["argv"][1:] for record in records] == [wanted] * 2
    assert records[0]["env"]["LAUNCH_SAFE_STATE_DIR"] == f"{site.folder}/.launch-safe"
    for name in ("pbs", "lsf"):
        site.run(
            f"launch-safe template {name} | sed 's/ -- / --prefix apptainer -- /' | "
            "PBS_O_WORKDIR=$PWD PBS_NODEFILE=hosts LSB_DJOB_HOSTFILE=hosts bash"
        )
        assert [record["host"] for record in site.records(clear=True)] == ["n1", "n2"]
