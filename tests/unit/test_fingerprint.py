"""Sampled values mean the same under any sharding, and only a cast may change them."""

import pytest
import torch

from launch_safe.guards import fingerprint
from launch_safe.guards.tensors import WEIGHT, Part

VALUES = torch.linspace(0.1, 1, 1000)


def shards(values, ranks, key=WEIGHT):
    pieces = values.chunk(ranks)
    starts = (n * len(pieces[0]) for n in range(ranks))
    return [Part("w", len(values), s, len(p), {key: p}, True) for s, p in zip(starts, pieces)]


def saved_by(parts):
    return fingerprint.merged(fingerprint.samples([part]) for part in parts)


@pytest.mark.parametrize("ranks", [2, 3, 7])
def test_any_number_of_ranks_gives_one_ranks_samples(ranks):
    assert saved_by(shards(VALUES, ranks)) == saved_by(shards(VALUES, 1))


@pytest.mark.parametrize(
    ("loaded", "differing"),
    [
        (VALUES, []),
        (VALUES.half(), []),
        (VALUES.bfloat16().float(), []),
        (VALUES * 1.00001, ["w"]),
        (VALUES.flip(0), ["w"]),
        (VALUES.bfloat16() * 2, ["w"]),
    ],
)
def test_comparison(loaded, differing):
    assert fingerprint.compare(saved_by(shards(VALUES, 2)), shards(loaded, 3)).weights == differing


def test_nan_is_itself():
    parts = shards(VALUES * torch.nan, 2)
    assert fingerprint.compare(saved_by(parts), parts).weights == []


def test_a_name_that_means_another_tensor_on_each_rank_is_left_out():
    assert saved_by([*shards(VALUES, 1), *shards(-VALUES, 1)]) == {}


def test_state_that_is_absent_counts_as_lost():
    empty = [Part("w", 1000, 0, 1000, {}, False)]
    assert fingerprint.compare(saved_by(shards(VALUES, 1, "exp_avg")), empty).optimizer == ["w"]
