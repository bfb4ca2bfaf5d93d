"""What this process can learn about the machine that it runs on."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence

import psutil

from launch_safe.cluster import mpi
from launch_safe.protocol.plan import Gpus
from launch_safe.topology.devices import CUDA, HIP, OTHER_MAKES, ROCR

_SHELLS = frozenset("bash sh zsh csh tcsh ksh fish dash".split())
_STARTERS = frozenset("srun ssh pdsh mpirun mpiexec orterun prterun clush".split())


def devices() -> tuple[tuple[str, ...], int]:
    """The variables that choose this machine's devices, and how many torch can use."""
    import torch

    for kind, variable in OTHER_MAKES.items():
        module = getattr(torch, kind, None)
        if module and module.is_available():
            return (variable,), module.device_count()
    # Counting does not create a CUDA context.
    return ((ROCR, HIP, CUDA) if torch.version.hip else (CUDA,)), torch.cuda.device_count()


def gpu_uuids() -> list[str]:
    """The NVIDIA GPUs that this process may open, in NVML's order. Creates no CUDA context."""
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
    env: Mapping[str, str],
    names: tuple[str, ...],
    usable: int,
    gpu_ids: object,
    uuids: Sequence[str] = (),
) -> Gpus:
    """torch's count decides. GPUs that torch cannot use count only if Slurm granted them."""
    granted = _split(env.get("SLURM_STEP_GPUS") or env.get("SLURM_JOB_GPUS", ""))
    if not usable and not granted:
        return Gpus()
    if gpu_ids not in (None, "all"):
        labels = _split(str(gpu_ids))
        return Gpus(labels, _physical(env, labels, granted, uuids))
    lists = [_split(env[name]) for name in (*names, ROCR) if name in env]
    if ROCR in names and ROCR in env and len(lists) > 2:
        # ROCm's second list holds places in its first.
        first, places = lists[:2]
        lists.insert(
            0, tuple(first[int(p)] for p in places if p.isdecimal() and int(p) < len(first))
        )
    if usable:
        numbered = tuple(map(str, range(usable)))
        labels = next((given[:usable] for given in lists if len(given) >= usable), numbered)
    else:
        labels = tuple(
            label for label in next(iter(lists), ()) if label not in ("-1", "NoDevFiles")
        )
    listed = _split(env.get(CUDA, ""))
    slices = tuple(label for label in listed if label.startswith("MIG-") and label not in labels)
    return Gpus(labels, _physical(env, labels, granted, uuids), slices)


def _physical(
    env: Mapping[str, str], labels: tuple[str, ...], granted: tuple[str, ...], uuids: Sequence[str]
) -> tuple[str, ...]:
    """Names that tell apart the GPUs which a cgroup or a container shows to each task as GPU 0."""
    if all(label.isdecimal() and int(label) < len(uuids) for label in labels):
        return tuple(uuids[int(label)] for label in labels)
    if labels != tuple(map(str, range(len(granted)))):
        return ()
    # With ConstrainDevices, SLURM_STEP_GPUS names the step's first GPUs in every task.
    is_bound = env.get("SLURM_GPUS_ON_NODE") != str(len(granted))
    if is_bound and "SLURM_PROCID" in env and (len(labels) == 1 or "SLURM_GPUS_PER_TASK" in env):
        return tuple(f"GPU {label} of task {env['SLURM_PROCID']}" for label in labels)
    return granted


def show_gpus(env: Mapping[str, str], names: tuple[str, ...], labels: list[str]) -> dict[str, str]:
    """The variables that make exactly these GPUs visible, in this order."""
    present = [name for name in names if name in env] or [names[-1]]
    chosen = dict.fromkeys(present, ",".join(labels))
    if ROCR in present:  # ROCm applies its other lists to what this one leaves.
        chosen.update(dict.fromkeys(present[1:], ",".join(map(str, range(len(labels))))))
    elif ROCR in env and env[ROCR] == env.get(CUDA):  # Slurm sets both, for any make of GPU.
        chosen[ROCR] = chosen[present[0]]
    return chosen


def cores() -> int:
    """How many cores this process may use. Two threads of one core count once."""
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


def _ancestors() -> Iterator[tuple[psutil.Process, list[str]]]:
    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            yield parent, parent.cmdline()


def scheduler_environment(env: Mapping[str, str]) -> dict[str, str]:
    """`env`, corrected by what only the parent processes can tell."""
    result = dict(env)
    if "PMI_RANK" in env:
        for _, argv in _ancestors():
            if "--control-port" in argv[:-1]:
                result[mpi.CONTROL_PORT] = argv[argv.index("--control-port") + 1]
                break
    # A batch script inherits the step variables of the task that submitted it.
    in_batch_script = any(
        word.endswith("/slurm_script") for _, argv in _ancestors() for word in argv[:3]
    )
    if in_batch_script or _typed_into_step_shell(env):
        result.pop("SLURM_PROCID", None)
    return result


def _typed_into_step_shell(env: Mapping[str, str]) -> bool:
    """`srun --pty bash` makes a step in which only the first task will ever run a command."""
    if "SLURM_PTY_PORT" not in env:
        return False
    for process, argv in _ancestors():
        if str(process.pid) == env.get("SLURM_TASK_PID") and argv:
            is_shell = os.path.basename(argv[0]).lstrip("-") in _SHELLS
            return is_shell and all(word.startswith("-") for word in argv[1:])
    return False


def shell_starts_peers(job: str) -> bool:
    """Whether the batch script is running something that could start the other machines."""
    top = psutil.Process()
    with contextlib.suppress(psutil.Error):
        for parent, _ in _ancestors():
            if parent.environ().get("SLURM_JOB_ID") != job:
                break
            top = parent
    ours = {parent.pid for parent, _ in _ancestors()}
    for process in top.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.pid not in ours and process.name() in _STARTERS:
                return True
    return False
