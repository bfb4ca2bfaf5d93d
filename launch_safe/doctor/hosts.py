"""The rank table, and each node's way to the lead."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterator

from launch_safe.doctor.crew import Crew
from launch_safe.doctor.findings import PROBLEM, WARNING, Facts, Finding, hosts_by, hosts_of
from launch_safe.launcher import machine
from launch_safe.util import network
from launch_safe.util.messages import listed

_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_ROUND_TRIPS = 20


def describe_rank(crew: Crew) -> Facts:
    return {
        "rank": crew.rank,
        "local_rank": int(os.environ.get("LOCAL_RANK", 0)) if crew.job else 0,
        "node": crew.node,
        "host": socket.gethostname(),
        "cores": machine.cores(),
        "granted_gpus": bool(os.environ.get("SLURM_STEP_GPUS")) and not wants_cpu(),
    }


def wants_cpu() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"


def describe_route(crew: Crew) -> Facts | None:
    """That a rank runs shows that its node reaches the lead. This says how."""
    if not crew.job or not crew.leads_node:
        return None
    ticket, times = crew.job.config, []
    for _ in range(_ROUND_TRIPS):
        start = time.perf_counter()
        crew.job.root.has("doctor")
        times.append(time.perf_counter() - start)
    address = None
    if connection := network.connect(ticket.address, ticket.port):
        with connection:
            address = connection.getsockname()[0]
    return {
        "host": socket.gethostname(),
        "lead": ticket.address,
        "port": ticket.port,
        "address": address,
        "interface": network.interfaces().get(address or ""),
        "round_trip": min(times),
        "interfaces": sorted(set(network.interfaces().values())),
        "settings": {name: os.environ[name] for name in _INTERFACE_VARIABLES if name in os.environ},
    }


def judge_ranks(ranks: list[Facts]) -> Iterator[Finding]:
    on_cpu = [rank for rank in ranks if rank.get("device") == "cpu"]
    others_have_gpus = any(rank.get("device") not in ("cpu", None) for rank in ranks)
    if hosts := hosts_of(rank for rank in on_cpu if rank["granted_gpus"] or others_have_gpus):
        cause = "other ranks have one" if others_have_gpus else "Slurm granted some"
        yield Finding(
            PROBLEM,
            "ranks",
            f"torch can use no GPU on {listed(hosts)}, although {cause}",
            "Check the driver there with nvidia-smi, and that torch is not a CPU build. "
            "To train on CPU, pass --cpu.",
            hosts,
        )
    kinds = hosts_by((r["device_name"], r["host"]) for r in ranks if r.get("device_name"))
    if len(kinds) > 1:
        yield Finding(
            WARNING,
            "ranks",
            "the GPUs differ: " + "; ".join(f"{k} on {listed(h)}" for k, h in kinds.items()),
            "The slowest sets the pace. Ask for one kind, as with --gres=gpu:TYPE:N.",
            [host for hosts in list(kinds.values())[1:] for host in hosts],
        )


def _unmatched(variable: str, value: str, interfaces: list[str]) -> bool:
    """gloo needs every name. NCCL needs one, takes prefixes without `=`, and excludes with `^`."""
    names = value.lstrip("^=").split(",")
    if variable.startswith("GLOO"):
        return len(value) > 1 and not set(value.split(",")) <= set(interfaces)
    exact = value.lstrip("^").startswith("=")
    named = [any(i == n if exact else i.startswith(n) for n in names) for i in interfaces]
    return all(named) if value.startswith("^") else not any(named)


def judge_routes(routes: list[Facts], backend: str | None) -> Iterator[Finding]:
    wrong = hosts_by(
        ((variable, value, route["interface"]), route["host"])
        for route in routes
        for variable, value in route["settings"].items()
        if _unmatched(variable, value, route["interfaces"])
    )
    for (variable, value, interface), hosts in wrong.items():
        yield Finding(
            PROBLEM if variable.lower().startswith(str(backend)) else WARNING,
            "network",
            f"{variable}={value} does not match the interfaces that are up on {listed(hosts)}",
            f"Unset it, or name {interface or 'the interface'}, which reaches the lead.",
            hosts,
        )
