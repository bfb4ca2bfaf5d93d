"""Programs rely on these released names and codes. Add to the lists, and never remove an entry."""

import argparse
import re
import subprocess

import pytest
from harness import BIN

from launch_safe.cli import flags
from launch_safe.protocol.exit_codes import (
    EXIT_HUNG,
    EXIT_LOST,
    EXIT_REFUSED,
    EXIT_STOPPED,
    LaunchError,
)
from launch_safe.submit import sbatch

# Each flag of a launch, with a value other than its default. None is for a switch.
LAUNCH = {
    "dry-run": None,
    "json": None,
    "via": "accelerate",
    "join-timeout": "5",
    "no-guard": "caches",
    "save-on-each-node": "true",
    "checksums": None,
    "stop-after": "3h30m",
    "save-before": "90s",
    "save-every": "1-00:00:00",
    "requeue": None,
    "max-requeues": "3",
    "resume": None,
    "hang-warning": "5",
    "hang-timeout": "5",
    "state-dir": "state",
    "preload": None,
    "raw-output": None,
}
COMMANDS = {
    "srun": "--dry-run --setup --prefix",
    "mpirun": "--dry-run --setup --prefix",
    "sbatch": "--dry-run --setup --prefix",
    "doctor": "--output-dir --drill --json --min-free --timeout",
    "status": "--stacks --watch --json --state-dir",
    "report": "--json --html --state-dir",
    "runs": "--all --json --state-dir",
    "logs": "-f --follow --state-dir",
    "save": "--json --state-dir",
    "stop": "--json --state-dir",
    "checkpoints": "--json --latest --verify",
    "template": "--help",
    "completion": "bash",
}
GUARDS = """
    all caches checkpoint cpu_ranks ddp_timeout main_process_first nested_launcher progress resume
    save_on_each_node stop teardown
    """.split()
TEMPLATES = """
    apptainer.sbatch ddp.sbatch ddp.yaml deepspeed.sbatch deepspeed.yaml fsdp.sbatch fsdp.yaml
    inference-server.sbatch lsf.sh openmpi.sbatch pbs.sh pyxis.sbatch zero3.json
    """.split()


def options(*words, **env):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    flags.add_to(parser)
    return flags.read(parser.parse_args(words), env)


@pytest.mark.parametrize(("name", "value"), LAUNCH.items())
def test_a_flag_works_with_dashes_with_underscores_and_as_a_variable(name, value):
    needed, rest = ["--dry-run"] if name == "json" else [], [value] if value else []
    underscores = name.replace("-", "_")
    expected = options(*needed, f"--{name}", *rest)
    assert expected != options(*needed)
    assert options(*needed, f"--{underscores}", *rest) == expected
    assert options(*needed, **{f"LAUNCH_SAFE_{underscores.upper()}": value or "1"}) == expected


@pytest.mark.parametrize(("command", "words"), COMMANDS.items())
def test_a_command_keeps_its_flags(command, words, tmp_path):
    argv = [BIN / "launch-safe", command, "--help"]
    printed = subprocess.check_output(argv, cwd=tmp_path, text=True)
    assert set(words.split()) <= set(re.findall(r"[\w-]+", printed))


def test_each_guard_can_be_turned_off():
    for name in GUARDS:
        assert set(options("--no-guard", name).guards) < set(options().guards)
    with pytest.raises(LaunchError, match="use one of"):
        options("--no-guard", "unknown")


def test_templates_keep_their_names():
    assert set(TEMPLATES) <= set(sbatch.template_names())


def test_exit_codes_keep_their_numbers():
    codes = (EXIT_LOST, EXIT_REFUSED, EXIT_STOPPED, EXIT_HUNG)
    assert codes == (1, 2, 75, 124)
