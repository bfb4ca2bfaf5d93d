"""Describes each rank and each node's route to the lead, and judges devices and network."""

from __future__ import annotations

import os
import socket
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace

from launch_safe import cluster
from launch_safe.distributed.group import Group
from launch_safe.doctor.findings import PROBLEM, WARNING, Finding, hosts_by
from launch_safe.doctor.isolate import failure
from launch_safe.launcher import machine
from launch_safe.protocol.doctor import REPORTED, AllReduce, ChildReport, Link, Rank, Route
from launch_safe.util import network
from launch_safe.util.messages import byte_size, listed

_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_ROUND_TRIPS = 20
# How many times slower than the median is slow.
_SLOW_LINK, _SLOW_GPU, _SLOW_CPU = 4, 1.5, 4


def wants_cpu() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"


def describe_rank(group: Group) -> Rank:
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) if group.job else 0
    granted = bool(cluster.scheduler(os.environ).granted_gpus()) and not wants_cpu()
    return Rank(group.rank, local_rank, group.node, socket.gethostname(), machine.cores(), granted)


def describe_route(group: Group) -> Route | None:
    """Return how this node reaches the lead. It is None on all but the leaders of a job's nodes."""
    if not group.job or not group.leads_node:
        return None
    lead, port, times = group.job.config.address, group.job.config.port, []
    for _ in range(_ROUND_TRIPS):
        start = time.perf_counter()
        group.job.root.has(REPORTED)  # Any key would do.
        times.append(time.perf_counter() - start)
    address, up = None, network.interfaces()
    if connection := network.connect(lead, port):
        with connection:
            address = connection.getsockname()[0]
    host, interface, names = socket.gethostname(), up.get(address or ""), sorted(set(up.values()))
    settings = {name: os.environ[name] for name in _INTERFACE_VARIABLES if name in os.environ}
    return Route(host, lead, port, address, interface, min(times), names, settings)


def summarise(ranks: list[Rank], results: list[ChildReport], timeout: float) -> AllReduce:
    """Return rank 0's all-reduce, with the links and the failure of all ranks."""
    timed = ((rank, result.link) for rank, result in zip(ranks, results) if result.link)
    links = tuple(Link([rank.host, ranks[to].host], speed) for rank, (to, speed) in timed)
    return replace(results[0].all_reduce, error=failure(results, timeout), links=links)


def judge_devices(ranks: list[Rank], scheduler: str) -> Iterator[Finding]:
    others_have_gpus = any(rank.device not in ("cpu", None) for rank in ranks)
    lacking = (r for r in ranks if r.device == "cpu" and (r.granted_gpus or others_have_gpus))
    if hosts := list(dict.fromkeys(rank.host for rank in lacking)):
        cause = "other ranks have one" if others_have_gpus else f"{scheduler} granted some"
        yield Finding(
            PROBLEM,
            "ranks",
            f"torch can use no GPU on {listed(hosts)}, although {cause}",
            "Check the driver there with nvidia-smi, and that torch is not a CPU build. "
            "To train on CPU, pass --cpu.",
            hosts,
        )
    kinds = hosts_by((r.device_name, r.host) for r in ranks if r.device_name)
    if len(kinds) > 1:
        yield Finding(
            WARNING,
            "ranks",
            "the GPUs differ: " + "; ".join(f"{k} on {listed(h)}" for k, h in kinds.items()),
            "The slowest sets the pace. Ask for one kind, as with --gres=gpu:TYPE:N.",
            [host for hosts in list(kinds.values())[1:] for host in hosts],
        )


def judge_speeds(ranks: list[Rank]) -> Iterator[Finding]:
    for name in dict.fromkeys(rank.device_name for rank in ranks if rank.flops):
        alike = {rank: rank.flops for rank in ranks if rank.flops and rank.device_name == name}
        usual, factor = statistics.median_high(alike.values()), _SLOW_GPU if name else _SLOW_CPU
        slow = {rank: flops / usual for rank, flops in alike.items() if flops * factor < usual}
        if hosts := list(dict.fromkeys(rank.host for rank in slow)):
            who = listed(f"rank {r.rank} ({r.host}) {share:.0%}" for r, share in slow.items())
            yield Finding(
                WARNING,
                "ranks",
                f"slow at a matrix product, against the median {name or 'CPU'}: {who}",
                "Look there for another process or for throttling, or leave the node out with "
                f"--exclude={','.join(hosts)}.",
                hosts,
            )


def _is_unmatched(variable: str, value: str, interfaces: list[str]) -> bool:
    # gloo needs every name. NCCL needs one, takes prefixes without `=`, and excludes with `^`.
    names = value.lstrip("^=").split(",")
    if variable.startswith("GLOO"):
        return len(value) > 1 and not set(value.split(",")) <= set(interfaces)
    exact = value.lstrip("^").startswith("=")
    named = [any(i == n if exact else i.startswith(n) for n in names) for i in interfaces]
    return all(named) if value.startswith("^") else not any(named)


def judge_routes(routes: list[Route], backend: str | None) -> Iterator[Finding]:
    wrong = hosts_by(
        ((variable, value, route.interface), route.host)
        for route in routes
        for variable, value in route.settings.items()
        if _is_unmatched(variable, value, route.interfaces)
    )
    for (variable, value, interface), hosts in wrong.items():
        yield Finding(
            PROBLEM if variable.lower().startswith(str(backend)) else WARNING,
            "network",
            f"{variable}={value} does not match the interfaces that are up on {listed(hosts)}",
            f"Unset it, or name {interface or 'the interface'}, which reaches the lead.",
            hosts,
        )


def judge_all_reduce(result: AllReduce) -> Iterator[Finding]:
    if result.error:
        fix = (
            "Rerun with NCCL_DEBUG=INFO. If NCCL takes the wrong network, set NCCL_SOCKET_IFNAME; "
            "NCCL_IB_DISABLE=1 and NCCL_P2P_DISABLE=1 each rule out one transport."
            if result.backend == "nccl"
            else "Check that the nodes reach each other on any port, and that GLOO_SOCKET_IFNAME, "
            "if set, names the interface that reaches the lead."
        )
        if "sums are wrong" in result.error:
            fix = "Do not train on these nodes. Rerun on halves of them to find the faulty one."
        yield Finding(PROBLEM, "all_reduce", f"the all-reduce failed: {result.error}", fix)
    # A node is slow if it is slow with both partners, so that those are not blamed with it.
    best: dict[str, float] = {}
    for link in result.links:
        best.update({host: max(best.get(host, 0), link.speed) for host in link.hosts})
    usual = statistics.median_high(best.values()) if best else 0
    if slow := [host for host, speed in best.items() if speed * _SLOW_LINK < usual]:
        speeds = listed(f"{host} ({byte_size(best[host])}/s)" for host in slow)
        yield Finding(
            WARNING,
            "all_reduce",
            f"the network is slow on {speeds}; the other nodes reach {byte_size(usual)}/s",
            f"Every step waits for it. Leave it out with --exclude={','.join(slow)}, and have its "
            "cable and interface checked.",
            slow,
        )
