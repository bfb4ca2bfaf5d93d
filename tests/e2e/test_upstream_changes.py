"""A guard whose target has changed in a later transformers turns itself off, and says so."""

import re

import pytest
from harness import GUARDED_PYTHON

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
from launch_safe.protocol import reports
for _, kind, text in reports.collect("reports"): print(kind, text)
"""
OTHER_GUARDS = "LAUNCH_SAFE_NO_GUARD=ddp_timeout,resume"


def run_against(local, source, call="None", modules=("trainer", "trainer_utils")):
    for name in ("__init__", *modules):
        local.write(f"transformers/{name}.py", "")
    local.write("transformers/training_args.py", source)
    local.write("job.py", CHECK.format(call=call))
    env = f"{OTHER_GUARDS} _LAUNCH_SAFE_REPORTS=reports"
    return local.run(f"mkdir reports; {env} {GUARDED_PYTHON} job.py")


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
def test_changed_target_leaves_nothing_of_that_guard(local, old, new, guard, left):
    result = run_against(local, ARGUMENTS.replace(old, new))
    (line,) = result.lines("guard-off")
    assert line.startswith(f"guard-off.{guard} transformers.training_args has changed")
    assert result.lines(f"patched {left}")


def test_call_with_a_new_argument_keeps_its_guard(local):
    source = ARGUMENTS.replace("set_save(self): pass", "set_save(self, new): return new")
    result = run_against(local, source, "A().set_save('theirs')")
    assert result.lines("returned theirs")
    assert not result.lines("guard-off")


def test_module_that_has_moved_is_reported(local):
    result = run_against(local, ARGUMENTS, modules=["trainer_utils"])
    assert result.lines("guard-off.checkpoint transformers.trainer is gone")


@pytest.mark.matrix
def test_real_trainer_with_changed_names_trains_and_saves(site):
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


@pytest.mark.parametrize("freezes", [False, True])
def test_trainer_is_imported_with_the_collector_paused_and_left_as_it_was(local, freezes):
    local.use_plain_python()
    local.write("transformers/__init__.py", "")
    local.write("transformers/trainer.py", "import gc; during = gc.get_threshold()[0]")
    local.write(
        "job.py",
        f"import gc; gc.set_threshold(900); {freezes} and gc.freeze()\n"
        "from transformers.trainer import during\n"
        "print('found', during, gc.get_threshold()[0], gc.get_freeze_count() > 0)",
    )
    expected = "found 900 900 True" if freezes else "found 0 900 False"
    assert local.run(f"{GUARDED_PYTHON} job.py").lines("found ") == [expected]
