"""Collects the findings of all checks, and renders the report as text or JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from launch_safe import cluster
from launch_safe.doctor import disks, hosts, libraries
from launch_safe.doctor.findings import NOTE, PROBLEM, WARNING, Finding, Severity, has_problem
from launch_safe.protocol import doctor
from launch_safe.util.messages import byte_size, counted, listed, table

_JSON_VERSION = 1


def judge(report: doctor.Report, settings: doctor.Settings) -> list[Finding]:
    """Return all findings, the worst first."""
    ranks, all_reduce = report.ranks or [], report.all_reduce or doctor.AllReduce()
    findings = [
        *hosts.judge_devices(ranks, cluster.scheduler(os.environ).name),
        *hosts.judge_routes(report.network or [], all_reduce.backend),
        *hosts.judge_all_reduce(all_reduce),
        *hosts.judge_speeds(ranks),
        *(each for disk in report.disks or [] for each in disks.judge(disk, settings.min_free)),
        *libraries.judge_versions(report.versions or {}),
        *libraries.judge_faults(report.faults or []),
    ]
    if settings.drill and not report.drill:
        text, fix = "the drill has not run", "Solve the problems, and run it again."
        findings.append(Finding(NOTE, "drill", text, fix))
    elif report.drill and report.drill.error:
        fix = (
            "A job that is killed here may not resume. Turn on any guard that is off, and act on "
            "the other findings. Then try another --output-dir, to rule out the file system."
        )
        text = f"the drill failed: {report.drill.error}"
        findings.append(Finding(PROBLEM, "drill", text, fix))
    return sorted(findings, key=lambda finding: list(Severity).index(finding.severity))


def render(report: doctor.Report, findings: list[Finding], as_json: bool) -> str:
    if as_json:
        parts, found = asdict(report), [asdict(finding) for finding in findings]
        if not report.all_reduce:  # That check adds these keys, and they are absent until it ends.
            for rank in parts["ranks"] or ():
                del rank["device"], rank["device_name"], rank["flops"]
        ok = not has_problem(findings)
        return json.dumps({"version": _JSON_VERSION, "ok": ok, "findings": found, **parts})
    sections: dict[str, Iterable[str] | None] = {
        "Ranks": _ranks(report.ranks) if report.ranks else None,
        "Network": _network(report.network) if report.network else None,
        "All-reduce": _all_reduce(report.all_reduce) if report.all_reduce else None,
        "Disks": _disks(report.disks) if report.disks else None,
        "Versions": _versions(report.versions) if report.versions else None,
        "Known faults of these versions": _faults(report.faults) if report.faults else None,
        "Drill": [_drill(report.drill)] if report.drill else None,
    }
    lines = []
    for title, section in sections.items():
        if section:
            lines += [title, *(f"  {line}" for line in section), ""]
    for finding in reversed(findings):  # The worst comes last, where a log ends.
        lines += [f"{finding.severity}: {finding.text}.", f"  {finding.fix}"]
    counts = (counted(sum(f.severity == s for f in findings), s) for s in (PROBLEM, WARNING))
    return "\n".join([*lines, f"doctor: {', '.join(counts)}"])


def _table(header: str, rows: Iterable[Iterable[object]]) -> list[str]:
    return table([header.split(), *(["-" if c is None else str(c) for c in row] for row in rows)])


def _ranks(ranks: list[doctor.Rank]) -> list[str]:
    def row(rank: doctor.Rank) -> Iterable[object]:
        device = " ".join(filter(None, (rank.device, rank.device_name))) or None
        gflops = rank.flops and f"{rank.flops / 1e9:.0f}"
        return rank.rank, rank.host, rank.local_rank, rank.cores, device, gflops

    return _table("RANK HOST LOCAL CORES DEVICE GFLOP/S", map(row, ranks))


def _network(routes: list[doctor.Route]) -> Iterator[str]:
    def row(route: doctor.Route) -> Iterable[object]:
        settings = " ".join(f"{name}={value}" for name, value in route.settings.items()) or None
        round_trip = f"{route.round_trip * 1e3:.2f} ms"
        return route.host, route.interface, route.address, round_trip, settings

    yield f"every node reaches the lead at {routes[0].lead} port {routes[0].port}"
    yield from _table("HOST INTERFACE ADDRESS ROUND-TRIP SETTINGS", map(row, routes))


def _all_reduce(result: doctor.AllReduce) -> Iterator[str]:
    line = f"{result.backend or 'no backend'}: {'failed' if result.error else 'sums correct'}"
    if result.seconds and result.bytes and result.bus_speed and result.latency is not None:
        line += (
            f"; {byte_size(result.bytes)} in {result.seconds * 1e3:.1f} ms, a bus speed of "
            f"{byte_size(result.bus_speed)}/s; latency {result.latency * 1e3:.2f} ms"
        )
    yield line
    if links := sorted(result.links, key=lambda link: link.speed):
        speeds = (f"{' to '.join(link.hosts)} {byte_size(link.speed)}/s" for link in links)
        yield f"links, the slowest first: {listed(speeds)}"


def _disks(measured: list[doctor.Disk]) -> Iterator[str]:
    def row(disk: doctor.Disk, node: doctor.NodeDisk) -> Iterable[object]:
        owner = None if node.group is None else f"{disk.nodes[node.group].host}'s"
        free = None if node.free is None else byte_size(node.free)
        lag = None if node.lag is None else f"{'>' * node.lag_exceeded}{node.lag:.1f} s"
        return node.host, owner, free, node.error or "yes", lag, node.locks

    for disk in measured:
        sharing = f": {disk.sharing}" if len(disk.nodes) > 1 else ""
        yield f"{disks.FOLDERS[disk.role][0]} {disk.path}{sharing}"
        rows = (row(disk, node) for node in disk.nodes)
        yield from (f"  {line}" for line in _table("HOST DISK FREE WRITES LAG LOCKS", rows))


def _versions(found: dict[str, list[doctor.Variant]]) -> list[str]:
    rows = ((name, libraries.spell_out(v) if v[1:] else v[0].version) for name, v in found.items())
    return _table("LIBRARY VERSION", rows)


def _faults(known: list[doctor.Fault]) -> list[str]:
    rows = ((f.guard, "EXPOSED" if f.exposed else "covered", f.applies_to, f.text) for f in known)
    return _table("GUARD STATE APPLIES-TO FAULT", rows)


def _drill(drill: doctor.Drill) -> str:
    if drill.error:
        return f"{drill.api}: failed"
    closeness = f"within {drill.difference:.0e} of" if drill.difference else "bit-identical to"
    return (
        f"{drill.api}: killed in the save of step {drill.killed_at}, resumed from step "
        f"{drill.resumed_from}, and ended {closeness} an unbroken run"
    )
