"""What a port scan or a health check sends to a port that is not meant for it."""

import contextlib
import socket

import pytest

STRAYS = (
    *(b"", b"hello", b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n", b"\x16\x03\x01\x02\x00\x01" * 99),
    *(b"\0", bytes(64), b"\1" + bytes(7), b"\xff" * 300),
)


@pytest.fixture
def send_strays():
    """Sends each kind of stray bytes to a port on loopback: once closing, and once staying."""
    with contextlib.ExitStack() as staying:

        def send(port):
            for data in STRAYS:
                with socket.create_connection(("127.0.0.1", port)) as client:
                    client.sendall(data)
                staying.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(data)

        yield send
