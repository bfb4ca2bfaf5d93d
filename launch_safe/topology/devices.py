"""Chooses a GPU for each rank of one node.

Accelerate, DDP and DeepSpeed all take GPU number LOCAL_RANK. A task that is bound to its GPUs
sees only those, and that number is out of range. There are two ways out:

- Widen: show every task the node's GPUs, ordered so that LOCAL_RANK picks its own.
- Keep tasks apart: leave each its own list, and start LOCAL_RANK at 0 in each. This is the only
  way when a cgroup hides the other GPUs, and the right one when a task has GPUs to spare.
"""

from __future__ import annotations

from collections.abc import Sequence

from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Task
from launch_safe.util.messages import counted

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


def _pool(task: Task) -> dict[str, str]:
    """Return the physical GPU of each label."""
    return dict(zip(task.gpus.labels, task.gpus.physical or task.gpus.labels))


def count_gpus(tasks: Sequence[Task]) -> int:
    return len({gpu for task in tasks for gpu in _pool(task).values()})


def pick(tasks: Sequence[Task], counts: Sequence[int], source: str) -> list[list[str]]:
    """Return each task's GPU labels, one per rank and none twice. `source` gave the counts."""
    gpus = count_gpus(tasks)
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
            raise LaunchError(
                f"{cause} (count from {source}). Ask for fewer with --num_processes or fewer "
                "tasks, make more GPUs visible, or pass --cpu."
            )
        taken.update(pool[label] for label in picks[index])
    return [picks[index] for index in range(len(tasks))]


def may_be_hidden(tasks: Sequence[Task]) -> bool:
    """Return whether a task may be unable to open a GPU of another task on its node.

    Numbers show that: one number then stands for different GPUs. UUIDs do not, and CUDA drops a
    list from the first entry that it cannot open, so lists of UUIDs are never widened.
    """
    pairs = {pair for task in tasks for pair in _pool(task).items()}
    labels = {label for label, _ in pairs}
    if all(label.isdecimal() for label in labels):
        return len(pairs) > len(labels)
    return any(set(task.gpus.labels) != labels for task in tasks)


def must_stay_apart(tasks: Sequence[Task], counts: Sequence[int]) -> bool:
    gpus = count_gpus(tasks)
    disjoint = gpus == sum(len(task.gpus.labels) for task in tasks)
    return len(tasks) > 1 and (may_be_hidden(tasks) or (disjoint and gpus > sum(counts)))


def views(tasks: Sequence[Task], picks: Sequence[list[str]], apart: bool) -> list[list[str] | None]:
    """Return each task's new list of visible GPUs, or None where its own is right."""
    in_order = [label for picked in picks for label in picked]
    labels = [label for task in tasks for label in task.gpus.labels]
    result: list[list[str] | None] = []
    for task, picked in zip(tasks, picks):
        own = list(task.gpus.labels)
        view = list(dict.fromkeys(picked + own if apart else in_order + labels))
        result.append(None if view == own else view)
    return result
