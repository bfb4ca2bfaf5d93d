"""One command that starts all nodes itself, from a hostfile of DeepSpeed's or of MPI's."""

import pytest

BLOCK = "n1:0/0 n1:1/0 n2:0/1 n2:1/1"
HOSTFILE = (
    "launch-safe --use_deepspeed --deepspeed_hostfile hosts --num_machines 2 --num_processes 4"
)


@pytest.mark.parametrize(
    "line",
    [
        f"{HOSTFILE} --deepspeed_multinode_launcher pdsh",
        f"{HOSTFILE} --deepspeed_multinode_launcher mpich",
        f"salloc -N2 {HOSTFILE} --deepspeed_multinode_launcher slurm",
        f"salloc -N2 {HOSTFILE} --deepspeed_multinode_launcher openmpi",
        f"srun -N2 {HOSTFILE} --deepspeed_multinode_launcher pdsh",
        "srun -N2 launch-safe --cpu --mpirun_hostfile hosts --num_machines 2 --num_processes 4",
    ],
    ids="pdsh mpich slurm openmpi-in-salloc pdsh-under-srun mpirun-under-srun".split(),
)
def test_each_starter_passes_on_arguments_and_variables(site, line):
    site.write("hosts", "n1 slots=2\nn2 slots=2\n")
    site.run(f"MY_SETTING='a b;c' {line} $S/report.py 'x y' '$z'")
    assert site.layout() == BLOCK
    assert {(r["env"]["MY_SETTING"], *r["argv"][1:]) for r in site.records()} == {
        ("a b;c", "x y", "$z")
    }
    assert not (site.folder / ".deepspeed_env").exists()


def test_dry_run_shows_the_commands_and_no_token(local):
    local.write("hosts", "n1 slots=2\nn2 slots=2\n")
    plan = local.run(f"HF_TOKEN=secret {HOSTFILE} --dry-run --json x.py").json()
    assert (plan["action"], [argv[0] for argv in plan["commands"]]) == ("start", ["ssh", "ssh"])
    assert "secret" not in str(plan)


def test_deepspeed_host_filter_and_variable_file(site):
    site.write("hosts", "n1 slots=2\nn2 slots=2\nn3 slots=2\n")
    site.write(".deepspeed_env", "NCCL_DEBUG=WARN\nRATE=stale\n")
    site.run(f"RATE=new {HOSTFILE} --deepspeed_inclusion_filter n2@n3:1 $S/report.py")
    assert site.layout() == "n2:0/0 n2:1/0 n3:0/1"
    assert {(r["env"]["NCCL_DEBUG"], r["env"]["RATE"]) for r in site.records()} == {("WARN", "new")}
