"""Where each node's copy of a folder is, and which rank writes it.

A site is one real folder: a storage group's, or one host's if the script wants one per host.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import storage
from launch_safe.coordination.team import PerNode, Team
from launch_safe.messages import counted
from launch_safe.paths import absolute


@dataclass(frozen=True)
class Place:
    folder: Path  # spelled as the script spelled it, unless it is another rank's
    site: int  # its number is that of its first node
    sites: int
    writes: bool  # this rank is the site's writer
    of_node: tuple[int, ...] = ()  # every node's site; on rank 0 alone
    # False if measuring could not tell which nodes share the folder. They then count as one site,
    # but may not see each other's files, so a save there must be left to upstream.
    known: bool = True


def agree(
    team: Team, folder: str | os.PathLike[str], per_host: bool = False, quiet: bool = False
) -> Place:
    """All ranks call it. `per_host`: nodes that name different folders mean to."""
    own = absolute(folder)
    of_node: list[int] = []

    def decide(given: dict[int, Any]) -> PerNode:
        paths = {team.node_of(rank): given[rank] for rank in sorted(given, reverse=True)}
        groups = storage.ask(team.job, paths[0]) if team.job else None
        known = bool(groups) or not (team.job and storage.is_unknown(team.job, paths[0]))
        group_of = groups.of_node if groups else dict.fromkeys(range(team.nodes), 0)
        firsts: dict[tuple[int, str], int] = {}
        for node, group in group_of.items():
            of_node.append(firsts.setdefault((group, paths[node] if per_host else ""), node))
        moved = [r for r, path in given.items() if path != paths[of_node[team.node_of(r)]]]
        if moved and not quiet:
            used = paths[of_node[team.node_of(min(moved))]]
            team.say_once(
                f"warning: {counted(len(moved), 'rank')} named another output folder, such as "
                f"{given[min(moved)]}. Checkpoints go to {used}.",
                topic="folders differ",
            )
        elif not per_host and not quiet and len(set(paths.values())) > 1:
            team.say_once(
                f"warning: the nodes name different output folders, such as {paths[0]} and "
                f"{next(path for path in paths.values() if path != paths[0])}. Each disk keeps "
                "its checkpoints in its own.",
                topic="folders differ",
            )
        return PerNode({n: [paths[s], s, len(firsts), known] for n, s in enumerate(of_node)})

    path, site, sites, known = team.exchange("choose the folder", own, decide)
    writes = team.leads_node and site == team.node
    return Place(Path(folder if path == own else path), site, sites, writes, tuple(of_node), known)
