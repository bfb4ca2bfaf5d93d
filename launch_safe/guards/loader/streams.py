"""Reads and sets a stream's position, through its own `state_dict` and `load_state_dict`."""

from __future__ import annotations

import json
from typing import Any

from torch.utils.data import IterableDataset

from launch_safe.protocol.training import NO_STATE

_LONGEST_STATE = 1 << 18  # It is taken at every batch.


class Stream:
    def __init__(self, dataset: Any) -> None:
        self._dataset, self._steps = dataset, _steps_of(getattr(dataset, "_ex_iterable", None))
        self.obstacle: str | None = None  # why it cannot seek
        if not isinstance(dataset, IterableDataset) or not hasattr(dataset, "load_state_dict"):
            self.obstacle = "it has no state_dict"
        elif any("BufferShuffled" in type(step).__name__ for step in self._steps):
            self.obstacle = "its state leaves out the shuffle buffer"

    def state(self) -> str:
        if not self.obstacle:
            try:
                if len(text := json.dumps(self._dataset.state_dict())) <= _LONGEST_STATE:
                    return text
                self.obstacle = "its state is too large"
            except Exception:  # The script may never call it, and must not fail of it.
                self.obstacle = "its state_dict gives no JSON data"
        return NO_STATE

    def seek(self, state: str | None) -> None:
        """Have the next iteration begin there."""
        if state:
            self._dataset.load_state_dict(json.loads(state))

    def forget(self) -> None:
        """Keep a later iteration from seeking too, as that of `datasets` does in the same epoch."""
        if self._steps:
            self._dataset.load_state_dict(None)


def _steps_of(step: Any) -> list[Any]:
    """List the steps of a `datasets` stream, such as a map and the reader below it."""
    if step is None:
        return []
    below = getattr(step, "ex_iterables", None) or [getattr(step, "ex_iterable", None)]
    return [step, *(each for source in below for each in _steps_of(source))]
