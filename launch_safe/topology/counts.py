"""How many ranks each task starts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from launch_safe.messages import LaunchError, counted, listed
from launch_safe.topology.records import Request, Task


def count_ranks(tasks: Sequence[Task], nodes: Sequence[int]) -> tuple[list[int], str, list[str]]:
    """Each task's count, where it came from, and warnings."""
    crowd = Counter(nodes)
    sharing = [crowd[node] for node in nodes]
    natural = [(len(t.gpus.labels) if n == 1 else 0) or 1 for t, n in zip(tasks, sharing)]
    request = tasks[0].request
    if all(task.slots for task in tasks):
        return [task.slots or 0 for task in tasks], "the hostfile's slots", []

    if request.counts_per_node and request.merged.num_processes:
        counts = [task.request.merged.num_processes or n for task, n in zip(tasks, natural)]
        return counts, f"{request.quote('num_processes')}, per node", []

    totals = [_total(task.request) for task in tasks]
    if any(totals):
        source = request.quote("num_processes")
        if set(totals) == {sum(natural)}:
            return natural, source, []
        unit = "node" if len(crowd) == len(tasks) else "task"
        counts = [
            _divide(task.request, total, len(tasks), unit) if total else default
            for task, total, default in zip(tasks, totals, natural)
        ]
        if len(set(totals)) == 1:
            return counts, source, []
        differ = listed(f"{total or 'none'} on {task.host}" for task, total in zip(tasks, totals))
        warning = f"--num_processes differs ({differ}). Each starts its share of its own count."
        return counts, "each task's --num_processes", [warning]

    if not request.config.num_processes:
        per_gpu = any(task.gpus.labels and n == 1 for task, n in zip(tasks, sharing))
        return natural, "one per GPU" if per_gpu else "one per task", []

    counts = []
    warnings: list[str] = []
    for task, peers, default in zip(tasks, sharing, natural):
        config = task.request.config
        total = config.num_processes or peers * default
        per_node = _divide(task.request, total, config.num_machines or 1, "machine")
        counts.append(default if per_node % peers else per_node // peers)
        if per_node % peers and not warnings:
            warnings.append(
                f"the config file asks for {counted(per_node, 'rank')} a node, but the scheduler "
                f"put {peers} tasks on {task.host}. Following the scheduler: one rank per task."
            )
    return counts, f"{request.quote('num_processes')}, per node", warnings


def _total(request: Request) -> int | None:
    """The count for the whole job, if one is given."""
    flags, config = request.flags, request.config
    if flags.num_processes:
        return flags.num_processes
    # A command that wires its machines by hand already works under Accelerate, which takes
    # the config file's count for the whole job.
    by_hand = flags.machine_rank is not None or request.by_arrival
    if by_hand and flags.num_machines and config.num_processes:
        return None if config.num_processes % flags.num_machines else config.num_processes
    return None


def _divide(request: Request, total: int, parts: int, unit: str) -> int:
    if total % parts == 0:
        return total // parts
    below = total - total % parts
    choices = f"{below} or {below + parts}" if below else str(parts)
    raise LaunchError(
        f"{request.quote('num_processes')} does not divide over {counted(parts, unit)}. "
        f"It counts ranks in the whole job: use {choices}, or leave it out."
    )
