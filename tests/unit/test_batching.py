"""How a training goes on when its ranks or batch settings change."""

import pytest

from launch_safe.guards.trainer.same_data import are_shards
from launch_safe.guards.trainer.zero_resize import progress_of
from launch_safe.protocol.training import Batching
from launch_safe.runtime import batching


def job(ranks, batch=2, accumulation=1, asked=None):
    return Batching(ranks, batch, ranks * batch, accumulation, asked or (batch, accumulation))


@pytest.mark.parametrize(
    ("saved", "now", "accumulation"),
    [
        (job(8), job(4), 2),
        (job(8, accumulation=2), job(16, accumulation=2), 1),
        (job(4, accumulation=2, asked=(2, 1)), job(4), 2),  # the attempt after a resize
        (job(4, accumulation=2, asked=(2, 1)), job(8), 1),
        (job(8), job(16), None),
        (job(8), job(3), None),
        (job(8), job(4, batch=4), None),
        (job(8), job(4, accumulation=3), None),
    ],
)
def test_held_accumulation(saved, now, accumulation):
    assert batching.held_accumulation(saved, now) == accumulation


@pytest.mark.parametrize(
    ("saved", "batches", "now", "start"),
    [
        (job(8), 5, job(8), (5, 0)),
        (job(8), 5, job(4, accumulation=2), (10, 0)),
        (job(8, accumulation=2), 3, job(8, accumulation=2), (3, 0)),  # 4.36 steps across epochs
        (job(2), 12, job(3), (8, 0)),
        (job(2), 5, job(3), (3, 2)),
        (job(2), 5, job(2, accumulation=4), (4, 4)),
    ],
)
def test_start(saved, batches, now, start):
    assert batching.start(saved, batches, now) == batching.Start(*start)


def test_nothing_is_said_of_the_same_job():
    assert batching.describe(job(8), job(8), 0) is None


def test_repeated_samples_are_counted_in_the_warning():
    assert batching.describe(job(2), job(3), 2).endswith(
        "2 samples of this epoch will be trained again."
    )


def rows(length, numbers):
    return length, list(map(str, numbers))


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        (rows(50, range(0, 100, 2)), rows(50, range(1, 100, 2)), True),
        (rows(50, [-1, *range(49)]), rows(50, [-1, *range(50, 99)]), True),  # one row in both
        (rows(95, range(95)), rows(95, range(5, 100)), False),
        (rows(10**8, range(4096)), rows(10**8, range(5000, 9096)), False),  # too few to tell
        (rows(51, []), rows(50, []), True),
        (rows(90, []), rows(50, []), False),
    ],
)
def test_shards_are_told_from_splits_of_one_dataset(one, other, expected):
    assert are_shards(one, other) == expected


def test_progress_of_a_conversion():
    first = "*** 1. Extracting ZeRO fragments\n\r100%|██████████| 3/3 [00:01<00:00,  2.1it/s]\n"
    second = "*** 2. Merging slices .....\n\r  0%|  | 0/16 [00:00<?]\r 25%|█ | 4/16 [00:01<00:03]"
    outputs = ("", first, first + second)
    expected = ["starting", "Extracting ZeRO fragments, 3 of 3", "Merging slices, 4 of 16"]
    assert list(map(progress_of, outputs)) == expected
