"""Each engine goes through a kill, a stop and two resumes, and ends on an unbroken run's weights."""

import importlib.util
import json
import re

import pytest
from harness import ROOT, need
from hosts import BACKEND, GPU, STOCK
from safetensors import safe_open

pytest_plugins = ["hosts"]

ZERO_3 = {
    "bf16": {"enabled": "auto"},
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "zero_force_ds_cpu_optimizer": False,  # Its own Adam would have to be compiled.
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 50_000,
        "stage3_prefetch_bucket_size": 50_000,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}


def fsdp(version, state):
    return (
        f"--use_fsdp --fsdp_version {version} --fsdp_state_dict_type {state}_STATE_DICT "
        f"--fsdp_reshard_after_forward {'FULL_SHARD' if version == 1 else 'true'} "
        "--fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP "
        "--fsdp_transformer_layer_cls_to_wrap LlamaDecoderLayer "
        "--fsdp_cpu_ram_efficient_loading false"
        + ("" if GPU else " --fsdp_sync_module_states false")
    )


# The engine that Accelerate must report, the launcher's flags, and the script's.
ENGINES = {
    "ddp": ("MULTI_GPU" if GPU else "MULTI_CPU", "--multi_gpu", ""),
    "fsdp1_full": ("FSDP1", fsdp(1, "FULL"), ""),
    "fsdp1_sharded": ("FSDP1", fsdp(1, "SHARDED"), ""),
    "fsdp2_full": ("FSDP2", fsdp(2, "FULL"), ""),
    "fsdp2_sharded": ("FSDP2", fsdp(2, "SHARDED"), ""),
    "zero3": ("DEEPSPEED", "--multi_gpu", "--deepspeed zero3.json"),
    "zero3_offload": ("DEEPSPEED", "--multi_gpu", "--deepspeed offload.json"),
}


def seen(hosts):
    """What each rank of the last job saw."""
    paths = [hosts.folder / f"seen-{rank}.json" for rank in range(2)]
    ranks = [json.loads(path.read_text()) for path in paths]
    for path in paths:
        path.unlink()
    assert all(BACKEND in rank["backend"] for rank in ranks)
    assert {rank["device"] for rank in ranks} == {"cuda" if GPU else "cpu"}
    return ranks


def column(ranks, name):
    return [rank[name] for rank in ranks]


def shapes(folder):
    with safe_open(str(folder / "model.safetensors"), "numpy") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


@pytest.mark.parametrize(
    ("engine", "disk", "stop"),
    [
        ("zero3", "shared", "SIGUSR1"),
        ("ddp", "shared", "SIGTERM"),
        ("fsdp1_sharded", "shared", "SIGUSR1"),
        ("fsdp1_full", "private", "SIGTERM_in_evaluation"),
        ("fsdp2_sharded", "private", "SIGUSR1"),
        ("fsdp2_full", "shared", "SIGTERM_in_evaluation"),
        ("zero3_offload", "private", "SIGTERM"),
    ],
)
def test_kill_stop_and_resume(hosts, engine, disk, stop):
    name, flags, arguments = ENGINES[engine]
    if name == "DEEPSPEED":
        need(importlib.util.find_spec("deepspeed"), "DeepSpeed is not installed")
        offload = {**ZERO_3["zero_optimization"], "offload_optimizer": {"device": "cpu"}}
        hosts.write("zero3.json", json.dumps(ZERO_3))
        hosts.write("offload.json", json.dumps({**ZERO_3, "zero_optimization": offload}))
    if disk == "private":
        hosts.add_private_disks()
    signal, _, in_evaluation = stop.partition("_")
    train = f"$JOBS/train.py {arguments} {'--evaluate' if in_evaluation else ''}"

    hosts.launch(f"{flags} {train} unbroken", launcher=STOCK)
    unbroken = seen(hosts)
    assert all(rank["weights"] != rank["first_weights"] for rank in unbroken)

    broken = f"{flags} --max_restarts 1 {train} {disk}/out --kill --stop {signal}"
    stopped = hosts.launch(broken, code=75 if signal == "SIGUSR1" else 143)
    assert re.search(r"rank 1 \S+ was killed by SIGKILL", stopped.text)
    assert re.search(r"resuming from \S+/checkpoint-4\n", stopped.text)
    (step,) = map(int, re.findall(rf"{signal}: saving step (\d+) and stopping", stopped.text))
    assert not in_evaluation or step == 6

    hosts.launch(f"{flags} --resume {train} {disk}/out")
    resumed = seen(hosts)
    assert column(resumed, "engine") == [name] * 2
    assert column(resumed, "first_step") == [step] * 2
    assert column(resumed, "weights") == column(unbroken, "weights")
    out = hosts.folder / ("disk0" if disk == "private" else disk) / "out"
    assert shapes(out) == resumed[0]["shapes"]


def test_preload_trains_through_a_restart(hosts):
    hosts.launch("--multi_gpu $JOBS/train.py unbroken")
    unbroken = seen(hosts)
    result = hosts.launch("--multi_gpu --preload --max_restarts 1 $JOBS/train.py out --kill")
    forked = seen(hosts)
    assert not result.lines("--preload is off")
    assert column(unbroken + forked, "preloaded") == [False, False, True, True]
    assert column(forked, "first_step") == [4, 4]
    assert column(forked, "weights") == column(unbroken, "weights")


def test_the_fsdp_template_leaves_a_final_model(hosts):
    hosts.launch(f"--config_file {ROOT}/templates/fsdp.yaml $JOBS/train.py out")
    ranks = seen(hosts)
    assert column(ranks, "engine") == ["FSDP2"] * 2
    assert shapes(hosts.folder / "out") == ranks[0]["shapes"]
