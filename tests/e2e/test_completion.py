"""What `launch-safe completion` offers in a real bash."""

import pytest
from harness import shared_job


@shared_job
def script(local):
    local.run("launch-safe completion bash >complete")
    return local.folder / "complete"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("sb", "sbatch"),
        ("--stop-a", "--stop-after"),
        ("--mixed_precision b", "bf16"),
        ("--no-guard nes", "nested_launcher"),
        ("llama", "llamafactory-cli"),
        ("torchrun --stand", "--standalone"),
        ("srun --se", "--setup"),
        ("logs --f", "--follow"),
        ("stop --st", "--state-dir --state_dir"),
        ("template zero", "zero3.json"),
    ],
)
def test_words_are_completed(local, script, typed, offered):
    words = f"COMP_WORDS=(launch-safe {typed}); COMP_CWORD={len(typed.split())}"
    line = f". {script}; {words}; _shtab_launch_safe; echo ${{COMPREPLY[*]}}"
    assert local.run(line).text == f"{offered}\n"


def test_file_names_are_completed_otherwise(local, script):
    assert "-o default" in local.run(f". {script}; complete -p launch-safe").text
