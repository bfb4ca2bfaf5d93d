import pytest

from launch_safe import cluster
from launch_safe.cluster.slurm import step
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Allocation, DistributedFlags, Gpus, Placement, Request, Task
from launch_safe.topology import locate
from launch_safe.topology.hosts import expand_hostlist, parse_hostfile
from launch_safe.topology.locate import LOCAL, Shell, StartStep
from launch_safe.topology.planner import make_plan

STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "1",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NODELIST": "n[2-3]",
    "SLURM_JOB_NODELIST": "n[1-3]",
}
SLURM = Placement("Slurm step 7.0", "slurm", tasks=2)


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


def test_host_list_keeps_order_and_padding():
    assert expand_hostlist("z[09-10],a,r[1-2]n[3,1]") == "z09 z10 a r1n3 r1n1 r2n3 r2n1".split()


@pytest.mark.parametrize(
    "text", ["n[1-", "n]", "n[3-1]", "n[a]", "n[]", "n[1-999999999]", "a[1-999]b[1-999]"]
)
def test_bad_host_list_is_refused(text):
    with pytest.raises(LaunchError, match="host list"):
        expand_hostlist(text)


@pytest.mark.parametrize("text", ["n" + "[1-65536]" * 9999, "n" * 99999 + "[1-65536]"], ids=len)
def test_huge_host_list_is_refused(text):
    with pytest.raises(LaunchError, match="more than"):
        expand_hostlist(text)


def test_what_deepspeed_and_open_mpi_let_pass_in_a_hostfile():
    text = "n1 slots=8 a100\nn2 slots=4,\n/* a\nb */ u@n3 cpu=2 // c\n^n4\nn4\nfd00::1 slots=2"
    assert parse_hostfile(text, "f") == {"n1": 8, "n2": 4, "u@n3": 2, "fd00::1": 2}


def test_hostfile_spellings():
    text = "# hosts\r\nn1\tslots=2 max_slots=4  # first\r\n\r\nn2:3\nn3\nn3\nn4 slots = '2'\nn5 slots=0"
    assert parse_hostfile(text, "f") == {"n1": 2, "n2": 3, "n3": 2, "n4": 2}


@pytest.mark.parametrize("line", ["n2 slots=two", "-oProxyCommand=x slots=1", "n2 8"])
def test_bad_hostfile_names_the_line(line):
    with pytest.raises(LaunchError, match="f, line 2"):
        parse_hostfile(f"n1 slots=1\n{line}\n", "f")


def test_step_uses_its_own_hosts():
    found = cluster.detect(STEP)
    assert (found.task, found.tasks, found.hosts) == (1, 2, ("n2", "n3"))


@pytest.mark.parametrize("step", ["4294967290", ""])
def test_batch_and_interactive_shells_are_no_steps(step):
    assert cluster.detect({**STEP, "SLURM_STEP_ID": step}) is None


@pytest.mark.parametrize(
    "mpi",
    [
        {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"},
        {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "I_MPI_INFO_NP": "4"},
        {"MV2_COMM_WORLD_RANK": "3", "MV2_COMM_WORLD_SIZE": "4", "MV2_COMM_WORLD_LOCAL_RANK": "1"},
    ],
)
def test_mpi_wins_over_inherited_slurm(mpi):
    found = cluster.detect(STEP | mpi)
    assert (found.kind, found.task, found.tasks) == ("mpi", 3, 4)


def test_srun_with_pmi_is_still_slurm():
    assert cluster.detect(STEP | {"PMI_RANK": "1", "PMI_SIZE": "2"}).kind == "slurm"


def test_open_mpi_host_list():
    env = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "3"}
    found = cluster.detect(env | {"OMPI_MCA_orte_node_regex": "login,gpu[3:9-10,2]@0(4)"})
    assert (found.starter, found.hosts) == ("login", ("gpu009", "gpu010", "gpu002"))


def test_open_mpi_5_names_only_the_host_of_mpirun():
    env = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "3"}
    env["PMIX_NAMESPACE"] = "prterun-gpu-a-01-4321@1"
    assert (cluster.detect(env).starter, cluster.detect(env).hosts) == ("gpu-a-01", ())
    assert cluster.detect(STEP | env).hosts == ("n1", "n2", "n3")


def test_broken_scheduler_variables_are_named():
    with pytest.raises(LaunchError, match="SLURM_PROCID is 'x'"):
        cluster.detect(STEP | {"SLURM_PROCID": "x"})


def test_heterogeneous_allocation_covers_all_components():
    env = {
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_NODELIST_HET_GROUP_0": "n3",
        "SLURM_JOB_NODELIST_HET_GROUP_1": "n[1-2]",
    }
    assert step.allocation(env).hosts == ("n3", "n1", "n2")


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
    allocation = Allocation("7", ("n1", "n2", "n3"))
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


def test_hand_wired_command_keeps_accelerates_reading_of_the_config():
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
