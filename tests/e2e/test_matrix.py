"""Each supported transformers, with an Accelerate of its time, and releases that are yet to come."""

import re

import pytest

from launch_safe.launcher.worker_spec import STUB_FOLDER

MORE = [pytest.param(v, marks=pytest.mark.matrix) for v in "torch-2.1 4.37 4.38 4.39 4.57".split()]


@pytest.mark.parametrize("any_stack", ["4.36", *MORE, None], indirect=True)
def test_crash_stop_and_resume_end_on_an_unbroken_runs_weights(site, any_stack):
    if any_stack:
        site.use(any_stack)
    stopped = site.run("srun -N2 launch-safe --max_restarts 1 $S/dense.py plant", code=75)
    assert re.search(r"resuming from \S+/checkpoint-4\n", stopped.text)
    (step,) = re.findall(r"SIGUSR1: saving step (\d+) and stopping", stopped.text)
    resumed = site.run("srun -N2 launch-safe --resume $S/dense.py")
    warnings = stopped.lines("launch-safe: warning") + resumed.lines("launch-safe: warning")
    if any_stack and "torch-2.1" in any_stack.parent.name:
        assert "torch cannot change this one's timeout" in warnings.pop()
    assert not warnings

    records = site.records()
    assert not any_stack or any_stack.parent.name[len(".venv-") :] + "." in records[0]["version"]
    assert len({r[run]["weights"] for r in records for run in ("broken", "unbroken")}) == 1
    assert [r["broken"]["from"] for r in records] == [int(step)] * 2
    assert [(r["unbroken"]["built"], r["state"]) for r in records] == [(True, True), (False, True)]
    for host in ("n1", "n2"):
        out = site.private(host) / "out"
        kept = sorted(path.parent.name for path in out.glob("*/launch-safe.json"))
        assert kept == ["checkpoint-36", "checkpoint-40"]
        assert (out / "model.safetensors").exists()


@pytest.mark.matrix
@pytest.mark.parametrize("any_stack", ["torch-2.1"], indirect=True)
def test_the_oldest_torch_gives_the_same_reports(site, any_stack):
    site.use(any_stack)
    flags = "--preload --hang-timeout 5 --max_restarts 4"
    result = site.run(
        f"srun -N2 launch-safe {flags} $S/faults.py exception kill leave loader healthy"
    )
    assert not result.lines("launch-safe: warning") + result.lines("--preload is off")
    assert result.text.count("ValueError: planted") == 1
    assert result.lines("rank 1 (n2) was killed by SIGKILL")
    assert result.lines("rank 1 (n2) exited with 0 before a collective")
    assert result.lines("rank 1 (n2) is in `load_batch`; rank 0 (n1) waits in `all_reduce`")
    assert len(site.records()) == 2


@pytest.mark.matrix
@pytest.mark.parametrize("any_stack", ["torch-2.1"], indirect=True)
def test_the_oldest_torch_shows_a_collective_in_main_process_first(site, any_stack):
    site.use(any_stack)
    result = site.run("srun -N2 launch-safe $S/blocks.py transformers shared barrier")
    assert len(result.lines("launch-safe: warning")) == len(result.lines("ran a collective")) == 1
    assert [(r["shared local"], r["barrier local"]) for r in site.records()] == [
        (True, 2),
        (False, 2),
    ]


ARGUMENTS = """
class TrainingArguments:
    save_on_each_node, distributed_state, output_dir = False, None, None
    def __post_init__(self): return "theirs"
    def set_save(self): pass
    def main_process_first(self, local=True): return "theirs"
"""
CHECK = """
import inspect
from transformers.training_args import TrainingArguments as A
print("patched", [n for n, f in vars(A).items() if inspect.isfunction(f) and hasattr(f, "__wrapped__")])
print("returned", {call})
from launch_safe.coordination import reports
for _, kind, text in reports.collect("reports"): print(kind, text)
"""
OTHER_GUARDS = "LAUNCH_SAFE_NO_GUARD=ddp_timeout,resume"


def run_against(local, source, call="None", modules=("trainer", "trainer_utils")):
    for name in ("__init__", *modules):
        local.write(f"transformers/{name}.py", "")
    local.write("transformers/training_args.py", source)
    local.write("job.py", CHECK.format(call=call))
    env = f"{OTHER_GUARDS} _LAUNCH_SAFE_REPORTS=reports PYTHONPATH={STUB_FOLDER}"
    return local.run(f"mkdir reports; {env} python job.py")


@pytest.mark.parametrize(
    ("old", "new", "guard", "left"),
    [
        ("set_save", "set_saving", "save_on_each_node", ["main_process_first"]),
        ("save_on_each_node", "save_everywhere", "save_on_each_node", ["main_process_first"]),
        ("def set_save", "@staticmethod\n    def set_save", "save_on_each_node", ["main_process_first"]),
        ("local=True", "per_node=True", "main_process_first", ["__post_init__", "set_save"]),
    ],
    ids=["half-patched", "run-time attribute", "static method", "run-time parameter"],
)  # fmt: skip
def test_moved_seam_leaves_nothing_of_that_guard(local, old, new, guard, left):
    result = run_against(local, ARGUMENTS.replace(old, new))
    (line,) = result.lines("guard-off")
    assert line.startswith(f"guard-off.{guard} transformers.training_args has changed")
    assert result.lines(f"patched {left}")


def test_call_with_a_new_argument_goes_to_upstream(local):
    source = ARGUMENTS.replace("__post_init__(self)", "__post_init__(self, new)")
    result = run_against(local, source, "A().__post_init__(1)")
    assert result.lines("returned theirs")
    assert "takes other arguments" in result.lines("guard-off.save_on_each_node")[0]


def test_module_that_has_moved_is_reported(local):
    result = run_against(local, ARGUMENTS, modules=["trainer_utils"])
    assert result.lines("guard-off.checkpoint transformers.trainer is gone")


@pytest.mark.matrix
def test_real_trainer_with_moved_seams_trains_and_saves(site):
    """A copy of Trainer in which two names that guards use only while training have changed."""
    site.write(
        "copy.py.txt",
        "import pathlib, shutil, importlib.util\n"
        "shutil.copytree(importlib.util.find_spec('transformers').submodule_search_locations[0], 'new/transformers')\n"
        "path = pathlib.Path('new/transformers/trainer.py')\n"
        "path.write_text(path.read_text().replace('_finish_current_push', '_await_push').replace('self.hp_search_backend', 'self.searcher'))",
    )
    train = "$TRAIN --max_steps 4 --save_steps 2 --output_dir out"
    result = site.run(f"python copy.py.txt && PYTHONPATH=new srun -N2 launch-safe {train}")
    assert sorted(re.findall(r"the guard (\w+) is off", result.text)) == ["checkpoint", "stop"]
    assert (site.folder / "out/checkpoint-4/optimizer.pt").exists()


@pytest.mark.matrix
@pytest.mark.parametrize("any_stack", ["4.57"], indirect=True)
def test_without_the_guard_cpu_ranks_of_4_57_cannot_resume(site, any_stack):
    site.use(any_stack)
    job = "launch-safe --no-guard cpu_ranks --max_restarts 1 $S/dense.py plant"
    assert "tagged with cpu:0" in site.run(f"srun -N2 {job}", "fails").text
