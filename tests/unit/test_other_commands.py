"""The command lines of torchrun, `deepspeed` and the front ends, up to the start of a job."""

import os
from unittest import mock

import pytest

from launch_safe.cli import launch
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import DistributedFlags, Gpus, Request, Task
from launch_safe.submit import args as wrapper_args
from launch_safe.submit import limits, srun
from launch_safe.topology.locate import LOCAL
from launch_safe.topology.planner import make_plan


@pytest.fixture(autouse=True)
def clean_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hosts").write_text("a slots=2\nb slots=2\n")
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "DS_ACCELERATOR": "cpu"}
    with mock.patch.dict(os.environ, env, clear=True):
        yield


def read(line):
    words = line.split()
    while "=" in words[0] and not words[0].startswith("-"):
        os.environ.update([words.pop(0).split("=")])
    return launch._read_other(words)


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("torchrun", (1, None, None, None, None)),
        ("torchrun --standalone --nproc-per-node 3 --master_port 5", (3, 1, None, None, 0)),
        ("torchrun --nnodes 2", (1, 2, 0, "127.0.0.1", None)),
        ("torchrun --nnodes 1:3 --node_rank 2 --rdzv_endpoint [::1]:7", (1, 3, 2, "::1", 7)),
        ("torchrun --nnodes 2 --rdzv_backend c10d --rdzv_endpoint a --node_rank 1", (1, 2, None, "a", 29400)),
        ("PET_NNODES=4 PET_NODE_RANK=3 PET_NPROC_PER_NODE=8 PET_MASTER_ADDR=a torchrun --nnodes 5", (8, 5, 3, "a", None)),
        ("deepspeed -H hosts --no_ssh --node_rank 1 --master_addr c", (None, 2, 1, "c", 29500)),
    ],
)  # fmt: skip
def test_the_place_in_the_job(line, flags):
    assert read(f"{line} train.py").other.request.flags == DistributedFlags(*flags)


def test_our_flags_go_before_the_name_and_all_after_the_script_is_its_own():
    command = read("--state-dir trl --max_restarts=2 --resume deepspeed train.py --requeue")
    options = command.options
    assert (options.state_dir, options.resume, options.requeue) == ("trl", True, False)
    assert (command.args.max_restarts, command.script) == (2, ["train.py", "--requeue"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("torchrun --requeue x.py", "own flags go before `torchrun`"),
        ("deepspeed --resume x.py", "own flags go before `deepspeed`"),
        ("--via accelerate torchrun x.py", "--via accelerate cannot start the ranks of torchrun"),
        ("torchrun --virtual-local-rank x.py", "cannot honour torchrun's --virtual_local_rank"),
        ("PET_RUN_PATH=1 torchrun x.py", "cannot honour torchrun's PET_RUN_PATH"),
        ("torchrun --rdzv_backend etcd x.py", "--rdzv_backend etcd"),
        ("torchrun --rdzv_backend c10d --rdzv_conf store_type=file x.py", "store_type=file"),
        ("torchrun --rdzv_backend c10d --nnodes 1:4 x.py", "--nnodes 1:4: nodes cannot come"),
        ("torchrun --signals-to-handle SIGTERM,SIGALRM x.py", "cannot honour SIGALRM"),
        ("torchrun --standalone --nnodes 2 x.py", "--standalone is for one node"),
        ("torchrun --nnodes 0 x.py", "--nnodes 0 is no count"),
        ("torchrun --nnodes= x.py", "--nnodes is ''"),
        ("torchrun --nnodes two x.py", "--nnodes is 'two'"),
        ("torchrun --nproc_per_node many x.py", "nproc_per_node value: many"),
        ("torchrun -m --no-python x", "exclude each other"),
        ("--max-restarts -1 torchrun x.py", "--max_restarts -1 is no count"),
        ("deepspeed --autotuning run x.py", "cannot honour deepspeed's --autotuning"),
        ("deepspeed -H hosts --launcher_args=-v x.py", "cannot honour deepspeed's --launcher_args"),
        ("deepspeed -H hosts --launcher pbs x.py", "--launcher pbs is not one of"),
        ("deepspeed -H hosts --include c x.py", "'c' not found in hostfile"),
        ("deepspeed -H hosts --exclude a@b x.py", "leaves no slot"),
        ("deepspeed -H hosts --no_ssh x.py", "--node_rank is not set"),
        ("deepspeed --num_nodes 2 x.py", "no extra nodes"),
        ("trl env", "`trl env` is no training"),
        ("axolotl preprocess a.yml", "`axolotl preprocess` is no training"),
        ("axolotl train a.yml --sweep=b.yml", "cannot honour axolotl's --sweep"),
        ("USE_RAY=1 lmf train a.yml", "cannot honour USE_RAY"),
    ],
)
def test_refusals_name_their_cause(line, message):
    with pytest.raises(LaunchError, match=message):
        read(line)


def test_a_front_end_that_is_not_installed_is_named(capfd):
    with pytest.raises(LaunchError, match="before it started a training"):
        read("axolotl train a.yml")
    assert "has no axolotl" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("path", "is_script"),
    [("torchrun", True), ("torchrun/__main__.py", True), ("torchrun/zero3.json", False)],
)
def test_a_script_of_that_name_wins_and_a_folder_of_configs_does_not(tmp_path, path, is_script):
    (tmp_path / path).parent.mkdir(exist_ok=True)
    (tmp_path / path).touch()
    assert (read("--resume torchrun x.py") is None) == is_script


@pytest.mark.parametrize("line", ["--no_python torchrun x.py", "-m trl sft", "x.py deepspeed"])
def test_after_accelerates_words_the_name_is_the_scripts(line):
    assert read(line) is None


def test_more_ranks_than_gpus_is_a_warning_where_the_launcher_allows_it():
    request = Request(DistributedFlags(4), counts_per_node=True, launcher="torchrun")
    plan = make_plan(LOCAL, [Task("a", "a", request, Gpus(("0",)))])
    assert (plan.world_size, plan.shares[0].visible) == (4, None)
    assert "1 visible GPU for 4 ranks" in plan.warnings[0]


@pytest.mark.parametrize(
    ("words", "script", "restarts"),
    [
        ("torchrun --standalone --max-restarts 2 train.py --max-restarts 9", "train.py", 2),
        ("--requeue --max-restarts 3 deepspeed --module pkg.train a.py", None, 3),
        ("--requeue trl sft --reward a.py", None, 0),
    ],
)
def test_what_the_wrappers_read(words, script, restarts):
    given = wrapper_args.parse("sbatch", ["--", *words.split()])
    assert (given.script(), limits.read(given.words, {}).max_restarts) == (script, restarts)


@pytest.mark.parametrize(
    ("flags", "keeps"),
    [("--standalone", True), ("--nnodes=1", True), ("--nnodes 1:4", False), ("--nnodes 12", False)],
)
def test_separate_jobs_keep_their_own_gpus(flags, keeps):
    with mock.patch.object(srun, "unbind_gpus", return_value=["--gpu-bind=none"]):
        added = srun.step_flags([[]], {}, ["torchrun", *flags.split(), "train.py"])
    assert ("--gpu-bind=none" not in added) == keeps


def test_a_scripts_own_count_of_nodes_keeps_no_binding():
    with mock.patch.object(srun, "unbind_gpus", return_value=["--gpu-bind=none"]):
        assert "--gpu-bind=none" in srun.step_flags([[]], {}, ["train.py", "--num_nodes", "1"])
