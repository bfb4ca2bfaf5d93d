"""FSDP, engaged over gloo, and ZeRO-3: save, stop, resume and the final model."""

import hashlib
from types import SimpleNamespace

import pytest
from harness import ROOT, in_matrix, shared_job
from runs import Runs, manifest
from safetensors.torch import load_file

NODES, LOCAL = "srun -N2 launch-safe", "launch-safe --preload --num_processes 2"
LAYER = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
PARTS = (*(f"h.0.{part}" for part in LAYER), "ln_f")
WEIGHTS = ("wte.weight", "wpe.weight", *(f"{p}.{w}" for p in PARTS for w in ("weight", "bias")))
PARAMETERS = 4592


def digest_of(folder):
    """What `digest` in scripts/trainer.py gives for the model that is saved there."""
    saved = load_file(folder / "model.safetensors")
    data = b"".join(saved[f"transformer.{name}"].numpy().tobytes() for name in WEIGHTS)
    return hashlib.sha256(data).hexdigest()


@shared_job(
    params=["SHARDED-private", *map(in_matrix, ("SHARDED-shared", "FULL-private", "FULL-shared"))]
)
def fsdp2(site, case):
    """A training that is stopped and resumed, and an unbroken one."""
    state, disk = case.split("-")
    home = "$PRIVATE" if disk == "private" else "."
    run = {"fsdp": 2, "state": state, "max_steps": 30, "save_steps": 20, "save_on_each_node": True}
    Runs(site, NODES, "sharded", 75, a={**run, "out": f"{home}/out", "stop": 3})
    folders = [site.private(n) if disk == "private" else site.folder for n in ("n1", "n2")]
    step = min(manifest(path)["step"] for path in folders[1].glob("out/checkpoint-*"))
    if disk == "private":  # as if that node had been replaced
        site.run("rm -r $PRIVATE/out", host="n1")
    runs = Runs(
        site,
        f"{NODES} --resume",
        "sharded",
        a={**run, "out": f"{home}/out", "final": "all"},
        unbroken={**run, "out": f"{home}/unbroken"},
    )
    return SimpleNamespace(
        runs=runs, step=step, folders=folders, weights=runs.agreed("unbroken", "weights")
    )


def test_fsdp2_saves_at_a_stop(fsdp2):
    assert fsdp2.runs.agreed("a", "fsdp") == 2
    assert 3 < fsdp2.step < 20


def test_fsdp2_resumes_exactly(fsdp2):
    assert fsdp2.runs.outcome("a") == (fsdp2.step, fsdp2.weights)
    assert not fsdp2.runs.result.lines("launch-safe: warning")


def test_fsdp2_leaves_the_whole_model_on_each_node(fsdp2):
    assert [digest_of(folder / "out/final") for folder in fsdp2.folders] == [fsdp2.weights] * 2


def test_fsdp2s_parameters_are_counted_whole(fsdp2):
    assert fsdp2.runs.agreed("a", "parameters") == PARAMETERS


def resumed(name, **run):
    """A run, and one that goes on from its first checkpoint."""
    again = {**run, "out": f"{name}-again", "resume": f"{name}/checkpoint-2"}
    return {name: {**run, "out": name}, f"{name}_again": again}


@shared_job
def on_one_node(local):
    alone = {"out": "alone", "fsdp": 2, "max_steps": 1, "final": "rank 0"}
    return Runs(local, LOCAL, "sharded", **resumed("adam", fsdp=1, final="all"), alone=alone)


def test_fsdp1_resumes_its_optimizer(on_one_node):
    assert on_one_node.agreed("adam", "fsdp") == 1
    assert on_one_node.outcome("adam_again") == (2, on_one_node.agreed("adam", "weights"))


def test_fsdp1_leaves_the_whole_model(on_one_node):
    saved = digest_of(on_one_node.site.folder / "adam/final")
    assert saved == on_one_node.agreed("adam", "weights")


def test_fsdp1s_parameters_are_counted_whole(on_one_node):
    assert on_one_node.of_ranks("adam", "parameters")[0] == pytest.approx(PARAMETERS, rel=0.01)


def test_save_model_on_one_rank_warns_and_writes_nothing(on_one_node):
    (warning,) = on_one_node.result.lines("launch-safe: warning")
    assert "save_model wrote no model" in warning
    assert not (on_one_node.site.folder / "alone/final").exists()


@pytest.mark.matrix
def test_other_fsdp_settings_resume_exactly(local):
    cases = {
        "full1": {"fsdp": 1, "state": "FULL"},
        "sgd1": {"fsdp": 1, "optim": "sgd"},
        "lora1": {"fsdp": 1, "lora": True},
        "full_lora1": {"fsdp": 1, "state": "FULL", "lora": True},
        "lora2": {"fsdp": 2, "lora": True, "final": "all"},
        "full_lora2": {"fsdp": 2, "state": "FULL", "lora": True},
        "best2": {"fsdp": 2, "best": 4},
    }
    given = {key: run for name in cases for key, run in resumed(name, **cases[name]).items()}
    for version in (1, 2):
        given |= resumed(f"lost{version}", fsdp=version, lora=True, unfrozen=True)
    runs = Runs(local, LOCAL, "sharded", **given)
    for name in cases:
        assert runs.outcome(f"{name}_again") == (2, runs.agreed(name, "weights")), name
    adapter = load_file(local.folder / "lora2/final/adapter_model.safetensors")
    assert sorted(tuple(weight.shape) for weight in adapter.values()) == [(8, 16), (48, 8)]
    warnings = runs.result.lines("launch-safe: warning")
    assert len(warnings) == 2
    for version, warning in enumerate(warnings, 1):
        assert f"lost{version}/checkpoint-2 did not load 2 trainable weights of 4" in warning


@pytest.mark.matrix
def test_hybrid_fsdp1_resumes_its_optimizer(local):
    job = "launch-safe --preload --num_processes 4"
    runs = Runs(local, job, "sharded", **resumed("out", fsdp=1, hybrid=True))
    assert runs.agreed("out", "strategy") == "ShardingStrategy.HYBRID_SHARD"
    assert runs.outcome("out_again") == (2, runs.agreed("out", "weights"))
    assert not runs.result.lines("launch-safe: warning")


@pytest.mark.matrix
def test_a_model_that_fsdp_has_not_split_yet_is_saved(local):
    given = {f"v{n}": {"out": f"v{n}", "fsdp": n, "trains": False, "final": "all"} for n in (1, 2)}
    runs = Runs(local, LOCAL, "sharded", **given)
    for name in given:
        assert digest_of(local.folder / name / "final") == runs.agreed(name, "weights")


@pytest.mark.matrix
def test_a_callback_that_saves_on_one_rank_does_not_stall_the_training(local):
    runs = Runs(local, LOCAL, "sharded", a={"out": "out", "fsdp": 2, "final": "callback"})
    (warning,) = runs.result.lines("launch-safe: warning")
    assert "save_model wrote no model" in warning and not runs.result.lines("still waiting")


@pytest.mark.matrix
def test_without_the_guards_fsdp1_loses_its_optimizer_and_its_model(local):
    job = f"{LOCAL} --no-guard checkpoint,resume"
    runs = Runs(local, job, "sharded", **resumed("adam", fsdp=1, final="all"))
    assert runs.agreed("adam_again", "weights") != runs.agreed("adam", "weights")
    assert not (local.folder / "adam/final").exists()


@pytest.mark.matrix
def test_the_template_engages_fsdp2_and_leaves_a_model(local):
    job = f"{LOCAL} --config_file {ROOT}/templates/fsdp.yaml"
    runs = Runs(local, job, "sharded", **resumed("out", final="all"))
    weights = runs.agreed("out", "weights")
    assert runs.agreed("out", "fsdp") == 2 and runs.outcome("out_again") == (2, weights)
    assert (local.folder / "out/checkpoint-2/pytorch_model_fsdp_0/.metadata").exists()
    assert digest_of(local.folder / "out/final") == weights


@pytest.mark.matrix
def test_zero3_saves_the_model_on_each_node_and_never_on_one_rank(site):
    run = {"zero": True, "max_steps": 1, "save_on_each_node": True}
    runs = Runs(
        site,
        NODES,
        "sharded",
        "fails",
        each={**run, "out": "$PRIVATE/each", "final": "all"},
        alone={**run, "out": "alone", "final": "rank 0"},
    )
    folders = [site.private(node) / "each/final" for node in ("n1", "n2")]
    assert list(map(digest_of, folders)) == [runs.of_ranks("each", "weights")[0]] * 2
    assert (folders[1] / "config.json").exists()
    assert runs.result.lines("rank 0 (n1) called save_model, and rank 1 (n2) continued without it")


@pytest.mark.matrix
def test_a_model_that_transformers_split_stops_without_its_optimizer(local):
    run = {"out": "out", "at_load": True, "save_strategy": "no", "max_steps": 30, "stop": 2}
    result = Runs(local, LOCAL, "sharded", 75, a=run).result
    (checkpoint,) = local.folder.glob("out/checkpoint-*")
    assert digest_of(checkpoint) and not list(checkpoint.glob("optimizer*"))
    assert len(result.lines("cannot be resumed from step")) == 1
    assert not result.lines("--resume")


@pytest.mark.matrix
def test_a_subclass_that_saves_no_checkpoint_is_not_requeued(site):
    run = """'a={"out": "out", "one_file": true, "max_steps": 30, "save_steps": 30, "stop": 2}'"""
    site.run(f"launch-safe sbatch -N1 -o log -- --preload --num_processes 2 $S/sharded.py {run}")
    site.drain()
    log = site.run("cat log")
    (warning,) = log.lines("cannot be resumed from step")
    assert "SavesOneFile._save_checkpoint" in warning
    assert log.lines("not requeued") and not log.lines("as attempt 1")


@pytest.mark.matrix
def test_a_stop_warns_if_a_later_attempt_will_not_find_a_subclasss_checkpoint(local):
    run = {"out": "out", "itself": True, "max_steps": 30, "save_steps": 30, "stop": 2}
    (warning,) = Runs(local, LOCAL, "sharded", 75, a=run).result.lines("launch-safe: warning")
    assert "a later attempt starts again unless" in warning
