"""Every trainable weight comes back at a resume, whatever its name in the checkpoint."""

import pytest
from harness import shared_job
from runs import Runs

# Compiling the tiny models would take far longer than training them.
JOB = "TORCH_COMPILE_DISABLE=1 launch-safe --resume"
LORA = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
LOST = {"family": "llama", "lora": LORA, "unfrozen": "model.norm"}
MISSED = "did not load 1 trainable weight of 4 (base_model.model.model.norm.weight)"
EVERY_STACK = {
    "dense": {"family": "llama", "tied": True},
    "experts_in_shards": {"family": "mixtral", "tied": True, "shards": True},
    "vision": {"family": "llava"},
    "old_names": {"family": "bert", "tied": True, "old_names": True},
}
CURRENT_STACK = {
    "experts": {"family": "qwen3_moe"},
    "fresh": {"family": "qwen2_moe", "fresh": True},
    "renamed_experts": {"family": "granitemoe"},
    "renamed_head": {"family": "gpt_neox"},
    "own_names": {"family": "mixtral", "own_names": True},
    "compiled": {"family": "qwen3_moe", "compiled": True},
    "lora": {"family": "mixtral", "lora": LORA},
}


def comes_back(runs, name):
    """After launch-safe's resume, after the script's, and as the best model, which is step 2's."""
    unbroken, *resumed = (runs.agreed(name, key) for key in ("unbroken", "ours", "named"))
    second, last = unbroken["at_step"]["2"], unbroken["at_step"]["4"]
    assert second != last
    return [(run["from"], run["weights"]) == (2, last) for run in resumed] + [
        unbroken["weights"] == second
    ]


@shared_job
def runs(local):
    return Runs(local, JOB, "families", **EVERY_STACK, lost=LOST)


@pytest.mark.parametrize("name", EVERY_STACK)
def test_weights_come_back(runs, name):
    assert comes_back(runs, name) == [True] * 3


def test_an_automatic_resume_that_loses_a_weight_is_an_error(runs):
    ours = runs.agreed("lost", "ours")
    assert ours["from"] is None and f"lost/ours/checkpoint-2: it {MISSED}" in ours["error"]


def test_the_scripts_own_resume_continues_without_that_weight(runs):
    assert runs.agreed("lost", "named")["from"] == 2


def test_the_save_and_each_load_warn_of_that_weight(runs):
    at_save, best, named = runs.result.lines("launch-safe: warning")
    assert "the checkpoints lack 1 trainable weight (base_model.model.model.norm.weight)" in at_save
    assert f"lost/unbroken/checkpoint-2, the best model, {MISSED}" in best
    assert f"lost/unbroken/checkpoint-2 {MISSED}" in named


@pytest.mark.matrix
def test_more_families_and_a_subclass_that_loads_the_rest(local):
    runs = Runs(local, JOB, "families", **CURRENT_STACK, subclass={**LOST, "completing": True})
    assert [name for name in CURRENT_STACK if not all(comes_back(runs, name))] == []
    assert comes_back(runs, "subclass") == [True, True, False]
    (warning,) = runs.result.lines("launch-safe: warning")
    assert "subclass/unbroken/checkpoint-2, the best model" in warning


@pytest.mark.matrix
def test_a_restart_does_not_continue_without_a_weight(local):
    runs = Runs(local, "launch-safe --max_restarts 1", "families", a={**LOST, "crash": True})
    assert "a/out/checkpoint-2: it did not load 1 trainable weight" in runs.agreed("a", "error")


@pytest.mark.matrix
@pytest.mark.parametrize("any_stack", ["4.36", "4.57"], indirect=True)
def test_older_stacks_come_back_without_a_false_alarm(local, any_stack):
    local.use(any_stack)
    runs = Runs(local, JOB, "families", **EVERY_STACK)
    outcomes = {name: comes_back(runs, name) for name in EVERY_STACK}
    warnings = runs.result.lines("launch-safe: warning")
    if "4.36" in str(any_stack):  # It does not find a best model that is in safetensors shards.
        assert outcomes.pop("experts_in_shards") == [True, True, False]
        assert "experts_in_shards/unbroken/checkpoint-2, the best model" in warnings.pop()
    assert [name for name in outcomes if not all(outcomes[name])] == [] and not warnings


@pytest.mark.matrix
def test_without_the_guard_renamed_weights_are_lost(local):
    renamed = {name: EVERY_STACK[name] for name in ("experts_in_shards", "vision", "old_names")}
    runs = Runs(local, "launch-safe --no-guard resume", "families", **renamed)
    for name in renamed:
        assert not any(comes_back(runs, name))
