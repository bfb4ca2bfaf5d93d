"""The plan, for people and as JSON."""

from __future__ import annotations

from typing import Any

from launch_safe.launcher.command import Options
from launch_safe.launcher.rendezvous.params import LocalPlan
from launch_safe.protocol.plan import Placement, Plan, TaskAssignment
from launch_safe.util.messages import counted, listed

JSON_VERSION = 1


def _by_node(plan: Plan) -> list[list[TaskAssignment]]:
    nodes: list[list[TaskAssignment]] = [[] for _ in range(plan.nodes)]
    for share in plan.shares:
        nodes[share.node].append(share)
    return nodes


def _node(shares: list[TaskAssignment]) -> str:
    ranks = [rank for share in shares for rank in share.ranks]
    run = len(ranks) > 1 and ranks[-1] - ranks[0] == len(ranks) - 1
    text = f"{ranks[0]}-{ranks[-1]}" if run else ",".join(map(str, ranks))
    gpus = ",".join(gpu for share in shares for gpu in share.gpus)
    return f"{shares[0].host} [{text}{f' on GPU {gpus}' if gpus else ''}]"


def as_text(placement: Placement, plan: Plan, part: LocalPlan, options: Options) -> str:
    lines = [
        f"{counted(plan.world_size, 'rank')} on {counted(plan.nodes, 'node')}: "
        + listed(map(_node, _by_node(plan))),
        f"nodes from {placement.source}; count from {plan.count_source}",
    ]
    if part.port:
        pinned = f"; setting {' and '.join(part.pinned)} if unset" if part.pinned else ""
        lines[1] += f"; store at {part.address} port {part.port}{pinned}"
    off = f" but {', '.join(options.no_guard)}" if options.no_guard else ""
    lines.append(f"guards: {f'all{off}' if options.guards else 'none'}")
    return "\n".join(lines)


def as_json(
    placement: Placement, plan: Plan, part: LocalPlan, options: Options, command: list[str]
) -> dict[str, Any]:
    return {
        "version": JSON_VERSION,
        "action": "run",
        "command": command,
        "world_size": plan.world_size,
        "num_nodes": plan.nodes,
        "sources": {"nodes": placement.source, "count": plan.count_source},
        "address": part.address if part.port else None,
        "port": part.port or None,
        "ranks": [
            {
                "rank": rank,
                "local_rank": share.first_local_rank + offset,
                "node": share.node,
                "host": share.host,
                "gpu": share.gpus[offset] if share.gpus else None,
            }
            for share in plan.shares
            for offset, rank in enumerate(share.ranks)
        ],
        "guards": options.guards,
        "warnings": plan.warnings,
    }
