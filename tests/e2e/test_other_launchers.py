"""`launch-safe torchrun` and `launch-safe deepspeed`, against the real launchers."""

import json

import pytest
from harness import in_matrix, stack
from rank_view import compare
from runs import json_lines, manifest

ARGUMENTS = """--lr 1e-3 'a b' '' '$HOME' '${local_rank}' -- --dry-run --requeue é"""
REPORT = f"$S/report.py {ARGUMENTS}"
# torchrun chooses these anew for each job, unless the command names a port.
CHOSEN = ("MASTER_ADDR", "MASTER_PORT")
# With these, torch joins launch-safe's store. docs/reference.md lists them.
FOR_THE_STORE = ("TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_RESTART_COUNT")
HOSTS = "n1 slots=2\nn2 slots=2\nn3 slots=2\n"
UNUSED_CONFIG = "mixed_precision: bf16\nnum_processes: 5"
ZERO = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 2}}
matrix = pytest.mark.matrix


def places(site):
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
    return " ".join(r["host"] + ":" + "/".join(r["env"][n] for n in names) for r in site.records())


@pytest.mark.parametrize(
    ("line", "but"),
    [
        (f"PET_NPROC_PER_NODE=2 SAFE torchrun --master-port 29651 --rdzv_id a --role x --max_restarts 2 {REPORT}", ()),
        in_matrix(f"SAFE torchrun {REPORT}", (*CHOSEN, "TORCHELASTIC_RUN_ID")),
        in_matrix("PYTHONPATH=$S SAFE torchrun --standalone --nproc-per-node cpu -m report x", (*CHOSEN, "TORCHELASTIC_RUN_ID")),
        in_matrix("SAFE torchrun --rdzv-backend c10d --rdzv-endpoint localhost:29652 --nproc_per 2 --no-python python $S/report.py", CHOSEN),
    ],
    ids=["static", "no flags", "standalone", "c10d"],
)  # fmt: skip
def test_same_as_torchrun(local, line, but):
    local.write("hf/accelerate/default_config.yaml", UNUSED_CONFIG)
    compare(local, line, but)


@matrix
def test_same_as_the_torchrun_of_torch_2_1(local):
    local.use(stack("torch-2.1"))
    line = "SAFE torchrun --nproc_per_node 2 --master_port 29656 $S/report.py '${local_rank}'"
    compare(local, line)


@pytest.mark.parametrize(
    "line",
    [
        f"SAFE deepspeed --num_gpus 2 --master_port 29653 {REPORT}",
        in_matrix(f"SAFE deepspeed --master_port 29653 {REPORT}"),
        in_matrix(
            "LOCAL_SIZE=4 CUDA_VISIBLE_DEVICES=3,1 SAFE deepspeed --master_port 29653 $S/report.py"
        ),
        in_matrix(
            "LOCAL_SIZE=4 PYTHONPATH=$S SAFE deepspeed -i localhost:2 --master_port 29653 --module report"
        ),
        in_matrix(
            "SAFE deepspeed --num_gpus=2 --master_port 29653 --no_local_rank --no_python python $S/report.py"
        ),
    ],
    ids=["count", "no count", "visible devices", "include", "no local rank"],
)
def test_same_as_deepspeed(local, line):
    """On CPU, DeepSpeed takes LOCAL_SIZE for the number of devices."""
    local.write("hf/accelerate/default_config.yaml", UNUSED_CONFIG)
    compare(local, line, FOR_THE_STORE)


@matrix
@pytest.mark.parametrize(
    ("line", "but"),
    [
        ("SAFE torchrun --nnodes 2 --node_rank $SLURM_PROCID --master_addr n1 --nproc_per_node 2", ()),
        ("PET_NNODES=2 PET_NODE_RANK=$SLURM_PROCID PET_MASTER_ADDR=n1 PET_MASTER_PORT=29654 SAFE torchrun", ()),
        ("SAFE torchrun --nnodes 2 --nproc_per_node 2 --rdzv_backend c10d --rdzv_endpoint n1:29655 --rdzv_id 7", CHOSEN),
        ("SAFE deepspeed -H hosts --num_nodes 2 --no_ssh --node_rank $SLURM_PROCID --master_addr n1", FOR_THE_STORE),
    ],
    ids=["static", "variables", "c10d", "deepspeed"],
)  # fmt: skip
def test_same_on_two_nodes(site, line, but):
    site.write("hosts", HOSTS)
    compare(site, f"srun -N2 -w n[1-2] bash -c '{line} $S/report.py x'", but)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("launch-safe srun -N2 -- --resume torchrun --nproc_per_node 2", "n1:0/4/0 n1:1/4/1 n2:2/4/0 n2:3/4/1"),
        in_matrix("srun -N2 launch-safe torchrun --nproc_per_node 1", "n1:0/2/0 n2:1/2/0"),
        in_matrix("srun -N2 launch-safe torchrun --nnodes 1:3 --rdzv_backend c10d", "n1:0/2/0 n2:1/2/0"),
        in_matrix("srun -N1 -n2 launch-safe torchrun --standalone", "n1:0/1/0 n1:0/1/0"),
        in_matrix("salloc -N2 launch-safe torchrun --nnodes 2", "n1:0/2/0 n2:1/2/0"),
        in_matrix("$MPIRUN -H n1,n2 launch-safe torchrun", "n1:0/2/0 n2:1/2/0"),
        in_matrix("launch-safe srun -N2 -- deepspeed --num_gpus 1", "n1:0/2/0 n2:1/2/0"),
        in_matrix("srun -N2 launch-safe deepspeed -H hosts -i n1:1@n2", "n1:0/3/0 n2:1/3/0 n2:2/3/1"),
        in_matrix("launch-safe deepspeed -H hosts --include n3:1 --force_multi", "n3:0/1/0"),
        in_matrix("launch-safe deepspeed -H hosts --num_nodes 2 --num_gpus 1 --launcher OpenMPI", "n1:0/2/0 n2:1/2/0"),
    ],
)  # fmt: skip
def test_ways_to_start(site, line, expected):
    site.write("hosts", HOSTS)
    site.run(f"{line} $S/report.py")
    assert places(site) == expected


@matrix
@pytest.mark.parametrize(
    "flags",
    ["--master_addr n1 $([ $HOSTNAME = n2 ] && echo --node_rank 1)", "--rdzv_backend c10d --rdzv_endpoint n1"],
)  # fmt: skip
def test_torchrun_typed_on_each_host(site, flags):
    line = f"launch-safe torchrun --nnodes 2 {flags} $S/report.py"
    for job in [site.start(line, host) for host in ("n2", "n1")]:
        job.wait()
    assert places(site) == "n1:0/2/0 n2:1/2/0"


@matrix
def test_deepspeed_starts_the_hosts_with_its_variable_file(site):
    site.write("hosts", HOSTS)
    site.write(".deepspeed_env", 'RATE=new  # checked\r\nexport WORDS="a b"\r\nMORE=$BASE:y\r\n')
    site.run("printf 'TMPDIR=/var/tmp\\nCACHE=/c/$HOSTNAME\\n' >> .deepspeed_env")
    site.run("RATE=old BASE=x launch-safe deepspeed -H hosts -e n1@n3:0 $S/report.py 'x y'")
    assert places(site) == "n2:0/3/0 n2:1/3/1 n3:2/3/0"
    records = site.records()
    assert [r["env"]["CUDA_VISIBLE_DEVICES"] for r in records] == ["0,1", "0,1", "1"]
    assert [r["argv"][1:] for r in records] == [[f"--local_rank={n}", "x y"] for n in (0, 1, 0)]
    for record in records:
        assert [record["env"][name] for name in ("RATE", "WORDS", "MORE")] == ["new", "a b", "x:y"]
        assert (record["env"]["TMPDIR"], record["env"]["CACHE"]) == (
            "/var/tmp",
            f"/c/{record['host']}",
        )
        assert str(site.folder) in record["path"]


@matrix
def test_deepspeed_keeps_to_the_gpus_that_slurm_gave(site):
    holder = site.start("srun -w n1 --gpus 1 bash -c 'touch held; sleep 100'")
    site.run("until [ -e held ]; do sleep 0.1; done")
    site.run("srun -w n1 --gpus 1 launch-safe deepspeed --num_gpus 1 $S/report.py")
    assert holder.process.poll() is None
    assert [record["env"]["CUDA_VISIBLE_DEVICES"] for record in site.records()] == ["1"]


@matrix
@pytest.mark.parametrize(
    ("launcher", "more"),
    [
        ("torchrun --nproc_per_node 2 --max-restarts 1", {}),
        ("--max-restarts 1 deepspeed --num_gpus 2 --no_local_rank", {"deepspeed": ZERO}),
    ],
    ids=["torchrun", "deepspeed"],
)
def test_a_crashed_training_resumes_to_the_same_weights(local, launcher, more):
    for name, crash in (("unbroken", None), ("crashed", 5)):
        how = json.dumps({"out": name, "crash": crash} | more)
        local.run(f"launch-safe {launcher} $S/requeued.py {name} '{how}'")
    unbroken, *_, resumed = json_lines(local.folder / "starts.jsonl")
    assert (resumed["name"], resumed["from"], resumed["to"]) == ("crashed", 4, 20)
    assert resumed["weights"] == unbroken["weights"]
    last = local.folder / "crashed" / "checkpoint-20"
    assert (manifest(last)["ranks"], (last / "latest").exists()) == (2, bool(more))


@matrix
def test_log_files(local):
    local.write("say.py", "import os; print('hello', os.environ['RANK'])")
    line = "launch-safe torchrun --nproc_per_node 2 --local-ranks-filter 1 --role r -t 3 say.py"
    assert local.run(line).lines("hello") == ["[r1]:hello 1"]
    line = "launch-safe deepspeed --num_gpus 2 --enable_each_rank_log logs say.py"
    assert not local.run(line).lines("hello")
    assert [path.read_text() for path in local.folder.glob("logs/*_rank1.log")] == ["hello 1\n"]


@matrix
def test_a_script_with_a_launchers_name_still_runs(local):
    local.write("torchrun", "print('the script ran')")
    assert local.run("launch-safe --requeue torchrun --nproc_per_node 2").lines("the script ran")
