"""The measurements and all their findings, for people and as JSON."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from launch_safe.doctor import disks, hosts, libraries, speed
from launch_safe.doctor.findings import (
    NOTE,
    PROBLEM,
    SEVERITIES,
    WARNING,
    Facts,
    Finding,
    Settings,
    has_problem,
)
from launch_safe.util.messages import byte_size, counted, listed, table

JSON_VERSION = 1
EXIT_PROBLEM = 1


def judge(facts: Facts, settings: Settings) -> list[Finding]:
    ranks, all_reduce = facts.get("ranks", []), facts.get("all_reduce")
    findings = [
        *hosts.judge_ranks(ranks),
        *hosts.judge_routes(facts.get("network", []), all_reduce and all_reduce["backend"]),
        *(speed.judge_all_reduce(all_reduce) if all_reduce else ()),
        *speed.judge_devices(ranks),
        *(f for disk in facts.get("disks", []) for f in disks.judge(disk, settings.min_free)),
        *libraries.judge_versions(facts.get("versions", {})),
        *libraries.judge_faults(facts.get("faults", [])),
    ]
    if settings.drill and "drill" not in facts:
        text, fix = "the drill has not run", "Solve the problems, and run it again."
        findings.append(Finding(NOTE, "drill", text, fix))
    elif settings.drill and facts["drill"]["error"]:
        fix = (
            "A job that is killed here may not resume. Turn on any guard that is off, and act on "
            "the other findings. Then try another --output-dir, to rule out the disk."
        )
        text = f"the drill failed: {facts['drill']['error']}"
        findings.append(Finding(PROBLEM, "drill", text, fix))
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def _table(header: str, rows: list[list[object]]) -> Iterator[str]:
    cells = [header.split(), *(["-" if c is None else str(c) for c in row] for row in rows)]
    yield from table(cells)


def _ranks(ranks: list[Facts]) -> Iterator[str]:
    rows = [
        [
            *(rank[key] for key in ("rank", "host", "local_rank", "cores")),
            " ".join(filter(None, (rank.get("device"), rank.get("device_name")))) or None,
            rank.get("flops") and f"{rank['flops'] / 1e9:.0f}",
        ]
        for rank in ranks
    ]
    return _table("RANK HOST LOCAL CORES DEVICE GFLOP/S", rows)


def _network(routes: list[Facts]) -> Iterator[str]:
    yield f"every node reaches the lead at {routes[0]['lead']} port {routes[0]['port']}"
    rows = [
        [
            *(route[key] for key in ("host", "interface", "address")),
            f"{route['round_trip'] * 1e3:.2f} ms",
            " ".join(f"{name}={value}" for name, value in route["settings"].items()) or None,
        ]
        for route in routes
    ]
    yield from _table("HOST INTERFACE ADDRESS ROUND-TRIP SETTINGS", rows)


def _all_reduce(facts: Facts) -> Iterator[str]:
    line = f"{facts['backend'] or 'no backend'}: {'failed' if facts['error'] else 'sums correct'}"
    if facts["seconds"]:
        line += (
            f"; {byte_size(facts['bytes'])} in {facts['seconds'] * 1e3:.1f} ms, a bus speed of "
            f"{byte_size(facts['bus_speed'])}/s; latency {facts['latency'] * 1e3:.2f} ms"
        )
    yield line
    if links := sorted(facts["links"], key=lambda link: link["speed"]):
        speeds = (f"{' to '.join(link['hosts'])} {byte_size(link['speed'])}/s" for link in links)
        yield f"links, the slowest first: {listed(speeds)}"


def _lag(node: Facts) -> str | None:
    return None if node["lag"] is None else f"{'>' * node['lag_exceeded']}{node['lag']:.1f} s"


def _disks(measured: list[Facts]) -> Iterator[str]:
    for disk in measured:
        sharing = f": {disk['sharing']}" if len(disk["nodes"]) > 1 else ""
        yield f"{disks.TITLES[disk['role']]} {disk['path']}{sharing}"
        rows = [
            [
                node["host"],
                None if node["group"] is None else f"{disk['nodes'][node['group']]['host']}'s",
                None if node["free"] is None else byte_size(node["free"]),
                node["error"] or "yes",
                _lag(node),
                node["locks"],
            ]
            for node in disk["nodes"]
        ]
        yield from (f"  {line}" for line in _table("HOST DISK FREE WRITES LAG LOCKS", rows))


def _versions(found: Facts) -> Iterator[str]:
    rows: list[list[object]] = [
        [name, libraries.spell_out(variants) if variants[1:] else variants[0]["version"]]
        for name, variants in found.items()
    ]
    return _table("LIBRARY VERSION", rows)


def _faults(known: list[Facts]) -> Iterator[str]:
    rows = [
        [f["guard"], "EXPOSED" if f["exposed"] else "covered", f["applies_to"], f["text"]]
        for f in known
    ]
    return _table("GUARD STATE APPLIES-TO FAULT", rows)


def _drill(facts: Facts) -> Iterator[str]:
    if facts["error"]:
        yield f"{facts['api']}: failed"
        return
    difference = facts["difference"]
    yield (
        f"{facts['api']}: killed in the save of step {facts['killed_at']}, resumed from step "
        f"{facts['resumed_from']}, and ended "
        + (f"within {difference:.0e} of" if difference else "bit-identical to")
        + " an unbroken run"
    )


_SECTIONS: dict[str, tuple[str, Callable[[Any], Iterator[str]]]] = {
    "ranks": ("Ranks", _ranks),
    "network": ("Network", _network),
    "all_reduce": ("All-reduce", _all_reduce),
    "disks": ("Disks", _disks),
    "versions": ("Versions", _versions),
    "faults": ("Known faults of these versions", _faults),
    "drill": ("Drill", _drill),
}


def render(facts: Facts, findings: list[Finding], as_json: bool) -> str:
    if as_json:
        return json.dumps(
            {
                "version": JSON_VERSION,
                "ok": not has_problem(findings),
                "findings": [asdict(finding) for finding in findings],
                **{key: facts.get(key) for key in _SECTIONS},
            }
        )
    lines = []
    for key, (title, describe) in _SECTIONS.items():
        if facts.get(key):
            lines += [title, *(f"  {line}" for line in describe(facts[key])), ""]
    for finding in reversed(findings):  # The worst comes last, where a log ends.
        lines += [f"{finding.severity}: {finding.text}.", f"  {finding.fix}"]
    counts = (counted(sum(f.severity == s for f in findings), s) for s in (PROBLEM, WARNING))
    return "\n".join([*lines, f"doctor: {', '.join(counts)}"])
