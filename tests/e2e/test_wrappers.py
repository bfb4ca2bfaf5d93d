"""`launch-safe srun`, `mpirun` and `sbatch` start what was typed."""

import os
import sys

import pytest
from harness import SCRIPTS
from samples import AWKWARD

REPORT = f"--prefix 'python {SCRIPTS}/report.py'"


@pytest.mark.parametrize(
    ("start", "hosts"),
    [
        ("launch-safe sbatch -N2 --export=NONE --comment 'a # b' -J \"it's\"", "n1 n2"),
        ("launch-safe sbatch -w n1 -c2 : -w n[2-3] -N2", "n1 n2 n3"),
        ("srun-safe -w n[2-3]", "n2 n3"),
        ("launch-safe mpirun -H n1:4,n3:4", "n1 n3"),
        ("PATH=$HYDRA_PATH launch-safe mpirun -hosts n1:4,n2:4", "n1 n2"),
    ],
    ids=["sbatch", "heterogeneous", "srun", "open-mpi", "hydra"],
)
def test_arguments_and_variables_arrive_as_typed(site, start, hosts):
    site.write("setup", "export FROM_SETUP=yes\r\n")
    site.env |= {"HF_TOKEN": "hf_secret", "HYDRA_PATH": site.hydra_path()}
    (site.folder / "words").write_bytes(b"".join(os.fsencode(word) + b"\0" for word in AWKWARD))
    prefix = f"--prefix '{sys.executable} {SCRIPTS}/report.py'"
    site.run(
        f"mapfile -d '' words <words; {start} --setup setup {prefix} -- t.py \"${{words[@]}}\""
    )
    site.drain()
    records = site.records()
    assert [record["host"] for record in records] == hosts.split()
    for record in records:
        assert record["argv"][1:] == ["launch-safe", "t.py", *AWKWARD]
        assert record["env"]["FROM_SETUP"] == "yes"
        assert ("HF_TOKEN" in record["env"]) == ("NONE" not in start)


def test_sbatch_passes_on_slurms_refusal(site):
    refused = site.run(f"launch-safe sbatch -p absent {REPORT} -- t.py", 1)
    assert "invalid partition" in refused.text


def test_sbatch_wait_passes_on_the_jobs_id_and_exit_code(site):
    waited = site.run(
        """launch-safe sbatch --wait --parsable --prefix "sh -c 'exit 9'" -- t.py""", 9
    )
    assert waited.text.strip().isdecimal()
