"""Other people's scripts, unchanged, on two nodes."""

import pytest
from harness import by_hand

pytestmark = pytest.mark.matrix

SFT = (
    "--model_name_or_path model --dataset_name data --use_peft --lora_target_modules c_attn "
    "--use_cpu true --bf16 false --max_steps 4 --save_steps 2 --learning_rate 0.01 "
    "--dataset_num_proc 2 --report_to none --disable_tqdm true"
)


def test_datasets_map_with_workers_runs_once_per_disk(site):
    result = site.run("srun -N2 launch-safe --num_processes 4 $S/mapping.py")
    assert not result.lines("launch-safe: warning")
    assert [set(record["sums"].values()) for record in site.records()] == [{9900}] * 4
    mappers = {path.name: path.read_text() for path in site.folder.glob("mapped-*")}
    assert mappers == {"mapped-shared": "00", "mapped-private": "0022", "mapped-lagging": "00"}


@pytest.mark.parametrize("script", ["test_script", "test_sync", "test_ops"])
def test_accelerates_own_scripts(site, script):
    """`accelerate test` runs the first. On CPU, `test_distributed_data_loop` hangs under torchrun too."""
    result = site.run(f"srun -N2 launch-safe -m accelerate.test_utils.scripts.{script}")
    assert result.lines("2 ranks on 2 nodes")
    assert not result.lines("launch-safe: warning")


def test_trl_is_refused_with_a_command_that_trains_the_same_adapter(site):
    site.run("python $S/tiny_chat.py")
    front_end = f"--no_python trl sft --nproc_per_node 2 {SFT} --output_dir $PRIVATE/out"
    refused = site.run(f"srun -N2 launch-safe {front_end}", code=2)
    (line,) = refused.lines("  launch-safe -m trl.scripts.sft --model_name_or_path")
    assert not list(site.private("n1").glob("out/*"))

    result = site.run("srun -N2" + line.partition(":")[2])
    assert not result.lines("launch-safe: warning")
    site.run(by_hand(2) + f"-m trl.scripts.sft {SFT} --output_dir stock'")
    for name in ("adapter_model.safetensors", "checkpoint-2/adapter_model.safetensors"):
        expected = (site.folder / "stock" / name).read_bytes()
        for host in ("n1", "n2"):
            assert (site.private(host) / "out" / name).read_bytes() == expected


def test_trl_with_one_process_a_rank_is_refused_before_it_hangs(site):
    result = site.run(f"srun -N2 launch-safe --no_python trl sft {SFT} --output_dir out", "fails")
    assert result.lines("the front end has joined the job itself")
    assert len(result.lines("  launch-safe -m trl.scripts.sft --model_name_or_path")) == 1
