"""The durations that flags take."""

import pytest

from launch_safe.cli import flags


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("3h 30min", 12600), ("1.5H", 5400), ("1-02:00:05", 93605), ("0:10:00", 600)],
)
def test_durations(text, seconds):
    assert flags._duration(text) == seconds


@pytest.mark.parametrize("text", ["10", "10:00", "0s", "-5m", "5x", "5ms", "1e9s", ""])
def test_unclear_durations_are_refused(text):
    with pytest.raises(ValueError, match="with its unit"):
        flags._duration(text)
