"""A connection between two ranks for file contents: a gloo group of its own, of two members.

It is not registered with `torch.distributed`, so the other ranks need not take part.
"""

from __future__ import annotations

from datetime import timedelta
from typing import Any

_TIMEOUT = timedelta(minutes=30)


class Link:
    def __init__(self, torch_store: Any, sending: bool) -> None:
        import torch

        self._torch = torch
        self._peer = int(sending)
        self._group = torch.distributed.ProcessGroupGloo(torch_store, 1 - self._peer, 2, _TIMEOUT)

    def _tensor(self, chunk: memoryview) -> Any:
        return self._torch.frombuffer(chunk, dtype=self._torch.uint8)

    def send(self, chunk: memoryview) -> None:
        self._group.send([self._tensor(chunk)], self._peer, 0).wait()

    def receive(self, chunk: memoryview) -> None:
        self._group.recv([self._tensor(chunk)], self._peer, 0).wait()

    def close(self) -> None:
        """The peer's next send or receive fails at once."""
        self._group = None
