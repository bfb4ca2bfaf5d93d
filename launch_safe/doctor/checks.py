"""Takes the measurements on all ranks, in order, and judges them on rank 0."""

from __future__ import annotations

import os
import secrets
import socket

from launch_safe.doctor import benchmarks, disks, drill, hosts, libraries, speed
from launch_safe.doctor.crew import Crew
from launch_safe.doctor.disks import Probe
from launch_safe.doctor.findings import Facts, Settings, has_problem
from launch_safe.doctor.report import judge


def measure(crew: Crew, settings: Settings, facts: Facts) -> None:
    """Fills in rank 0's `facts` as it goes, so that they outlast a rank that falls silent."""
    installed = libraries.installed()
    if drill.is_under_way(crew):
        assert crew.memory
        facts.update(crew.memory.fetch("facts") if crew.rank == 0 else {})
    else:
        _libraries(crew, installed, facts)
        _ranks(crew, facts)
        _disks(crew, settings, facts)
        if not settings.drill:
            return
        if crew.memory and crew.rank == 0:
            crew.memory.set("facts", facts)
        if crew.agree("end the checks", None, lambda _: has_problem(judge(facts, settings))):
            return
    facts["drill"] = drill.run(crew, settings.output_dir, bool(installed["transformers"]))


def _libraries(crew: Crew, installed: libraries.Versions, facts: Facts) -> None:
    own = socket.gethostname(), installed, libraries.defences()
    ranks = crew.collect("list the libraries", own)
    facts["versions"] = libraries.summarise_versions([(host, found) for host, found, _ in ranks])
    facts["faults"] = libraries.summarise_faults(ranks)


def _ranks(crew: Crew, facts: Facts) -> None:
    facts["ranks"] = crew.collect("describe the rank", hosts.describe_rank(crew))
    facts["network"] = crew.collect("reach the lead", hosts.describe_route(crew))
    results = crew.together("the all-reduce", lambda: benchmarks.run(crew.timeout), crew.timeout)
    for rank, result in zip(facts["ranks"], results):
        rank.update({key: result.get(key) for key in ("device", "device_name", "flops")})
    if results:
        facts["all_reduce"] = speed.summarise(facts["ranks"], results, crew.timeout)


def _disks(crew: Crew, settings: Settings, facts: Facts) -> None:
    paths = {disks.OUTPUT: settings.output_dir, **disks.caches(os.environ)}
    own = disks.worth_measuring(paths, crew.timeout) if crew.leads_node else None
    roles, token = crew.agree(
        "find the caches",
        own,
        lambda nodes: [[r for r in paths if any(r in n for n in nodes)], secrets.token_hex(8)],
    )
    facts["disks"] = []
    for number, role in enumerate(roles):
        if nodes := Probe(crew, paths[role], f"{token}{number}").run():
            facts["disks"].append(disks.summarise(role, nodes))
