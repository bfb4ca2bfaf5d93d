"""Carries the ranks' signs of life to the lead, and their stacks when it asks for them.

Each launcher rewrites one key, and the lead reads them all in one request. The interval grows
with the job, so the store sees the same load at any size.
"""

from __future__ import annotations

import itertools
import threading
from dataclasses import astuple, replace

from launch_safe.coordination.stacks import Frame
from launch_safe.coordination.store import Store
from launch_safe.coordination.waiting import poll
from launch_safe.launcher.watch.ranks import IS_SILENT, Ranks, Sign

_PULSES_PER_SECOND = 200
_SILENT_AFTER = 10  # intervals
_SURVEY = "survey"


def interval(tasks: int) -> float:
    return max(1.0, tasks / _PULSES_PER_SECOND)


class Reporter:
    """On each launcher but the lead."""

    def __init__(self, store: Store, index: int, ranks: Ranks) -> None:
        self._store, self._index, self._ranks = store, index, ranks
        self._count, self._surveyed = itertools.count(1), None

    def pulse(self) -> None:
        store, signs = self._store, [astuple(sign) for sign in self._ranks.signs()]
        store.set(f"pulse/{self._index}", [next(self._count), signs])
        if (survey := store.get(_SURVEY)) != self._surveyed:
            self._surveyed = survey
            store.set(f"stacks/{self._index}", [survey, list(self._ranks.stacks().items())])
            store.add(f"{_SURVEY}/{survey}")


class Overview:
    """On the lead: all ranks of the job."""

    def __init__(self, store: Store | None, tasks: int, ranks: Ranks) -> None:
        self._store, self._ranks = store if tasks > 1 else None, ranks
        self._others, self.interval = range(1, tasks), interval(tasks)
        self._counts: dict[int, tuple[int, int]] = {}  # each one's last count, and looks since
        self._surveys = itertools.count(1)
        self._surveying = threading.Lock()
        self.signs: list[Sign] = []
        if store:
            for index in self._others:
                store.propose(f"pulse/{index}", [0, []])
                store.set(f"stacks/{index}", [0, []])

    def look(self) -> list[Sign]:
        """Call it once per interval. Silence counts in looks, so a suspended job has none."""
        signs = self._ranks.signs()
        pulses = self._store.fetch_all(f"pulse/{i}" for i in self._others) if self._store else []
        for index, (count, rows) in zip(self._others, pulses):
            before, looks = self._counts.get(index, (-1, 0))
            self._counts[index] = count, looks + 1 if count == before else 0
            theirs = [Sign(*row) for row in rows]
            silent = self._counts[index][1] >= _SILENT_AFTER
            signs += [replace(sign, state=IS_SILENT) for sign in theirs] if silent else theirs
        self.signs = sorted(signs, key=lambda sign: sign.rank)
        return self.signs

    def stacks(self) -> dict[int, list[Frame]]:
        with self._surveying:
            store, survey = self._store, next(self._surveys)
            if store:
                store.set(_SURVEY, survey)
            found = self._ranks.stacks()
            if not store:
                return found
            expected = sum(looks < _SILENT_AFTER for _, looks in self._counts.values())
            patience = self.interval + 3
            poll(lambda: store.add(f"{_SURVEY}/{survey}", 0) >= expected, timeout=patience)
            for number, rows in store.fetch_all(f"stacks/{i}" for i in self._others):
                if number == survey:
                    found.update({rank: [Frame(*f) for f in frames] for rank, frames in rows})
            return found
