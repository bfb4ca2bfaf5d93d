"""Decides from what the launchers report how many ranks each starts, and on which GPUs.

Accelerate, DDP and DeepSpeed all take GPU number LOCAL_RANK. A task that is bound to its GPUs
sees only those, and that number is out of range. There are two ways out:

- Widen: show every task the node's GPUs, ordered so that LOCAL_RANK picks its own.
- Keep tasks apart: leave each its own list, and start LOCAL_RANK at 0 in each. This is the only
  way when a cgroup hides the other GPUs, and the right one when a task has GPUs to spare.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Placement, Plan, Request, Task, TaskAssignment
from launch_safe.util.messages import counted, listed

# The variables that choose which devices a process sees.
CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
OTHER_MAKES = {
    "xpu": "ZE_AFFINITY_MASK",
    "npu": "ASCEND_RT_VISIBLE_DEVICES",
    "mlu": "MLU_VISIBLE_DEVICES",
    "musa": "MUSA_VISIBLE_DEVICES",
    "sdaa": "SDAA_VISIBLE_DEVICES",
    "hpu": "HABANA_VISIBLE_MODULES",
    "neuron": "NEURON_RT_VISIBLE_CORES",
}
DEVICE_VARIABLES = (CUDA, HIP, ROCR, "GPU_DEVICE_ORDINAL", *OTHER_MAKES.values())

_SHARED = "Ranks that take GPU number LOCAL_RANK will fail."
_ByNode = Sequence[tuple[list[Task], list[int]]]  # each node's tasks, and their counts of ranks


def make_plan(placement: Placement, tasks: Sequence[Task], via_accelerate: bool = False) -> Plan:
    """Number the ranks in the order of `tasks`, so one rank per task keeps the task's number."""
    nodes = _number_nodes(tasks)
    counts, source, warnings = _count_ranks(tasks, nodes)
    if via_accelerate and len(set(counts)) > 1:
        raise LaunchError(
            f"--via accelerate needs the same number of ranks in every task, not {listed(counts)}. "
            "Pass a --num_processes that divides evenly."
        )
    members: dict[int, list[int]] = {}
    for index, node in enumerate(nodes):
        members.setdefault(node, []).append(index)
    by_node = [([tasks[i] for i in m], [counts[i] for i in m]) for m in members.values()]
    apart = via_accelerate or any(_must_stay_apart(*node) for node in by_node)
    apart = apart and len(members) < len(tasks)
    if apart:
        warnings.append(
            "tasks that share a node keep their own GPUs, so LOCAL_RANK starts at 0 in each. "
            "For the usual numbering, run one task per node."
        )
    if any(_may_be_hidden(peers) for peers, _ in by_node):
        warnings.append(
            "where a cgroup or a container hides the GPUs of the node's other tasks, NCCL can fail "
            "with 'invalid device ordinal'. Run one task per node or, from Slurm 23.11, give srun "
            "--gpu-bind=none or --gres-flags=allow-task-sharing."
        )

    first_ranks = [0, *itertools.accumulate(counts)]
    shares: dict[int, TaskAssignment] = {}
    for (node, indexes), (peers, peer_counts) in zip(members.items(), by_node):
        if note := _shared_gpus(peers, peer_counts):
            warnings += [] if any(_SHARED in each for each in warnings) else [note]
        picks = [[]] if note else _pick_gpus(peers, peer_counts, source)
        visible = _visible_lists(peers, picks, apart)
        for place, index in enumerate(indexes):
            shares[index] = TaskAssignment(
                host=tasks[index].host,
                node=node,
                leader=first_ranks[indexes[0]],
                first_rank=first_ranks[index],
                count=counts[index],
                first_local_rank=0 if apart else sum(peer_counts[:place]),
                local_world_size=counts[index] if apart else sum(peer_counts),
                group_rank=index if apart else node,
                gpus=picks[place],
                visible=visible[place],
            )
    ordered = [shares[index] for index in range(len(tasks))]
    if placement.scheduled:
        warnings += _contradictions(placement, tasks, ordered, len(members))
    warnings += _idle_gpus(by_node) + _single_cores(placement, by_node)
    return Plan(ordered, source, warnings, gpus=sum(_count_gpus(peers) for peers, _ in by_node))


def _number_nodes(tasks: Sequence[Task]) -> list[int]:
    """Number nodes in the order of their first tasks."""
    numbers: dict[str, int] = {}
    by_name = [numbers.setdefault(task.node, len(numbers)) for task in tasks]
    if _fits_local_tasks(tasks, by_name):
        return by_name
    # Containers can share a host name across nodes, or differ in it on one.
    by_block = [n - 1 for n in itertools.accumulate(int(t.local_task == 0) for t in tasks)]
    return by_block if _fits_local_tasks(tasks, by_block) else by_name


def _fits_local_tasks(tasks: Sequence[Task], nodes: Sequence[int]) -> bool:
    seen: Counter[int] = Counter()
    for task, node in zip(tasks, nodes):
        if task.local_task not in (None, seen[node]):
            return False
        seen[node] += 1
    return True


def _contradictions(
    placement: Placement, tasks: Sequence[Task], shares: Sequence[TaskAssignment], nodes: int
) -> list[str]:
    """Return one warning, with the first example of each setting that the scheduler overrules."""
    world_size = sum(share.count for share in shares)
    found: dict[str, str] = {}
    for index, (task, share) in enumerate(zip(tasks, shares)):
        request, merged = task.request, task.request.merged
        # A config file for one machine says nothing about the others.
        describes_job = request.flags.num_machines or request.machines > 1
        if describes_job and merged.num_machines not in (nodes, len(tasks)):
            found.setdefault("machines", f"{request.quote('num_machines')} (there are {nodes})")
        numbered = request.flags.machine_rank is not None or describes_job
        if numbered and merged.machine_rank not in (None, share.node, index):
            example = f"{request.quote('machine_rank')} on {task.host} (it is node {share.node})"
            found.setdefault("machine", example)
        # Scripts for one launcher per node export these as the node's number and count.
        allowed = {
            "RANK": (share.first_rank, index),
            "WORLD_SIZE": (world_size, len(tasks)),
            "LOCAL_RANK": (share.first_local_rank,),
        }
        for name, value in task.rank_variables.items():
            if value not in allowed[name]:
                found.setdefault(name, f"{name}={value} on {task.host} (it is {allowed[name][0]})")
    if not found:
        return []
    return [f"{placement.source} overrules {'; '.join(found.values())}. You can leave that out."]


def _shared_gpus(tasks: Sequence[Task], counts: Sequence[int]) -> str | None:
    """Warn of more ranks than GPUs where the launcher has no --cpu: its script may need none."""
    gpus, task = _count_gpus(tasks), tasks[0]
    if not (task.request.launcher and len(tasks) == 1 and 0 < gpus < counts[0]):
        return None
    return f"{task.host} has {counted(gpus, 'visible GPU')} for {counts[0]} ranks. {_SHARED}"


def _idle_gpus(by_node: _ByNode) -> list[str]:
    idle, slices = [], []
    for tasks, counts in by_node:
        gpus = _count_gpus(tasks)
        if gpus > sum(counts):
            idle.append(f"{gpus - sum(counts)} of {gpus} on {tasks[0].host}")
        slices += [f"{len(t.gpus.unusable)} on {t.host}" for t in tasks if t.gpus.unusable]
    warnings = []
    if idle:
        request = by_node[0][0][0].request
        fix = "Without a count of processes, a task that is alone on its node uses them all."
        if request.launcher:
            fix = f"{request.flag('num_processes')} sets the ranks of each task."
        warnings.append(f"GPUs are left idle, with no rank: {listed(idle)}. {fix}")
    if slices:
        warnings.append(
            f"MIG slices are left idle: {listed(slices)}. CUDA does not show them all to one "
            "process. Run one task per slice."
        )
    return warnings


def _single_cores(placement: Placement, by_node: _ByNode) -> list[str]:
    """Warn of tasks with one core: srun's default, and Open MPI's for one or two tasks."""
    squeezed, bound = [], []
    for tasks, counts in by_node:
        for task, count in zip(tasks, counts):
            if task.cores == 1 < task.machine_cores and count > 1:
                squeezed.append(f"{counted(count, 'rank')} on {task.host}")
            elif task.cores == 1 and placement.scheduled and sum(counts) < task.machine_cores:
                bound.append(task.host)
    fix = "Pass --bind-to none to mpirun, or --cpus-per-task to srun."
    if squeezed:
        return [f"ranks are squeezed onto one core: {listed(squeezed)}. {fix}"]
    if bound:
        hosts = listed(dict.fromkeys(bound))
        return [f"each rank on {hosts} is bound to one core, with its data loaders. {fix}"]
    return []


def _count_ranks(tasks: Sequence[Task], nodes: Sequence[int]) -> tuple[list[int], str, list[str]]:
    """Return each task's count, where it came from, and warnings."""
    tasks_on = Counter(nodes)
    sharing = [tasks_on[node] for node in nodes]
    natural = [(len(t.gpus.labels) if n == 1 else 0) or 1 for t, n in zip(tasks, sharing)]
    request = tasks[0].request
    if all(task.slots for task in tasks):
        source = "DeepSpeed's slots" if request.launcher else "the hostfile's slots"
        return [task.slots or 0 for task in tasks], source, []

    if request.counts_per_node and request.merged.num_processes:
        counts = [task.request.merged.num_processes or n for task, n in zip(tasks, natural)]
        return counts, f"{request.quote('num_processes')}, per node", []

    totals = [_total(task.request) for task in tasks]
    if any(totals):
        source = request.quote("num_processes")
        if set(totals) == {sum(natural)}:
            return natural, source, []
        unit = "node" if len(tasks_on) == len(tasks) else "task"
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
    """Return the count for the whole job, if one is given."""
    flags, config = request.flags, request.config
    if flags.num_processes:
        return flags.num_processes
    # A command that numbers its machines by hand already works under Accelerate, which takes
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


def _pool(task: Task) -> dict[str, str]:
    """Return the physical GPU of each label."""
    return dict(zip(task.gpus.labels, task.gpus.physical or task.gpus.labels))


def _count_gpus(tasks: Sequence[Task]) -> int:
    return len({gpu for task in tasks for gpu in _pool(task).values()})


def _pick_gpus(tasks: Sequence[Task], counts: Sequence[int], source: str) -> list[list[str]]:
    """Return each task's GPU labels, one per rank and none twice. `source` gave the counts."""
    gpus = _count_gpus(tasks)
    if not gpus:
        return [[] for _ in tasks]
    taken: set[str] = set()
    picks: dict[int, list[str]] = {}
    for index in sorted(range(len(tasks)), key=lambda i: len(tasks[i].gpus.labels)):
        task, pool = tasks[index], _pool(tasks[index])
        picks[index] = [label for label, gpu in pool.items() if gpu not in taken][: counts[index]]
        if len(picks[index]) < counts[index]:
            ranks = sum(counts)
            cause = (
                f"{task.host} has {counted(gpus, 'visible GPU')} for {ranks} ranks"
                if ranks > gpus
                else f"a task on {task.host} is bound to too few GPUs for its ranks"
            )
            flag = task.request.flag("num_processes")
            last = "or make more GPUs visible"
            if not task.request.launcher:
                last = "make more GPUs visible, or pass --cpu"
            raise LaunchError(
                f"{cause} (count from {source}). Ask for fewer with {flag} or fewer tasks, {last}."
            )
        taken.update(pool[label] for label in picks[index])
    return [picks[index] for index in range(len(tasks))]


def _may_be_hidden(tasks: Sequence[Task]) -> bool:
    """Return whether a task may be unable to open a GPU of another task on its node.

    Numbers show that: one number then stands for different GPUs. UUIDs do not, and CUDA drops a
    list from the first entry that it cannot open, so lists of UUIDs are never widened.
    """
    pairs = {pair for task in tasks for pair in _pool(task).items()}
    labels = {label for label, _ in pairs}
    if all(label.isdecimal() for label in labels):
        return len(pairs) > len(labels)
    return any(set(task.gpus.labels) != labels for task in tasks)


def _must_stay_apart(tasks: Sequence[Task], counts: Sequence[int]) -> bool:
    gpus = _count_gpus(tasks)
    disjoint = gpus == sum(len(task.gpus.labels) for task in tasks)
    return len(tasks) > 1 and (_may_be_hidden(tasks) or (disjoint and gpus > sum(counts)))


def _visible_lists(
    tasks: Sequence[Task], picks: Sequence[list[str]], apart: bool
) -> list[list[str] | None]:
    """Return each task's new list of visible GPUs, or None where its own is right."""
    in_order = [label for picked in picks for label in picked]
    labels = [label for task in tasks for label in task.gpus.labels]
    result: list[list[str] | None] = []
    for task, picked in zip(tasks, picks):
        own = list(task.gpus.labels)
        visible = list(dict.fromkeys(picked + own if apart else in_order + labels))
        result.append(None if visible == own else visible)
    return result
