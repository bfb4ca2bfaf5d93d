"""The command line of `launch-safe doctor`."""

import subprocess
import sys

import pytest
from harness import BIN, ROOT

from launch_safe.cli.doctor import _launch_flags
from launch_safe.protocol.exit_codes import LaunchError


def test_help_imports_no_torch():
    argv = [sys.executable, "-X", "importtime", BIN / "launch-safe", "doctor", "--help"]
    result = subprocess.run(argv, capture_output=True, text=True, cwd=ROOT, check=True)
    assert "--drill" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported and "torch" not in imported


def test_values_are_joined_to_their_flags():
    flags = _launch_flags(["--num_processes", "2", "-q", "--cpu", "train.py"])
    assert flags == ["--num_processes=2", "-q", "--cpu=train.py"]  # which argparse refuses


@pytest.mark.parametrize("words", [["out"], ["--num_processes", "2", "out"]])
def test_no_word_can_become_the_script(words):
    with pytest.raises(LaunchError, match="--output-dir"):
        _launch_flags(words)
