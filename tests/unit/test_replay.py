"""A stream that cannot seek is read again, with its progress shown."""

import re

import pytest
from torch.utils.data import DataLoader, IterableDataset

from launch_safe.guards.loader import seeking
from launch_safe.guards.loader.fetching import Fetcher, PersistentWorkers


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(5))


def replay(batches):
    loader = DataLoader(Stream())
    fetcher = Fetcher(loader, PersistentWorkers(), per_batch=1, reads_ahead=False)
    difference = seeking.Seeker(fetcher, loader.__iter__, None, batches, 0).run(fetcher.generators)
    return [int(batch) for batch in fetcher], difference


@pytest.mark.parametrize(
    ("batches", "expected"),
    [(3, ([3, 4], None)), (7, ([], "the stream has ended after 5 of 7 batches"))],
)
def test_it_goes_on_after_the_skipped_batches(batches, expected):
    assert replay(batches) == expected


def test_it_shows_the_count_and_the_time_left(monkeypatch, capfd):
    monkeypatch.setattr(seeking, "_PROGRESS_INTERVAL", 0)
    replay(3)
    assert re.search(r"again: 2 of 3 batches, \d:\d\d:\d\d left", capfd.readouterr().err)
