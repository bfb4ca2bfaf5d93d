"""What the all-reduce and the speed trials say."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from launch_safe.doctor.crew import failure
from launch_safe.doctor.findings import PROBLEM, WARNING, Facts, Finding, hosts_of
from launch_safe.util.messages import byte_size, listed

# How many times slower than the median is slow.
_SLOW_LINK, _SLOW_GPU, _SLOW_CPU = 4, 1.5, 4


def summarise(ranks: list[Facts], results: list[Facts], timeout: float) -> Facts:
    first, size = results[0], len(ranks)
    error = failure(results, timeout)
    timed = size > 1 and "seconds" in first
    return {
        "backend": first.get("backend"),
        "error": error,
        **{key: first[key] if timed else None for key in ("latency", "bytes", "seconds")},
        # As nccl-tests count it: what each rank sends in a ring.
        "bus_speed": 2 * (size - 1) / size * first["bytes"] / first["seconds"] if timed else None,
        "links": [
            {"hosts": [rank["host"], ranks[partner]["host"]], "speed": speed}
            for rank, result in zip(ranks, results)
            for partner, speed in result.get("links", ())
        ],
    }


def judge_all_reduce(facts: Facts) -> Iterator[Finding]:
    if facts["error"]:
        fix = (
            "Rerun with NCCL_DEBUG=INFO. If NCCL takes the wrong network, set NCCL_SOCKET_IFNAME; "
            "NCCL_IB_DISABLE=1 and NCCL_P2P_DISABLE=1 each rule out one transport."
            if facts["backend"] == "nccl"
            else "Check that the nodes reach each other on any port, and that GLOO_SOCKET_IFNAME, "
            "if set, names the interface that reaches the lead."
        )
        if "sums are wrong" in facts["error"]:
            fix = "Do not train on these nodes. Rerun on halves of them to find the faulty one."
        yield Finding(PROBLEM, "all_reduce", f"the all-reduce failed: {facts['error']}", fix)
    # A node is slow if it is slow with both partners, so a slow node does not taint those.
    best: dict[str, float] = {}
    for link in facts["links"]:
        best.update({host: max(best.get(host, 0), link["speed"]) for host in link["hosts"]})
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


def judge_devices(ranks: list[Facts]) -> Iterator[Finding]:
    timed = [rank for rank in ranks if rank.get("flops")]
    for name in dict.fromkeys(rank["device_name"] for rank in timed):
        alike = [rank for rank in timed if rank["device_name"] == name]
        usual = statistics.median_high(rank["flops"] for rank in alike)
        slow = [r for r in alike if r["flops"] * (_SLOW_GPU if name else _SLOW_CPU) < usual]
        if hosts := hosts_of(slow):
            who = listed(f"rank {r['rank']} ({r['host']}) {r['flops'] / usual:.0%}" for r in slow)
            yield Finding(
                WARNING,
                "ranks",
                f"slow at a matrix product, against the median {name or 'CPU'}: {who}",
                "Look there for another process or for throttling, or leave the node out with "
                f"--exclude={','.join(hosts)}.",
                hosts,
            )
