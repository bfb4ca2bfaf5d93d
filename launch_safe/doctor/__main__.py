"""One rank of the doctor's job."""

from __future__ import annotations

import json
import os
import signal
import sys
from typing import NoReturn

# `-m` puts the working folder first, where a script's `queue.py` would hide the standard one.
if sys.path[0] == os.getcwd():
    sys.path.append(sys.path.pop(0))


def _terminated(number: int, _: object) -> NoReturn:
    sys.exit(128 + number)  # The probes remove their files on the way out.


def _visit() -> int:
    from launch_safe.distributed.group import BarrierTimeout
    from launch_safe.distributed.job import PeerFailed
    from launch_safe.doctor import checks, report, result_file
    from launch_safe.doctor.crew import Crew
    from launch_safe.doctor.findings import PROBLEM, Facts, Finding, Settings, has_problem
    from launch_safe.util.messages import say

    settings = Settings(**json.loads(sys.argv[1]))
    crew = Crew(settings.timeout)
    if crew.memory and crew.memory.has("reported"):  # The drill's restart, after a problem.
        return report.EXIT_PROBLEM
    facts: Facts = {}
    silence = []
    try:
        checks.measure(crew, settings, facts)
    except (BarrierTimeout, PeerFailed) as error:
        if crew.rank:
            if isinstance(error, BarrierTimeout):
                say(f"error: {error}")
            return report.EXIT_PROBLEM
        fix = "Look there for a stopped or killed process, a stuck disk or a lack of memory."
        silence = [Finding(PROBLEM, "ranks", str(error), fix)]

    code = 0
    if crew.rank == 0:
        findings = silence + report.judge(facts, settings)
        print(report.render(facts, findings, settings.json), file=_stdout, flush=True)
        code = report.EXIT_PROBLEM if has_problem(findings) else 0
        result_file.leave(code=code)
        if crew.memory:
            crew.memory.set("reported")
    if silence:  # A silent rank ends only if the launcher sees the job fail.
        return code
    code = crew.agree("report", None, lambda _: code)
    return 0 if result_file.leave(code=code) else code


# Libraries print to stdout, which must hold the report alone.
with os.fdopen(os.dup(1), "w", errors="backslashreplace") as _stdout:
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, _terminated)
    sys.exit(_visit())
