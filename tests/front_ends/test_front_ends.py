"""The real `trl`, axolotl and LLaMA-Factory, with launch-safe typed in front of their commands."""

import json
import sys

import pytest
from harness import BIN, ROOT, SCRIPTS, need
from rank_view import compare
from runs import json_lines

pytestmark = pytest.mark.front_ends

SHARED = (
    "max_steps: 20\nsave_steps: 4\nlogging_steps: 1\nlearning_rate: 0.01\nbf16: false\nseed: 1\n"
)
CONFIGS = {
    "trl": """\
model_name_or_path: model
dataset_name: data
per_device_train_batch_size: 2
use_cpu: true
report_to: none
disable_tqdm: true
env:
  FROM_THE_FILE: a b
""",
    "axolotl": """\
base_model: model
datasets: [{path: data/train.jsonl, type: completion, ds_type: json}]
dataset_num_proc: 1
sequence_len: 16
micro_batch_size: 2
gradient_accumulation_steps: 1
optimizer: adamw_torch
ddp_backend: gloo
dataloader_num_workers: 0
dataloader_pin_memory: false
save_total_limit: 9
""",
    "llamafactory": """\
model_name_or_path: model
stage: pt
do_train: true
finetuning_type: full
dataset: words
dataset_dir: data
cutoff_len: 8
per_device_train_batch_size: 2
use_cpu: true
report_to: none
disable_tqdm: true
""",
}
TRL, AXOLOTL = "trl sft --config job.yaml", "axolotl train job.yaml"
LLAMAFACTORY = "llamafactory-cli train job.yaml"
# torchrun chooses these anew for each job. The last is torch's default, which an import exports.
CHOSEN = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHINDUCTOR_CACHE_DIR")


def prepare(site, name, plant):
    folder = BIN if name == "trl" else ROOT / f".venv-{name}" / "bin"
    need((folder / "launch-safe").exists(), f"{name} is missing: run `make front-ends`")
    site.env |= {
        "PATH": f"{folder}:{site.env['PATH']}",
        "PYTHONPATH": str(SCRIPTS.parent / "planted"),
        "PLANT": plant,
        "LAUNCH_SAFE_STATE_DIR": "state",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "AXOLOTL_DO_NOT_TRACK": "1",
    }
    site.write("job.yaml", SHARED + CONFIGS[name])
    site.write(".env", "UNREAD=1\n")  # axolotl looks for one above its own code, and not here.


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("trl", f"SAFE {TRL} --output_dir 'a b'"),
        ("trl", f"SAFE {TRL} --nproc_per_node 2 --output_dir out"),
        ("trl", f"SAFE {TRL} --accelerate_config multi_gpu --num_processes 2 --main_process_port 29661"),
        ("axolotl", f"SAFE {AXOLOTL} --learning-rate 0.5 -- --multi_gpu --num_processes 2 --main_process_port 29662"),
        ("axolotl", f"SAFE {AXOLOTL} --launcher torchrun -- --nproc_per_node 2"),
        ("llamafactory", f"FORCE_TORCHRUN=1 NPROC_PER_NODE=2 SAFE {LLAMAFACTORY} output_dir=out"),
    ],
    ids=["trl alone", "trl torchrun", "trl accelerate", "axolotl accelerate", "axolotl torchrun", "llamafactory"],
)  # fmt: skip
def test_ranks_get_what_the_front_end_gives_them(local, name, line):
    prepare(local, name, "record")
    compare(local, line, CHOSEN)


@pytest.mark.parametrize(
    ("name", "line", "words"),
    [
        (
            "axolotl",
            f"{AXOLOTL} --launcher python --seed 3",
            ["-m", "axolotl.cli.train", "job.yaml", "--seed=3"],
        ),
        ("llamafactory", "lmf train job.yaml seed=3", ["job.yaml", "seed=3"]),
    ],
)
def test_a_training_in_the_front_ends_own_process_becomes_one_plain_rank(local, name, line, words):
    prepare(local, name, "record")
    local.run(f"launch-safe {line}")
    (record,) = local.records()
    assert " ".join(words) in " ".join(record["command"])
    assert not {"RANK", "TORCH_NCCL_AVOID_RECORD_STREAMS"} & record["env"].keys()
    assert "LAUNCH_SAFE_RUN_ID" in record["env"]


def figures(folder):
    """What the last checkpoint has logged of each step, without the speeds."""
    state = json.loads((folder / "checkpoint-20" / "trainer_state.json").read_text())
    kept = ("step", "loss", "num_tokens", "tokens/total", "tokens/trainable")
    return [{name: row[name] for name in kept if name in row} for row in state["log_history"]]


def make_model(site):
    site.run(f"PLANT= {sys.executable} $S/tiny_chat.py")
    words = {"words": {"file_name": "train.jsonl", "columns": {"prompt": "text"}}}
    site.write("data/dataset_info.json", json.dumps(words))


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("trl", f"{TRL} --output_dir out", f"{TRL} --output_dir stock --nproc_per_node 2"),
        ("axolotl", f"{AXOLOTL} --output-dir out", f"ACCELERATE_USE_CPU=true {AXOLOTL} --output-dir stock --launcher torchrun -- --nproc_per_node 2"),
        ("llamafactory", f"{LLAMAFACTORY} output_dir=out", f"FORCE_TORCHRUN=1 NPROC_PER_NODE=2 {LLAMAFACTORY} output_dir=stock"),
    ],
    ids=["trl", "axolotl", "llamafactory"],
)  # fmt: skip
def test_a_kill_and_a_requeue_end_as_the_unbroken_run(site, name, ours, theirs):
    prepare(site, name, "faults")
    make_model(site)
    site.run(f"PLANT= {theirs}", host="n1")
    line = f"launch-safe sbatch --parsable -N2 -o job.log -- --requeue --max-restarts 1 {ours}"
    job = site.submit(line)
    site.start("while squeue --noheader | grep -q .; do sleep 0.5; done").wait(timeout=400)
    print((site.folder / "job.log").read_text())

    assert site.jobs()[job] == ("COMPLETED", 1)
    (events,) = map(json_lines, site.folder.rglob("events.jsonl"))
    causes = [event["cause"] for event in events if event["event"] == "attempt"]
    first, second = (event["step"] for event in events if event["event"] == "resume")
    assert (causes, first) == (["start", "restart", "requeue"], 4)
    assert 12 <= second < 20
    out, stock = site.folder / "out", site.folder / "stock"
    assert figures(out) == figures(stock)
    assert name != "axolotl" or figures(out)[-1]["tokens/total"] > 0
    assert (out / "model.safetensors").read_bytes() == (stock / "model.safetensors").read_bytes()


def test_without_the_guard_axolotl_counts_its_tokens_from_zero(local):
    prepare(local, "axolotl", "")
    make_model(local)
    local.run(f"launch-safe {AXOLOTL} --output-dir out")
    unbroken = figures(local.folder / "out")
    local.run("rm -r out/checkpoint-20")
    local.run(f"launch-safe --resume --no-guard data {AXOLOTL} --output-dir out")
    assert figures(local.folder / "out")[-1]["tokens/total"] == unbroken[3]["tokens/total"]
