"""Prints the plan, for people or as JSON."""

import json
import shlex

from launch_safe.launcher.worker_spec import WorkerSpecs
from launch_safe.protocol.plan import Placement, Plan, TaskAssignment
from launch_safe.util.messages import counted, listed, say, warn

JSON_VERSION = 1


def announce(placement: Placement, plan: Plan, specs: WorkerSpecs) -> None:
    """Print the plan and its warnings. Called on the lead."""
    command = specs.command
    if command.options.dry_run and command.options.json:
        print(json.dumps(_as_json(placement, plan, specs)), flush=True)
    elif command.options.dry_run:
        argv = shlex.join(specs.argv(0))
        print(f"{_as_text(placement, plan, specs)}\ncommand: {argv}", flush=True)
    elif not command.args.quiet:
        say(_as_text(placement, plan, specs))
    for warning in plan.warnings:
        warn(warning)


def _node(tasks: list[TaskAssignment]) -> str:
    ranks = [rank for task in tasks for rank in task.ranks]
    run = len(ranks) > 1 and ranks[-1] - ranks[0] == len(ranks) - 1
    text = f"{ranks[0]}-{ranks[-1]}" if run else ",".join(map(str, ranks))
    gpus = ",".join(gpu for task in tasks for gpu in task.gpus)
    return f"{tasks[0].host} [{text}{f' on GPU {gpus}' if gpus else ''}]"


def _as_text(placement: Placement, plan: Plan, specs: WorkerSpecs) -> str:
    local, options = specs.local, specs.command.options
    nodes: list[list[TaskAssignment]] = [[] for _ in range(plan.nodes)]
    for task in plan.shares:
        nodes[task.node].append(task)
    lines = [
        f"{counted(plan.world_size, 'rank')} on {counted(plan.nodes, 'node')}: "
        + listed(map(_node, nodes)),
        f"nodes from {placement.source}; count from {plan.count_source}",
    ]
    if local.port:
        pinned = f"; setting {' and '.join(local.pinned)} if unset" if local.pinned else ""
        lines[1] += f"; store at {local.address} port {local.port}{pinned}"
    off = f" but {', '.join(options.no_guard)}" if options.no_guard else ""
    lines.append(f"guards: {f'all{off}' if options.guards else 'none'}")
    return "\n".join(lines)


def _as_json(placement: Placement, plan: Plan, specs: WorkerSpecs) -> dict[str, object]:
    return {
        "version": JSON_VERSION,
        "action": "run",
        "command": specs.argv(0),
        "world_size": plan.world_size,
        "num_nodes": plan.nodes,
        "sources": {"nodes": placement.source, "count": plan.count_source},
        "address": specs.local.address if specs.local.port else None,
        "port": specs.local.port or None,
        "ranks": [
            {
                "rank": rank,
                "local_rank": task.first_local_rank + offset,
                "node": task.node,
                "host": task.host,
                "gpu": task.gpus[offset] if task.gpus else None,
            }
            for task in plan.shares
            for offset, rank in enumerate(task.ranks)
        ],
        "guards": specs.command.options.guards,
        "warnings": plan.warnings,
    }
