"""Formats the plan, for people and as JSON."""

from __future__ import annotations

from launch_safe.launcher.command import Options
from launch_safe.protocol.plan import Placement, Plan, TaskAssignment
from launch_safe.protocol.rendezvous import LocalPlan
from launch_safe.util.messages import counted, listed

JSON_VERSION = 1


def _by_node(plan: Plan) -> list[list[TaskAssignment]]:
    nodes: list[list[TaskAssignment]] = [[] for _ in range(plan.nodes)]
    for task in plan.shares:
        nodes[task.node].append(task)
    return nodes


def _node(tasks: list[TaskAssignment]) -> str:
    ranks = [rank for task in tasks for rank in task.ranks]
    run = len(ranks) > 1 and ranks[-1] - ranks[0] == len(ranks) - 1
    text = f"{ranks[0]}-{ranks[-1]}" if run else ",".join(map(str, ranks))
    gpus = ",".join(gpu for task in tasks for gpu in task.gpus)
    return f"{tasks[0].host} [{text}{f' on GPU {gpus}' if gpus else ''}]"


def as_text(placement: Placement, plan: Plan, local: LocalPlan, options: Options) -> str:
    lines = [
        f"{counted(plan.world_size, 'rank')} on {counted(plan.nodes, 'node')}: "
        + listed(map(_node, _by_node(plan))),
        f"nodes from {placement.source}; count from {plan.count_source}",
    ]
    if local.port:
        pinned = f"; setting {' and '.join(local.pinned)} if unset" if local.pinned else ""
        lines[1] += f"; store at {local.address} port {local.port}{pinned}"
    off = f" but {', '.join(options.no_guard)}" if options.no_guard else ""
    lines.append(f"guards: {f'all{off}' if options.guards else 'none'}")
    return "\n".join(lines)


def as_json(
    placement: Placement, plan: Plan, local: LocalPlan, options: Options, command: list[str]
) -> dict[str, object]:
    return {
        "version": JSON_VERSION,
        "action": "run",
        "command": command,
        "world_size": plan.world_size,
        "num_nodes": plan.nodes,
        "sources": {"nodes": placement.source, "count": plan.count_source},
        "address": local.address if local.port else None,
        "port": local.port or None,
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
        "guards": options.guards,
        "warnings": plan.warnings,
    }
