"""srun's flags: the user's, and what a correct job needs besides.

Reads srun's and sbatch's flags as they do: `-N2`, `-vN 2`, `--nodes 2`, `--nod=2`, and `:`.

No command stands among these words, so a flag that is not listed here, such as a plugin's, takes
the next word unless that is a flag too.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from launch_safe.cluster.slurm import scontrol
from launch_safe.protocol import variables
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.topology.hosts import expand_hostlist

TASK_COUNTS = (
    *("ntasks", "tasks-per-node", "gpus-per-task"),
    *(f"ntasks-per-{unit}" for unit in ("node", "core", "socket", "gpu")),
)
# The allocation exports these, and srun reads them as if they were flags.
_TASK_VARIABLES = ("SLURM_NPROCS", *(f"SLURM_{n.upper().replace('-', '_')}" for n in TASK_COUNTS))
_PLACES = {"het-group", "nodes", "nodelist", "nodefile", *TASK_COUNTS}
# Launcher flags with which a task relies on seeing only its own GPU. argparse takes abbreviations.
_NEEDS_BINDING = re.compile(r"--num[-_][pm]\w*[= ]1\b|--gpu[-_]i")


def step_flags(
    components: Sequence[Sequence[SlurmFlag]], env: Mapping[str, str], launcher: Sequence[str] = ()
) -> list[str]:
    """`launcher`: the words after the `--`."""
    groups = _number(env.get("SLURM_HET_SIZE")) or 0
    if groups and len(components) == 1 and not _PLACES & set(values_of(components[0])):
        components = [components[0]] * groups  # srun alone would use only the first.
    words = []
    for index, given in enumerate(components):
        said = values_of(given)
        shape = _of_group(env, said.get("het-group", str(index))) if groups else env
        if "jobid" in said and said["jobid"] != env.get("SLURM_JOB_ID"):
            shape = {name: env[name] for name in ("PATH", "SLURM_CONF") if name in env}
        added = _tasks(said, shape) + _cpus(said, shape)
        if launcher and not _NEEDS_BINDING.search(" ".join(launcher)):
            added += unbind_gpus(said, shape)
        if "kill-on-bad-exit" not in said and "SLURM_KILL_BAD_EXIT" not in env:
            added.append("--kill-on-bad-exit=1")
        words += [":", *words_of([given]), *added, *_export(said, env)]
    return words[1:]


def in_container(components: Sequence[Sequence[SlurmFlag]], env: Mapping[str, str]) -> bool:
    """Pyxis, or Slurm's own --container."""
    names = {flag.name for given in components for flag in given}
    variables = {"SRUN_CONTAINER", "PYXIS_CONTAINER_IMAGE"} & set(env)
    return bool(variables or names & {"container", "container-image", "container-name"})


def unbind_gpus(said: Mapping[str, str], env: Mapping[str, str]) -> list[str]:
    """With one GPU per task, a cgroup can hide the others from NCCL, which then fails.

    The launchers hand out the node's GPUs themselves. --gres-flags=allow-task-sharing is no safe
    default: it renumbers the GPUs from 0, also where no cgroup does.
    """
    per_task = said.get("gpus-per-task") or env.get("SLURM_GPUS_PER_TASK", "")
    kind, _, count = per_task.rpartition(":")
    is_mig = re.search(r"[0-9]g\.[0-9]+gb", kind)  # A process can use only one slice.
    # Slurm exports the binding that --gpus-per-task implies.
    inherited = env.get("SLURM_GPU_BIND") or env.get("SLURM_TRES_BIND") or "per_task"
    chosen = said.keys() & {"gpu-bind", "tres-bind", "gres-flags"} or "per_task" not in inherited
    if count != "1" or is_mig or chosen:
        return []
    # Earlier releases unset CUDA_VISIBLE_DEVICES for `none`, which can show other jobs' GPUs.
    return ["--gpu-bind=none"] if _release(env) >= (23, 11) else []


def _release(env: Mapping[str, str]) -> tuple[int, int]:
    with contextlib.suppress(scontrol.SlurmError):
        if match := re.search(r"([0-9]+)\.([0-9]+)", scontrol.run(["srun", "--version"], env)):
            return int(match[1]), int(match[2])
    return 0, 0


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None


def _of_group(env: Mapping[str, str], group: str) -> dict[str, str]:
    suffix = f"_HET_GROUP_{group}"
    own = {name.removesuffix(suffix): value for name, value in env.items() if name.endswith(suffix)}
    shape = (*_TASK_VARIABLES, "SLURM_CPUS_PER_TASK")
    return {name: value for name, value in env.items() if name not in shape} | own


def _nodes(said: Mapping[str, str]) -> int | None:
    if "nodes" not in said and "/" not in said.get("nodelist", "/"):
        with contextlib.suppress(LaunchError):
            return len(set(expand_hostlist(said["nodelist"])))
    return _number(said.get("nodes"))


def _allocated_per_node(env: Mapping[str, str]) -> int | None:
    tasks, nodes = _number(env.get("SLURM_NTASKS")), _number(env.get("SLURM_JOB_NUM_NODES"))
    return tasks // nodes if tasks and nodes and tasks % nodes == 0 else None


def _tasks(said: Mapping[str, str], env: Mapping[str, str]) -> list[str]:
    if said.keys() & TASK_COUNTS or said.get("distribution", "").startswith("arbitrary"):
        return []
    if not env.keys() & _TASK_VARIABLES:
        return ["--ntasks-per-node=1"]
    # On a part of the allocation, srun would still start the tasks of all of it.
    nodes, per_node = _nodes(said), _allocated_per_node(env)
    if nodes and per_node:
        return [*([] if "nodes" in said else [f"--nodes={nodes}"]), f"--ntasks={nodes * per_node}"]
    return []


def _cpus(said: Mapping[str, str], env: Mapping[str, str]) -> list[str]:
    """srun of 22.05 and 23.02 reads SRUN_CPUS_PER_TASK and not the job's count; later ones do."""
    cpus = _number(env.get("SLURM_CPUS_PER_TASK"))
    chosen = said.keys() & {"cpus-per-task", "cpus-per-gpu"}
    if not cpus or chosen or env.keys() & {"SRUN_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU"}:
        return []
    # More tasks than the allocation has must share its CPUs.
    nodes = _nodes(said) or _number(env.get("SLURM_JOB_NUM_NODES")) or 1
    per_node = _number(said.get("ntasks-per-node") or said.get("tasks-per-node"))
    per_node = per_node or -(-(_number(said.get("ntasks")) or 1) // nodes)
    allocated = _allocated_per_node(env) or (per_node if "SLURM_NTASKS" in env else 1)
    return [f"--cpus-per-task={max(min(cpus, cpus * allocated // per_node), 1)}"]


def _export(said: Mapping[str, str], env: Mapping[str, str]) -> list[str]:
    """launch-safe's own variables pass even a narrow --export. Only names are added."""
    chosen = said.get("export") or env.get("SRUN_EXPORT_ENV") or env.get("SLURM_EXPORT_ENV", "ALL")
    prefixes = (variables.PREFIX, variables.PRIVATE_PREFIX)
    ours = sorted(name for name in env if name.startswith(prefixes) and f"{name}=" not in chosen)
    if not ours or "ALL" in chosen.upper().split(","):
        return []
    # Values that came in a variable stay off the command line; the job has them already.
    items = chosen.split(",") if "export" in said else [i.split("=")[0] for i in chosen.split(",")]
    return ["--export=" + ",".join([i for i in items if i.upper() not in ("NONE", "NIL")] + ours)]


# The flags that the wrappers look for, and the shorter ones that would pass for abbreviations.
_VALUED = """array begin chdir comment container container-image container-name cpus-per-gpu
cpus-per-task deadline dependency distribution error export export-file gpu-bind gpus gpus-per-task
het-group jobid job-name nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-gpu
ntasks-per-node ntasks-per-socket open-mode output signal tasks-per-node tres-bind tres-per-task
wrap""".split()
_SWITCHES = """contiguous exact exclusive hold kill-on-bad-exit label no-kill no-requeue overcommit
overlap oversubscribe parsable pty quiet requeue test-only unbuffered verbose""".split()
_LETTERS = {
    **{"a": "array", "b": "begin", "c": "cpus-per-task", "D": "chdir", "d": "dependency"},
    **{"e": "error", "F": "nodefile", "G": "gpus", "H": "hold", "J": "job-name"},
    **{"K": "kill-on-bad-exit", "m": "distribution", "N": "nodes", "n": "ntasks"},
    **{"o": "output", "Q": "quiet", "W": "wait", "w": "nodelist"},
}
_VALUED_LETTERS = "AaBbCcDdeFGiJLMmNnopqrSTtwx"
_OPTIONAL_LETTERS = "IKk"  # their value, if any, is in the same word


class SlurmFlag(NamedTuple):
    name: str  # the long name, where it is known
    value: str | None
    spelling: str  # `-N` or `--nod`

    @property
    def words(self) -> list[str]:
        if self.value is None:
            return [self.spelling]
        if self.spelling.startswith("--"):
            return [f"{self.spelling}={self.value}"]
        return [self.spelling + self.value] if self.value else [self.spelling, ""]


def parse_flags(program: str, words: Sequence[str]) -> list[list[SlurmFlag]]:
    """The flags of each component of a heterogeneous job; most jobs have one."""
    components: list[list[SlurmFlag]] = [[]]
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if word == ":":
            components.append([])
        elif word.startswith("--"):
            components[-1].append(_long(program, word, rest))
        elif word.startswith("-") and word != "-":
            components[-1] += _short(program, word, rest)
        else:
            raise LaunchError(
                f"{word!r} is not a flag of {program}. The script and its arguments go after `--`."
            )
    return components


def _value(spelling: str, rest: list[str]) -> str:
    if not rest:
        raise LaunchError(f"{spelling} needs a value before the `--`.")
    return rest.pop(0)


def _long(program: str, word: str, rest: list[str]) -> SlurmFlag:
    spelling, equals, value = word.partition("=")
    name, known = spelling[2:], [*_VALUED, *_SWITCHES, "wait"]
    matches = [full for full in known if full.startswith(name)]
    if name not in known and len(matches) == 1:
        name = matches[0]
    if equals:
        return SlurmFlag(name, value, spelling)
    is_switch = name in _SWITCHES or (name, program) == ("wait", "sbatch")
    follows = rest and rest[0] != ":" and not rest[0].startswith("-")
    takes = name in _VALUED or (follows and not is_switch)
    return SlurmFlag(name, _value(spelling, rest) if takes else None, spelling)


def _short(program: str, word: str, rest: list[str]) -> list[SlurmFlag]:
    flags: list[SlurmFlag] = []
    for end, letter in enumerate(word[1:], 2):
        name, spelling = _LETTERS.get(letter, letter), f"-{letter}"
        if letter in _VALUED_LETTERS or (letter, program) == ("W", "srun"):
            return [*flags, SlurmFlag(name, word[end:] or _value(spelling, rest), spelling)]
        if letter in _OPTIONAL_LETTERS:
            return [*flags, SlurmFlag(name, word[end:] or None, spelling)]
        flags.append(SlurmFlag(name, None, spelling))
    return flags


def values_of(flags: Sequence[SlurmFlag]) -> dict[str, str]:
    """Each flag's value. --tres-per-task also counts as the flags that it stands for."""
    values = {flag.name: flag.value or "" for flag in flags}
    for item in values.get("tres-per-task", "").split(","):
        if match := re.fullmatch(r"(?:gres[/:])?(cpu|gpu)[=:](.+)", item):
            values.setdefault(f"{match[1]}s-per-task", match[2].replace("=", ":"))
    return values


def words_of(components: Sequence[Sequence[SlurmFlag]]) -> list[str]:
    words = []
    for flags in components:
        words += [":", *(word for flag in flags for word in flag.words)]
    return words[1:]
