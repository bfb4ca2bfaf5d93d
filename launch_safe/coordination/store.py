"""The job's `TCPStore`, seen as a map from names to JSON data.

The store takes any client, as torchrun's does. So a value is only ever data: nothing read from
it is unpickled, run or deleted.
"""

from __future__ import annotations

import ipaddress
import json
import socket
import struct
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

# A peer may be suspended for long. Its death shows as a closed connection, not as a timeout.
_PATIENCE = timedelta(days=1)
_NO_JSON = "?"
_LONGEST_REQUEST = 4 << 20  # libuv's server takes 8 MB
# torch's older server reads one request at a time. It drops a client that stalls this long in one.
_REQUEST_TIMEOUT = 10


class StoreError(RuntimeError):
    """The store has closed, cannot be reached, or has not answered for a day."""


def _call(request: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return request(*args, **kwargs)
    except RuntimeError as error:
        raise StoreError(str(error)) from None


class Store:
    def __init__(self, client: Any, prefix: str = "launch-safe/") -> None:
        self._client, self._prefix = client, prefix

    @classmethod
    def host(cls, listener: socket.socket) -> Store:
        """Serve on a socket that is already bound, so no other program can take the port."""
        from torch.distributed import TCPStore

        address, port = listener.getsockname()[:2]

        def serve(**more: object) -> Store:
            settings = {"is_master": True, "timeout": _PATIENCE, "wait_for_workers": False, **more}
            return cls(TCPStore("127.0.0.1", port, **settings))

        # Accepted connections inherit the option.
        timeout = struct.pack("ll", _REQUEST_TIMEOUT, 0)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
        descriptor = listener.detach()
        try:
            return serve(master_listen_fd=descriptor)
        except NotImplementedError:
            # In torch 2.4 to 2.7, libuv's faster server binds the port itself, on all interfaces.
            if ipaddress.ip_address(address).is_loopback:
                return serve(master_listen_fd=descriptor, use_libuv=False)
            socket.close(descriptor)
            return serve()

    @classmethod
    def connect(cls, address: str, port: int, timeout: float = 60) -> Store:
        """Blocks past `timeout` if the port belongs to a program that never answers."""
        from torch.distributed import TCPStore

        limit = timedelta(seconds=timeout)
        client = _call(TCPStore, address, port, timeout=limit, wait_for_workers=False)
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
        """A value of over 4 MB arrives in parts: its readers must wait for a later key."""
        text = json.dumps(value)
        _call(self._client.set, self._prefix + key, text[:_LONGEST_REQUEST])
        for start in range(_LONGEST_REQUEST, len(text), _LONGEST_REQUEST):
            _call(self._client.append, self._prefix + key, text[start : start + _LONGEST_REQUEST])

    def has(self, key: str) -> bool:
        return self._peek(key) is not None

    def get(self, key: str) -> Any:
        """The value, or None if there is none yet."""
        value = self._peek(key)
        return None if value is None else json.loads(value)

    def _peek(self, key: str) -> bytes | None:
        """One request, and one that torch 2.1 has too: a missing key echoes what is expected."""
        value = _call(self._client.compare_set, self._prefix + key, _NO_JSON, _NO_JSON)
        return None if value == _NO_JSON.encode() else value

    def fetch(self, key: str) -> Any:
        """The value, once there is one. Signal handlers do not run meanwhile.

        Nobody may `get` a key or ask if it `has` one while others wait for it here: the store
        would wake them, with an empty value.
        """
        return json.loads(_call(self._client.get, self._prefix + key))

    def fetch_all(self, keys: Iterable[str]) -> list[Any]:
        values = _call(self._client.multi_get, [self._prefix + key for key in keys])
        return [json.loads(value) for value in values]

    def delete(self, key: str) -> None:
        _call(self._client.delete_key, self._prefix + key)

    def propose(self, key: str, value: Any) -> Any:
        """Set the value unless there is one, and return the one that stands."""
        return json.loads(
            _call(self._client.compare_set, self._prefix + key, "", json.dumps(value))
        )

    def add(self, key: str, amount: int = 1) -> int:
        return _call(self._client.add, self._prefix + key, amount)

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
