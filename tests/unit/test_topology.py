"""What a launcher is, and where its ranks run."""

import pytest

from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import (
    Allocation,
    DistributedFlags,
    Gpus,
    Placement,
    Request,
    Starter,
    Task,
)
from launch_safe.topology import locate
from launch_safe.topology.locate import LOCAL, Shell, StartStep
from launch_safe.topology.planner import make_plan

SLURM = Placement("Slurm step 7.0", Starter.STEP, tasks=2)


def flags(**values):
    return Request(DistributedFlags(**values))


def config(**values):
    return Request(config=DistributedFlags(**{"num_machines": 1, "machine_rank": 0, **values}))


def plan(hosts, request=None, gpus="", **more):
    pool = Gpus(tuple(gpus))
    tasks = [Task(host, host, request or Request(), pool, **more) for host in hosts.split()]
    return make_plan(SLURM, tasks)


def counts(*args, **kwargs):
    return [share.count for share in plan(*args, **kwargs).shares]


@pytest.mark.parametrize(
    ("request_", "shell", "outcome"),
    [
        (Request(), Shell(gpus=8), LOCAL),
        (flags(num_processes=8), Shell(gpus=8), LOCAL),
        (flags(num_processes=16), Shell(gpus=8), StartStep(2)),
        (flags(num_processes=16, num_machines=1), Shell(gpus=8), LOCAL),
        (flags(num_processes=6), Shell(on_node=False), StartStep(3)),
        (flags(num_machines=2), Shell(), StartStep(2)),
        (flags(num_machines=3, machine_rank=0, main_process_ip="n1"), Shell(), StartStep(3)),
        (config(num_machines=8, num_processes=16), Shell(), StartStep(3)),
    ],
)
def test_shell_in_an_allocation(request_, shell, outcome):
    allocation = Allocation("Slurm", "7", ("n1", "n2", "n3"))
    assert locate.locate(request_, None, allocation, shell).outcome == outcome


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (flags(num_machines=2), "nothing says where the others are"),
        (flags(num_machines=2, machine_rank=2, main_process_ip="a"), "from 0 to 1"),
        (flags(num_processes=0), "is no count"),
        (flags(main_process_port=70000), "is no port"),
    ],
)
def test_impossible_flags(request_, message):
    with pytest.raises(LaunchError, match=message):
        locate.locate(request_, None, None, Shell())


def test_default_counts():
    assert counts("a b", gpus="012") == [3, 3]
    assert counts("a a b", gpus="01") == [1, 1, 2]
    assert counts("a b") == [1, 1]


def test_config_counts_per_node():
    assert counts("a b c", config(num_processes=2)) == [2, 2, 2]
    assert counts("a b c", config(num_processes=4, num_machines=2)) == [2, 2, 2]
    assert counts("a a b b", config(num_processes=4)) == [2, 2, 2, 2]
    assert "Following the scheduler" in plan("a a", config(num_processes=1)).warnings[0]


def test_hand_numbered_command_keeps_accelerates_reading_of_the_config():
    request = Request(DistributedFlags(num_machines=2, machine_rank=0), DistributedFlags(4, 1, 0))
    assert counts("a b", request) == [2, 2]


def test_count_may_match_uneven_gpus():
    request = flags(num_processes=3)
    tasks = [Task("a", "a", request, Gpus(("0", "1"))), Task("b", "b", request, Gpus(("0",)))]
    assert [share.count for share in make_plan(SLURM, tasks).shares] == [2, 1]


def test_refusals_give_the_fix():
    with pytest.raises(LaunchError, match=r"7 does not divide over 2 nodes.*use 6 or 8"):
        plan("a b", flags(num_processes=7))
    with pytest.raises(LaunchError, match="a has 2 visible GPUs for 3 ranks"):
        plan("a b", flags(num_processes=6), gpus="01")


def test_warnings():
    assert "1 of 2 on a" in plan("a b", flags(num_processes=2), gpus="01").warnings[0]
    assert "one core" in plan("a", flags(num_processes=2), cores=1, machine_cores=8).warnings[0]
    assert plan("a b", config(num_processes=2)).warnings == []


def test_a_rank_that_is_bound_to_one_core_of_many():
    (warning,) = plan("a b", cores=1, machine_cores=8).warnings
    assert "each rank on a, b is bound to one core" in warning
    assert plan("a a", cores=1, machine_cores=2).warnings == []
    assert plan("a b", cores=2, machine_cores=8).warnings == []


def bound(*pools):
    tasks = [Task("a", "a", gpus=Gpus(tuple(seen), tuple(real))) for seen, real in pools]
    return [(s.first_local_rank, s.visible, s.leader) for s in make_plan(SLURM, tasks).shares]


def test_bound_gpus_are_widened_so_that_local_rank_picks_them():
    assert bound(("1", ""), ("0", "")) == [(0, ["1", "0"], 0), (1, ["1", "0"], 0)]


def test_gpus_behind_a_cgroup_stay_apart():
    assert bound(("0", "4"), ("0", "5")) == [(0, None, 0), (0, None, 0)]
    shared_pairs = bound(("01", "45"), ("01", "45"), ("01", "67"))
    assert [view for _, view, _ in shared_pairs] == [None, ["1", "0"], None]


def test_tasks_with_gpus_to_spare_keep_them():
    assert bound(("01", ""), ("23", "")) == [(0, None, 0), (0, None, 0)]


def test_containers_with_one_host_name_are_told_apart_by_mpi():
    tasks = [Task("box", "box", local_task=n) for n in (0, 1, 0, 1)]
    assert [share.node for share in make_plan(SLURM, tasks).shares] == [0, 0, 1, 1]
