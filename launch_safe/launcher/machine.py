"""Finds this machine's devices and cores, and the processes around this one."""

import contextlib
import os
import warnings
from collections.abc import Sequence

import psutil

from launch_safe import cluster
from launch_safe.protocol.plan import Environment, Gpus
from launch_safe.topology.planner import CUDA, HIP, OTHER_MAKES, ROCR

_STARTERS = frozenset("srun ssh pdsh mpirun mpiexec orterun prterun clush".split())


def devices() -> tuple[tuple[str, ...], int]:
    """Return the variables that choose this machine's devices, and how many torch can use."""
    import torch

    for kind, variable in OTHER_MAKES.items():
        module = getattr(torch, kind, None)
        if module and module.is_available():
            return (variable,), module.device_count()
    # Counting does not create a CUDA context.
    return ((ROCR, HIP, CUDA) if torch.version.hip else (CUDA,)), torch.cuda.device_count()


def gpu_uuids() -> list[str]:
    """List the NVIDIA GPUs that this process may open, in NVML's order, with no CUDA context."""
    import torch

    if not torch.version.cuda:
        return []
    with contextlib.suppress(OSError, AttributeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.cuda._raw_device_uuid_nvml() or []
    return []


def _split(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


def visible_gpus(
    env: Environment, names: tuple[str, ...], usable: int, ids: object, uuids: Sequence[str] = ()
) -> Gpus:
    """List this task's GPUs. Those that torch cannot use count only if the scheduler gave them."""
    if not usable and not cluster.scheduler(env).granted_gpus(or_job=True):
        return Gpus()
    if ids not in (None, "all"):
        labels = _split(str(ids))
        return Gpus(labels, _physical(env, labels, uuids))
    lists = [_split(env[name]) for name in (*names, ROCR) if name in env]
    if ROCR in names and ROCR in env and len(lists) > 2:
        # ROCm's second list holds places in its first.
        first, places = lists[:2]
        valid = (int(place) for place in places if place.isdecimal() and int(place) < len(first))
        lists.insert(0, tuple(first[place] for place in valid))
    if usable:
        numbered = tuple(map(str, range(usable)))
        labels = next((given[:usable] for given in lists if len(given) >= usable), numbered)
    else:
        labels = tuple(each for each in next(iter(lists), ()) if each not in ("-1", "NoDevFiles"))
    listed = _split(env.get(CUDA, ""))
    slices = tuple(label for label in listed if label.startswith("MIG-") and label not in labels)
    return Gpus(labels, _physical(env, labels, uuids), slices)


def _physical(env: Environment, labels: tuple[str, ...], uuids: Sequence[str]) -> tuple[str, ...]:
    """Tell apart the GPUs that a cgroup or a container shows to each task as GPU 0."""
    if all(label.isdecimal() and int(label) < len(uuids) for label in labels):
        return tuple(uuids[int(label)] for label in labels)
    return cluster.scheduler(env).physical_gpus(labels)


def show_gpus(env: Environment, names: tuple[str, ...], labels: list[str]) -> dict[str, str]:
    """Return the variables that make exactly these GPUs visible, in this order."""
    present = [name for name in names if name in env] or [names[-1]]
    chosen = dict.fromkeys(present, ",".join(labels))
    if ROCR in present:  # ROCm applies its other lists to what this one leaves.
        chosen.update(dict.fromkeys(present[1:], ",".join(map(str, range(len(labels))))))
    elif ROCR in env and env[ROCR] == env.get(CUDA):  # A scheduler sets both, for any make.
        chosen[ROCR] = chosen[present[0]]
    return chosen


def cores() -> int:
    """Return how many cores this process may use. Two threads of one core count once."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    found = set()
    for cpu in os.sched_getaffinity(0):
        try:
            with open(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") as file:
                found.add(file.read())
        except OSError:
            found.add(str(cpu))
    return len(found)


def machine_cores() -> int:
    return psutil.cpu_count(logical=False) or 1


def ancestors() -> dict[int, list[str]]:
    """Return the command line of each, by pid, the parent first."""
    found = {}
    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            found[parent.pid] = parent.cmdline()
    return found


def shell_starts_peers(job: str) -> bool:
    """Return whether the batch script is running something that could start the other machines."""
    top, ours = psutil.Process(), ancestors()
    with contextlib.suppress(psutil.Error):
        for parent in map(psutil.Process, ours):
            if cluster.scheduler(parent.environ()).job_id() != job:
                break
            top = parent
    for process in top.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.pid not in ours and process.name() in _STARTERS:
                return True
    return False
