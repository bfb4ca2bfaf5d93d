"""The job's `TCPStore`, seen as a map from names to JSON data.

The store takes any client, as torchrun's does. So a value is only ever data: nothing read from
it is unpickled, run or deleted.
"""

from __future__ import annotations

import json
import socket
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

# A peer may be suspended for long. Its death shows as a closed connection, not as a timeout.
_PATIENCE = timedelta(days=1)
_NO_JSON = "?"


class Store:
    def __init__(self, client: Any, prefix: str = "launch-safe/") -> None:
        self._client, self._prefix = client, prefix

    @classmethod
    def host(cls, listener: socket.socket) -> Store:
        """Serve on a socket that is already bound, so no other program can take the port."""
        from torch.distributed import TCPStore

        def serve(**more: bool) -> Store:
            return cls(
                TCPStore(
                    *("127.0.0.1", listener.getsockname()[1]),
                    is_master=True,
                    timeout=_PATIENCE,
                    wait_for_workers=False,
                    master_listen_fd=listener.dup().detach(),
                    **more,
                )
            )

        with listener:
            try:
                return serve()
            except NotImplementedError:  # In torch 2.7, only the older server takes a socket.
                return serve(use_libuv=False)

    @classmethod
    def connect(cls, address: str, port: int, timeout: float = 60) -> Store:
        """Blocks past `timeout` if the port belongs to a program that never answers."""
        from torch.distributed import TCPStore

        client = TCPStore(address, port, timeout=timedelta(seconds=timeout), wait_for_workers=False)
        client.set_timeout(_PATIENCE)
        return cls(client)

    def under(self, name: str) -> Store:
        return Store(self._client, f"{self._prefix}{name}/")

    def path(self, key: str) -> str:
        return self._prefix + key

    def for_torch(self, prefix: str) -> Any:
        """A part of the store, for a process group to meet in."""
        from torch.distributed import PrefixStore

        return PrefixStore(prefix, self._client)

    def set(self, key: str, value: Any = True) -> None:
        self._client.set(self._prefix + key, json.dumps(value))

    def has(self, key: str) -> bool:
        return self._peek(key) is not None

    def get(self, key: str) -> Any:
        """The value, or None if there is none yet."""
        value = self._peek(key)
        return None if value is None else json.loads(value)

    def _peek(self, key: str) -> bytes | None:
        """One request, and one that torch 2.1 has too: a missing key echoes what is expected."""
        value = self._client.compare_set(self._prefix + key, _NO_JSON, _NO_JSON)
        return None if value == _NO_JSON.encode() else value

    def fetch(self, key: str) -> Any:
        """The value, once there is one. Signal handlers do not run meanwhile.

        Nobody may `get` a key or ask if it `has` one while others wait for it here: the store
        would wake them, with an empty value.
        """
        return json.loads(self._client.get(self._prefix + key))

    def fetch_all(self, keys: Iterable[str]) -> list[Any]:
        values = self._client.multi_get([self._prefix + key for key in keys])
        return [json.loads(value) for value in values]

    def delete(self, key: str) -> None:
        self._client.delete_key(self._prefix + key)

    def propose(self, key: str, value: Any) -> Any:
        """Set the value unless there is one, and return the one that stands."""
        return json.loads(self._client.compare_set(self._prefix + key, "", json.dumps(value)))

    def add(self, key: str, amount: int = 1) -> int:
        return self._client.add(self._prefix + key, amount)

    def arrive(self, name: str, expected: int) -> None:
        """Count one arrival. The last one sets `name`, so waiters watch a single key."""
        if self.add(f"{name}/count") == expected:
            self.set(name)

    def first_to(self, deed: str) -> bool:
        """True for exactly one caller."""
        return self.add(f"once/{deed}") == 1

    def first_to_remind(self) -> bool:
        """Of all who wait on these keys, true for one in each half minute."""
        return self.first_to(f"remind {int(time.time()) // 30}")
