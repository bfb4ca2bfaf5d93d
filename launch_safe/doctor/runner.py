"""Takes the measurements on all ranks, in order. Rank 0 judges them and prints the report."""

import os
import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import TextIO

from launch_safe.distributed.group import BarrierTimeout, Group, StoreGroup
from launch_safe.distributed.job import PeerFailed, current_job
from launch_safe.doctor import benchmarks, disks, drill, hosts, isolate, libraries, result_file
from launch_safe.doctor.findings import PROBLEM, Finding, has_problem
from launch_safe.doctor.report import judge, render
from launch_safe.protocol import codec
from launch_safe.protocol import doctor as keys
from launch_safe.protocol.doctor import Report, ResultLine, Role, Settings
from launch_safe.util.messages import say

_EXIT_PROBLEM = 1


def run(argument: str, stdout: TextIO) -> int:
    """Run the doctor, and return the rank's exit code. Called on every rank."""
    settings, job = codec.loads(Settings, argument), current_job()
    if job and job.root.has(keys.REPORTED):  # The drill's restart, after a problem.
        return _EXIT_PROBLEM
    group = StoreGroup(job, "doctor") if job else Group()
    isolate.limit_steps(group, settings.timeout)
    report, lost_rank = Report(), []
    try:
        for latest in _measure(group, settings):
            report = latest
    except (BarrierTimeout, PeerFailed) as error:
        if group.rank:
            if isinstance(error, BarrierTimeout):
                say(f"error: {error}")
            return _EXIT_PROBLEM
        fix = "Look there for a stopped or killed process, a stuck file system or a lack of memory."
        lost_rank = [Finding(PROBLEM, "ranks", str(error), fix)]

    code = 0
    if group.rank == 0:
        findings = lost_rank + judge(report, settings)
        print(render(report, findings, settings.json), file=stdout, flush=True)
        code = _EXIT_PROBLEM if has_problem(findings) else 0
        result_file.append(ResultLine(code))
        if job:
            job.root.set(keys.REPORTED)
    if lost_rank:  # A rank that hangs is ended only if the launcher sees the job fail.
        return code
    code = group.agree(keys.EXIT_CODE, None, lambda _: code)
    return 0 if result_file.append(ResultLine(code)) else code


def _measure(group: Group, settings: Settings) -> Iterator[Report]:
    """Yield the report each time that it grows, so that it outlasts the loss of a rank.

    Only rank 0's has the measurements.
    """
    job, report = group.job, Report()
    if job and drill.has_killed(group):
        yield (report := job.root.fetch(keys.REPORT) if group.rank == 0 else report)
    else:
        for report in _check(group, settings):
            yield report
        if not settings.drill:
            return
        if job and group.rank == 0:
            job.root.set(keys.REPORT, report)
        if group.agree(keys.HAS_PROBLEM, None, lambda _: has_problem(judge(report, settings))):
            return
    yield replace(report, drill=drill.run(group, settings))


def _check(group: Group, settings: Settings) -> Iterator[Report]:
    timeout = settings.timeout
    found = isolate.gather(group, keys.LIBRARIES, libraries.describe_installation())
    yield (report := Report(versions=libraries.variants(found), faults=libraries.faults(found)))

    own = hosts.describe_rank(group)
    ranks = isolate.gather(group, keys.RANKS, own)
    yield (report := replace(report, ranks=ranks))
    routes = isolate.gather(group, keys.ROUTES, hosts.describe_route(group))
    yield (report := replace(report, network=routes))

    results = isolate.run_on_all(group, "the all-reduce", benchmarks.run(own, timeout), timeout)
    ranks = [result.rank or rank for rank, result in zip(ranks, results)]
    all_reduce = hosts.summarise(ranks, results, timeout) if results else None
    yield (report := replace(report, ranks=ranks, all_reduce=all_reduce))

    def choose(wanted: dict[int, list[Role]]) -> tuple[list[Role], str]:
        return [r for r in Role if any(r in each for each in wanted.values())], secrets.token_hex(8)

    paths = {Role.OUTPUT: settings.output_dir, **disks.caches(os.environ)}
    own_roles = disks.worth_measuring(paths, timeout) if group.leads_node else None
    roles, token = group.agree(keys.FOLDERS, own_roles, choose)
    yield (report := replace(report, disks=[]))
    for number, role in enumerate(roles):
        if nodes := disks.Probe(group, paths[role], f"{token}{number}", timeout).run():
            measured = [*(report.disks or ()), disks.summarise(role, nodes)]
            yield (report := replace(report, disks=measured))
