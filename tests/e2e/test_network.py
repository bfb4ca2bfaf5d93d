"""The job finds its own address, interface and port."""

import pytest
from harness import until

REDUCE = "launch-safe $S/reduce.py"
SAY_RANK = "--no_python sh -c 'echo rank $RANK of $WORLD_SIZE on $(hostname) to $MASTER_ADDR'"
SILENT = """\
import socket, time
held = socket.create_server(("", 29500))
open("listening", "w")
time.sleep(120)
"""


def envs(site):
    records = site.records()
    assert [record["total"] for record in records] == [3, 3]
    return [record["env"] for record in records]


def test_port_held_by_a_program_that_never_answers(site):
    site.write("silent.py", SILENT)
    site.start("python silent.py", host="n1")
    until((site.folder / "listening").exists)
    site.run("srun -N2 launch-safe --main_process_ip n1 --main_process_port 29500 $S/reduce.py")
    assert {(env["MASTER_ADDR"], env["MASTER_PORT"] == "29500") for env in envs(site)} == {
        ("n1", False)
    }


def test_own_name_resolves_to_loopback(site):
    for host in ("n1", "n2"):
        site.resolve(host, host, "127.0.1.1")
    site.run(f"srun -N2 {REDUCE}")
    assert {env["GLOO_SOCKET_IFNAME"] for env in envs(site)} == {"eth0"}


def test_first_interface_leads_nowhere(site):
    for number, host in enumerate(("n1", "n2")):
        address = f"10.88.{number}.1"
        up = f"ip addr add {address}/24 dev mgmt0; ip link set mgmt0 up; ip link set mgmt0-end up"
        site.change(host, up, "ip addr flush dev mgmt0; ip link set mgmt0 down")
        site.resolve(host, host, address)
    site.run(f"$MPIRUN --mca oob_tcp_if_include eth0 -H n1,n2 {REDUCE}")
    assert {(e["GLOO_SOCKET_IFNAME"], e["NCCL_SOCKET_IFNAME"]) for e in envs(site)} == {
        ("eth0", "=eth0")
    }


def test_users_interface_settings_are_kept(site):
    site.resolve("n1", "n1", "127.0.1.1")
    site.run("GLOO_SOCKET_IFNAME=mine NCCL_DEBUG=INFO srun -N2 launch-safe $S/report.py")
    found = {(r["env"]["GLOO_SOCKET_IFNAME"], r["env"]["NCCL_DEBUG"]) for r in site.records()}
    assert found == {("mine", "INFO")}


@pytest.mark.matrix
def test_infiniband_with_a_link_local_address_that_leads_nowhere(site):
    for number, host in enumerate(("n1", "n2"), 1):
        add = "ip link add ib0 type veth peer name end0; ip link set ib0 up; ip link set end0 up"
        site.change(host, f"{add}; ip addr add fe80::{number}/64 dev ib0 nodad", "ip link del ib0")
    site.run(f"srun -N2 {REDUCE}")
    assert {env.get("NCCL_SOCKET_IFNAME") for env in envs(site)} == {"=eth0"}


def test_unreachable_address_gives_way(site):
    result = site.run("srun -N2 launch-safe --main_process_ip 10.77.0.99 $S/reduce.py")
    assert {env["MASTER_ADDR"] for env in envs(site)} == {site.cluster.address("n1")}
    assert result.lines("do not reach rank 0 at 10.77.0.99")


def test_node_names_that_do_not_resolve_and_no_slurm_programs(site):
    site.resolve("n2", "n1", None)
    site.run("srun -N2 env PATH=/nowhere $(which launch-safe) $S/reduce.py")
    assert envs(site)
    assert not list(site.folder.glob(".launch-safe*"))


def assert_led_by_n2(result):
    lead = result.site.cluster.address("n2")
    hosts = enumerate(("n2", "n2", "n1", "n1"))
    assert sorted(result.lines(" of 4 on ")) == [
        f"rank {n} of 4 on {h} to {lead}" for n, h in hosts
    ]


def test_mpi_without_mpi4py_or_a_shared_disk(site):
    site.write("hide/mpi4py.py", "raise ImportError")
    private = f"--wdir {site.cluster.private} env PYTHONPATH={site.folder}/hide HOME={site.cluster.private}"
    assert_led_by_n2(
        site.run(f"$MPIRUN -H n2,n1 {private} launch-safe --num_processes 4 {SAY_RANK}")
    )


def mpich_on_private_disks(site):
    site.add_mpich()
    private = f"-wdir {site.cluster.private} env HOME={site.cluster.private}"
    return f"$MPICH -hosts n2,n1 -n 2 {private} launch-safe --num_processes 4"


def test_mpi4py_carries_the_address_where_nothing_else_does(site):
    result = site.run(f"{mpich_on_private_disks(site)} {SAY_RANK}")
    assert result.lines("4 ranks on 2 nodes")
    assert_led_by_n2(result)


def test_without_mpi4py_that_job_names_the_timeout(site):
    site.write("hide/mpi4py.py", "raise ImportError")
    line = f"{mpich_on_private_disks(site)} --join-timeout 3 {SAY_RANK}"
    assert "--join-timeout" in site.run(f"PYTHONPATH={site.folder}/hide {line}", "fails").text


def test_node_that_never_arrives_is_named(site):
    line = "[ $(hostname) = n2 ] || launch-safe --join-timeout 5 $S/report.py"
    result = site.run(f"srun -N3 sh -c '{line}'", code=1)
    assert len(result.lines("task 1 (nothing from n2) did not arrive within 5 s")) == 1
    assert not site.records()


def test_one_host_job_listens_on_loopback_alone(site):
    site.start("launch-safe --num_processes 2 $S/sleeper.py", host="n3")
    launcher = site.await_records(2)[0]["parent"]
    sockets = site.run("ss -Hltnp", host="n3").lines(f"pid={launcher},")
    assert {line.split()[3].rpartition(":")[0] for line in sockets} == {"127.0.0.1"}
