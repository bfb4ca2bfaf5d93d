"""The decisions about a hand-written loop: how it resumes, and at which save it stops."""

import math
from collections import deque

import pytest

from launch_safe.launcher import resume_args
from launch_safe.protocol.shm import StopReason
from launch_safe.runtime.loop import SaveTimes

DEADLINE, ASKED = StopReason.DEADLINE, StopReason.ASKED


@pytest.mark.parametrize(
    ("intervals", "asked", "left", "to_go", "expected"),
    [
        ([100], 0, math.inf, None, 0),
        ([100], 0, 121, None, 0),
        ([100], 0, 119, None, DEADLINE),
        ([100], 0, -5, None, DEADLINE),
        ([200, 100], 0, 150, None, DEADLINE),  # An evaluation comes now and then.
        ([100], 0, 119, 5, 0),  # The training's end fits.
        ([100], 0, 119, 20, DEADLINE),
        ([100], ASKED, math.inf, 5, ASKED),
        ([100], ASKED, 0, 0, 0),  # It has taken its last step.
        ([], ASKED, 0, None, 0),  # It has saved before its first.
    ],
)
def test_the_stop_after_a_save(intervals, asked, left, to_go, expected):
    times = SaveTimes(deque((10, seconds) for seconds in intervals))
    assert times.decide(asked, left, 10, to_go) == expected


@pytest.mark.parametrize(
    ("option", "rest", "expected"),
    [
        ("'--resume_from_checkpoint', type=str, default=None", "a.load_state(p)", True),
        ("'-r', '--resume_from_checkpoint', type=pathlib.Path", "a.load_state(p)", True),
        ("'--resume_from_checkpoint', action='store_true'", "a.load_state(p)", False),
        ("'--resume_from_checkpoint', type=bool", "a.load_state(p)", False),
        ("'--resume_from_checkpoint'", "trainer.train(p)", False),
        ("'--resume', help='like --resume_from_checkpoint'", "a.load_state(p)", False),
    ],
)
def test_the_usual_option_is_read_from_the_source(option, rest, expected):
    source = f"parser.add_argument({option})\n{rest}\n".encode()
    assert resume_args.has_usual_option(source) == expected


@pytest.mark.parametrize(
    ("words", "is_output"),
    [
        ("--output_dir x", True),
        ("--out=x", True),
        ("save_dir=x", True),
        ("--teacher x", False),
        ("--resume_dir x", False),
        ("x", False),
    ],
)
def test_only_some_options_name_the_output_folder(tmp_path, monkeypatch, words, is_output):
    (tmp_path / "x").mkdir()
    monkeypatch.chdir(tmp_path)
    assert list(resume_args.named_folders(words.split())) == [(tmp_path / "x", is_output)]
