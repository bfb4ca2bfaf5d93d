"""A script may put its process group on a port of its own, as it can under plain srun."""

import socket
from datetime import timedelta

import pytest

from launch_safe.guards import progress


def test_port_that_nobody_serves_is_named():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        host, port = bound.getsockname()
        with pytest.raises(RuntimeError, match=f"{host} to listen on port {port}"):
            progress._await_server(host, port, timedelta(seconds=0.01))


def test_port_that_is_served_already_is_left_alone():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert not progress._is_free_here("localhost", port)
    assert progress._is_free_here("localhost", port)
