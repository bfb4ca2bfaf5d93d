"""Decides whether a launch of a requeued batch script has nothing left to do. Runs on the lead."""

from __future__ import annotations

from pathlib import Path

from launch_safe.runs.history import History
from launch_safe.runs.identity import Invocation
from launch_safe.util import fs
from launch_safe.util.messages import listed, say


def is_finished(launch: Invocation, history: History, hosts: list[str]) -> bool:
    """Return whether an earlier attempt ran it to its end, and its saved models are still there."""
    result, plan = history.result, history.plan
    if not (history.finished and result and plan and launch.matches(history, "command", "env")):
        return False
    lacking = [path for path, size in result.files.items() if fs.size(Path(path)) != size]
    new_hosts = [host for host in hosts if host not in plan.hosts] if result.on_each_node else []
    lead_in = f"run {plan.run} finished in an earlier attempt"
    if lacking:
        say(f"{lead_in}, but {lacking[0]} is gone or has changed on {hosts[0]}. It runs again.")
    elif new_hosts:
        say(
            f"{lead_in}, but its model is on other disks than {listed(new_hosts)}'s. It runs again."
        )
    else:
        say(f"{lead_in}, and {next(iter(result.files))} is still there, so it is skipped")
    return not lacking and not new_hosts
