"""The job's `TCPStore`, with typed keys and JSON values.

The store takes any client, as torchrun's does. So a value is only ever data: nothing read from
it is unpickled, run or deleted.
"""

from __future__ import annotations

import ipaddress
import socket
import struct
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from launch_safe.protocol import codec, ranks
from launch_safe.protocol.codec import Key, Name
from launch_safe.util import messages
from launch_safe.util.log import debug
from launch_safe.util.threads import Closed

T = TypeVar("T")

# A peer may be suspended for long. Its death shows as a closed connection, not as a timeout.
_TIMEOUT = timedelta(days=1)
_NO_JSON = "?"
_LONGEST_REQUEST = 4 << 20  # libuv's server takes 8 MB
# torch's older server reads one request at a time. It drops a client that stalls this long in one.
_REQUEST_TIMEOUT = 10


class StoreError(Closed):
    """The store has closed, cannot be reached, or has not answered for a day."""


def _call(request: Callable[..., T], *args: object, **kwargs: object) -> T:
    try:
        return request(*args, **kwargs)
    except RuntimeError as error:
        raise StoreError(str(error)) from None


class Store:
    def __init__(self, client: Any, prefix: str = "launch-safe/") -> None:
        self._client, self.prefix = client, prefix

    @classmethod
    def host(cls, listener: socket.socket) -> Store:
        """Serve on a socket that is already bound, so no other program can take the port."""
        from torch.distributed import TCPStore

        address, port = listener.getsockname()[:2]

        def serve(**more: object) -> Store:
            settings = {"is_master": True, "timeout": _TIMEOUT, "wait_for_workers": False, **more}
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
        """Connect. It blocks past `timeout` if the port's program accepts and never answers."""
        from torch.distributed import TCPStore

        limit = timedelta(seconds=timeout)
        client = _call(TCPStore, address, port, timeout=limit, wait_for_workers=False)
        client.set_timeout(_TIMEOUT)
        return cls(client)

    def under(self, prefix: Name) -> Store:
        return Store(self._client, f"{self.path(prefix)}/")

    def at(self, prefix: str) -> Store:
        """Return the keys that another process has under that `prefix`."""
        return Store(self._client, prefix)

    def next_round(self, prefix: Name, rank: int) -> Store:
        """Return fresh keys for a step that all ranks take in the same order.

        The store keeps the count, since one rank can be several Python processes in a row.
        """
        return self.under(prefix.of(self.add(ranks.ROUND_COUNT.of(prefix.name, rank))))

    def path(self, key: Name) -> str:
        return self.prefix + key.name

    def for_torch(self, prefix: Name) -> Any:
        """Return a torch store under that prefix, for a process group's rendezvous."""
        from torch.distributed import PrefixStore

        return PrefixStore(self.path(prefix), self._client)

    def set(self, key: Key[T], value: T = True) -> None:  # type: ignore[assignment]
        """Write a value. One of over 4 MB arrives in parts: readers must wait for a later key."""
        text, path = codec.dumps(value), self.path(key)
        self._log("set", key, value)
        _call(self._client.set, path, text[:_LONGEST_REQUEST])
        for start in range(_LONGEST_REQUEST, len(text), _LONGEST_REQUEST):
            _call(self._client.append, path, text[start : start + _LONGEST_REQUEST])

    def has(self, key: Name) -> bool:
        return self._peek(key) is not None

    def get(self, key: Key[T]) -> T | None:
        """Return the value, or None if there is none yet."""
        text = self._peek(key)
        return None if text is None else key.loads(text)

    def _peek(self, key: Name) -> bytes | None:
        """Read in one request that torch 2.1 has too: a missing key echoes what is expected."""
        text = _call(self._client.compare_set, self.path(key), _NO_JSON, _NO_JSON)
        return None if text == _NO_JSON.encode() else text

    def fetch(self, key: Key[T]) -> T:
        """Block until there is a value, and return it. Signal handlers do not run meanwhile.

        Nobody may `get` a key or ask if it `has` one while others wait for it here: the store
        would wake them, with an empty value.
        """
        return key.loads(_call(self._client.get, self.path(key)))

    def fetch_all(self, keys: Sequence[Key[T]]) -> list[T]:
        texts = _call(self._client.multi_get, list(map(self.path, keys))) if keys else []
        return [key.loads(text) for key, text in zip(keys, texts)]

    def delete(self, key: Name) -> None:
        _call(self._client.delete_key, self.path(key))

    def propose(self, key: Key[T], value: T) -> T:
        """Set the value unless there is one, and return the one that stands."""
        self._log("propose", key, value)
        text = _call(self._client.compare_set, self.path(key), "", codec.dumps(value))
        return key.loads(text)

    def add(self, key: Key[int], amount: int = 1) -> int:
        """Add to a counter, and return its new value."""
        total = _call(self._client.add, self.path(key), amount)
        if amount:
            self._log("count", key, total)
        return total

    def is_first(self, key: Key[int]) -> bool:
        """Return True to exactly one caller."""
        return self.add(key) == 1

    def arrive(self, key: Key[bool], expected: int) -> None:
        """Arrive at a barrier. The last arrival sets `key`, so waiters watch a single key."""
        if self.add(ranks.ARRIVALS.of(key.name)) == expected:
            self.set(key, True)

    def arrivals(self, key: Key[bool]) -> int:
        return self.add(ranks.ARRIVALS.of(key.name), 0)

    def barrier(self, key: Key[bool], expected: int) -> None:
        """Arrive, and block until all have. For a thread or a child that another one watches."""
        self.arrive(key, expected)
        self.fetch(key)

    def say_once(self, text: str, topic: str | None = None) -> None:
        """Print `text` in only one of the processes that use these keys."""
        messages.say_once(text, topic, lambda topic: self.is_first(ranks.PRINTED.of(topic)))

    def is_first_to_remind(self) -> bool:
        """Return True to one of those who wait on these keys, in each half minute."""
        return self.is_first(ranks.REMINDED.of(int(time.time()) // 30))

    def _log(self, verb: str, key: Name, value: object) -> None:
        if key.logged:
            debug("%s %s: %.200r", verb, self.path(key).partition("/")[2], value)
