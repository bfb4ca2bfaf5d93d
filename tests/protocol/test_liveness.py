"""Stray clients and stopped launchers do not disturb a job, and a lost peer is noticed."""

import contextlib
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from harness import until

from launch_safe.distributed import connections, store
from launch_safe.distributed.group import StoreGroup
from launch_safe.distributed.job import Job
from launch_safe.distributed.step_consensus import StepConsensus
from launch_safe.distributed.store import Store
from launch_safe.launcher import control, signals
from launch_safe.launcher.rendezvous import liveness
from launch_safe.launcher.rendezvous.liveness import Liveness
from launch_safe.protocol import ranks
from launch_safe.protocol.codec import Key
from launch_safe.protocol.config import JobConfig
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.shm import StopReason
from launch_safe.util import messages, network
from launch_safe.util.threads import repeat

KEY = Key[int]("key")


@pytest.fixture
def port():
    """That of a fresh store."""
    server = socket.create_server(("127.0.0.1", 0))
    number, host = server.getsockname()[1], Store.host(server)
    yield number
    del host


def test_only_a_launcher_counts_as_lost(send_strays, monkeypatch):
    monkeypatch.setattr(connections, "_GREETING_TIMEOUT", 0.5)
    lead = Liveness(loopback=True)
    send_strays(lead.port)
    with socket.create_connection(("127.0.0.1", lead.port), timeout=30) as silent:
        assert silent.recv(1) == b""  # It is dropped, and so holds no file.
    for token, name in (("0" * 16, "another job's"), (lead.token, "launcher 1 (n2)")):
        with socket.create_connection(("127.0.0.1", lead.port)) as client:
            connections.greet(client, token, name)
    assert until(lambda: lead.closed) == ["launcher 1 (n2)"]


def test_connection_that_fails_at_first_is_made_later(monkeypatch):
    follower, connect = Liveness(loopback=True), network.connect
    monkeypatch.setattr(liveness, "_RETRY_INTERVAL", 0.01)
    monkeypatch.setattr(network, "connect", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as lead:
        assert not follower.attach(*lead.getsockname(), "token", "follower", "lead")
        monkeypatch.setattr(network, "connect", connect)
        lead.settimeout(30)
        with lead.accept()[0] as connection:
            assert connection.recv(256).strip() == b"tokenfollower"
    assert until(lambda: follower.closed) == ["lead"]


def test_file_transfer_ignores_strays(port, send_strays, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    sender, receiver = (
        StoreGroup(Job(JobConfig("127.0.0.1", port, 0, 2, rank, 2, rank, 2), rank), "copy")
        for rank in range(2)
    )
    sent, received = os.urandom(10_000), bytearray(10_000)
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(receiver.channel, 0, False)
        send_strays(until(lambda: sender._keys.get(ranks.CHANNEL.of(0))).port)
        with contextlib.closing(sender.channel(0, True)) as link:
            link.send(memoryview(sent))
        with contextlib.closing(waiter.result(30)) as link:
            link.receive(memoryview(received))
    assert received == sent


@pytest.fixture
def torch_2_4(monkeypatch):
    """In torch 2.4 to 2.7, libuv's server refuses a bound socket. Gives each server's kind."""
    real, servers = dist.TCPStore, []

    def make(*args, **kwargs):
        if "master_listen_fd" in kwargs and kwargs.get("use_libuv", True):
            raise NotImplementedError
        made = real(*args, **kwargs)
        servers.extend([made.libuvBackend] * kwargs.get("is_master", False))
        return made

    monkeypatch.setattr(dist, "TCPStore", make)
    return servers


def test_older_torch_serves_several_nodes_with_libuv(torch_2_4):
    server = network.listen([0], loopback=False)
    number, host = server.getsockname()[1], Store.host(server)
    host.set(KEY, 1)
    assert Store.connect("127.0.0.1", number).get(KEY) == 1
    assert torch_2_4 == [True]


def test_older_server_drops_a_client_that_stalls_in_a_request(torch_2_4, monkeypatch):
    monkeypatch.setattr(store, "_REQUEST_TIMEOUT", 1)
    server = network.listen([0], loopback=True)
    address, host = server.getsockname(), Store.host(server)
    assert torch_2_4 == [False]
    with socket.create_connection(address, timeout=20) as stray:
        stray.sendall(b"\0")
        assert stray.recv(1) == b""
        assert host.add(KEY) == 1


def test_store_takes_a_value_over_its_servers_limit(port):
    client, value = Store.connect("127.0.0.1", port), ["name" * 250] * 20_000
    client.set(key := Key[list[str]]("large"), value)
    assert client.fetch_all([key]) == [value]


def test_periodic_task_outlives_an_error_but_not_its_store(capfd):
    errors, threads = [store.StoreError(), None, RuntimeError("odd"), RuntimeError("odd")], []

    def task():
        threads.append(threading.current_thread())
        if error := errors.pop():
            raise error

    repeat("test.task", task, 0.001)
    until(lambda: threads and not threads[0].is_alive())
    assert len(threads) == 4
    assert capfd.readouterr().err.count("RuntimeError('odd')") == 1


def test_message_is_said_once_in_each_attempt(port, capfd):
    for attempt in range(2):
        for rank in range(2):
            messages._said.clear()  # Each rank is a process of its own.
            Job(JobConfig("127.0.0.1", port, attempt, 2, 0, 1, 0, 1), rank).say_once("resuming")
    assert capfd.readouterr().err.count("resuming") == 2


def test_less_urgent_stop_request_does_not_replace_another(port):
    urgent, other = (Store.connect("127.0.0.1", port) for _ in range(2))
    other.set(
        ranks.POLLED_DECISION.of(1), ranks.StepDecision(1, 0)
    )  # Rank 0's first decision, so that neither waits for it.
    write = other.set

    def overtaken(*args):
        other.set = write
        StepConsensus(urgent, 1, "").step(StopReason.TERMINATED, max)
        write(*args)

    other.set = overtaken
    StepConsensus(other, 2, "").step(StopReason.ASKED, max)
    assert StepConsensus(urgent, 0, "").step(0, lambda wish, _: wish) == StopReason.TERMINATED


@pytest.mark.parametrize(
    ("closed", "pending", "code"), [(["lead"], [], 1), ([], [signal.SIGTERM], 143)]
)
def test_wait_for_a_vanished_lead_ends(monkeypatch, closed, pending, code):
    monkeypatch.setattr(control, "_SIGNAL_TIMEOUT", 0)
    monkeypatch.setattr(signals, "_pending", pending)
    rendezvous = SimpleNamespace(
        is_lead=False,
        store=SimpleNamespace(get=lambda _: time.sleep(60) or "too late"),
        local=SimpleNamespace(tasks=2),
        liveness=SimpleNamespace(closed=closed),
    )
    with pytest.raises(LaunchError) as raised:
        control.broadcast(rendezvous, KEY, int)
    assert raised.value.code == code
