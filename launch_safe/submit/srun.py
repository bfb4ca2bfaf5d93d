"""Reads the flags of srun and sbatch, and adds to srun's what a correct job needs.

They are read as those programs do: `-N2`, `-vN 2`, `--nodes 2`, `--nod=2`, and `:`. No command
stands among these words, so a flag that is not listed here, such as a plugin's, takes the next word
unless that is a flag too.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from launch_safe.cluster.slurm import unbind_gpus
from launch_safe.protocol import other_commands, variables
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Environment
from launch_safe.topology.hosts import expand_hostlist, number_in

TASK_COUNTS = (
    *("ntasks", "tasks-per-node", "gpus-per-task"),
    *(f"ntasks-per-{unit}" for unit in ("node", "core", "socket", "gpu")),
)
# The allocation exports these, and srun reads them as if they were flags.
_TASK_VARIABLES = ("SLURM_NPROCS", *(f"SLURM_{n.upper().replace('-', '_')}" for n in TASK_COUNTS))
_PLACES = {"het-group", "nodes", "nodelist", "nodefile", *TASK_COUNTS}
# Launcher flags with which a task relies on seeing only its own GPU. argparse takes abbreviations.
_NEEDS_BINDING = re.compile(r"--num[-_][pm]\w*[= ]1\b|--gpu[-_]i")
# The same for torchrun, `deepspeed` and the front ends.
_ONE_NODE = re.compile(r"--(num_nodes|nnodes)[= ](1:)?1(?![\w:])|--standalone\b")

# The flags that the wrappers look for, and the shorter ones that would pass for abbreviations.
_VALUED = """array begin chdir comment container container-image container-name cpus-per-gpu
cpus-per-task deadline dependency distribution error exclude export export-file gpu-bind gpus
gpus-per-task het-group jobid job-name nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-gpu
ntasks-per-node ntasks-per-socket open-mode output signal tasks-per-node tres-bind tres-per-task
wrap""".split()
_SWITCHES = """contiguous exact exclusive hold kill-on-bad-exit label no-kill no-requeue overcommit
overlap oversubscribe parsable pty quiet requeue test-only unbuffered verbose""".split()
_LETTERS = {
    **{"a": "array", "b": "begin", "c": "cpus-per-task", "D": "chdir", "d": "dependency"},
    **{"e": "error", "F": "nodefile", "G": "gpus", "H": "hold", "J": "job-name"},
    **{"K": "kill-on-bad-exit", "m": "distribution", "N": "nodes", "n": "ntasks"},
    **{"k": "no-kill", "o": "output", "Q": "quiet", "W": "wait", "w": "nodelist", "x": "exclude"},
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


Components = Sequence[Sequence[SlurmFlag]]  # of a heterogeneous job; most jobs have one


def parse_flags(program: str, words: Sequence[str]) -> list[list[SlurmFlag]]:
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
    """Return each flag's value. --tres-per-task also counts as the flags that it stands for."""
    values = {flag.name: flag.value or "" for flag in flags}
    for item in values.get("tres-per-task", "").split(","):
        if match := re.fullmatch(r"(?:gres[/:])?(cpu|gpu)[=:](.+)", item):
            values.setdefault(f"{match[1]}s-per-task", match[2].replace("=", ":"))
    return values


def words_of(components: Components) -> list[str]:
    words = []
    for flags in components:
        words += [":", *(word for flag in flags for word in flag.words)]
    return words[1:]


def step_flags(components: Components, env: Environment, launcher: Sequence[str] = ()) -> list[str]:
    """Return the user's flags and ours. `launcher` has the words after the `--`."""
    groups = number_in(env.get("SLURM_HET_SIZE")) or 0
    if groups and len(components) == 1 and not _PLACES & set(values_of(components[0])):
        components = [components[0]] * groups  # srun alone would use only the first.
    words = []
    for index, flags in enumerate(components):
        given = values_of(flags)
        shape = _of_group(env, given.get("het-group", str(index))) if groups else env
        if "jobid" in given and given["jobid"] != env.get("SLURM_JOB_ID"):
            shape = {name: env[name] for name in ("PATH", "SLURM_CONF") if name in env}
        added = _tasks(given, shape) + _cpus(given, shape)
        if launcher and not _needs_binding(launcher):
            added += unbind_gpus(given, shape)
        if "kill-on-bad-exit" not in given and "SLURM_KILL_BAD_EXIT" not in env:
            added.append("--kill-on-bad-exit=1")
        words += [":", *words_of([flags]), *added, *_export(given, env)]
    return words[1:]


def _needs_binding(words: Sequence[str]) -> bool:
    head = list(itertools.takewhile(lambda word: not word.endswith(".py"), words))
    is_one_node = any(map(other_commands.is_named, head)) and _ONE_NODE.search(" ".join(head))
    return bool(is_one_node or _NEEDS_BINDING.search(" ".join(words)))


def in_container(components: Components, env: Environment) -> bool:
    """Return whether the tasks run under Pyxis, or Slurm's own --container."""
    names = {flag.name for flags in components for flag in flags}
    inherited = {"SRUN_CONTAINER", "PYXIS_CONTAINER_IMAGE"} & set(env)
    return bool(inherited or names & {"container", "container-image", "container-name"})


def _of_group(env: Environment, group: str) -> dict[str, str]:
    suffix = f"_HET_GROUP_{group}"
    own = {name.removesuffix(suffix): value for name, value in env.items() if name.endswith(suffix)}
    shape = (*_TASK_VARIABLES, "SLURM_CPUS_PER_TASK")
    return {name: value for name, value in env.items() if name not in shape} | own


def _nodes(given: Mapping[str, str]) -> int | None:
    if "nodes" not in given and "/" not in given.get("nodelist", "/"):
        with contextlib.suppress(LaunchError):
            return len(set(expand_hostlist(given["nodelist"])))
    return number_in(given.get("nodes"))


def _allocated_per_node(env: Environment) -> int | None:
    tasks, nodes = number_in(env.get("SLURM_NTASKS")), number_in(env.get("SLURM_JOB_NUM_NODES"))
    return tasks // nodes if tasks and nodes and tasks % nodes == 0 else None


def _tasks(given: Mapping[str, str], env: Environment) -> list[str]:
    if given.keys() & TASK_COUNTS or given.get("distribution", "").startswith("arbitrary"):
        return []
    if not env.keys() & _TASK_VARIABLES:
        return ["--ntasks-per-node=1"]
    # On a part of the allocation, srun would still start the tasks of all of it.
    nodes, per_node = _nodes(given), _allocated_per_node(env)
    if nodes and per_node:
        return [*([] if "nodes" in given else [f"--nodes={nodes}"]), f"--ntasks={nodes * per_node}"]
    return []


def _cpus(given: Mapping[str, str], env: Environment) -> list[str]:
    """Pass on the job's count of CPUs, which the srun of 22.05 and 23.02 does not inherit."""
    cpus = number_in(env.get("SLURM_CPUS_PER_TASK"))
    chosen = given.keys() & {"cpus-per-task", "cpus-per-gpu"}
    if not cpus or chosen or env.keys() & {"SRUN_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU"}:
        return []
    # More tasks than the allocation has must share its CPUs.
    nodes = _nodes(given) or number_in(env.get("SLURM_JOB_NUM_NODES")) or 1
    per_node = number_in(given.get("ntasks-per-node") or given.get("tasks-per-node"))
    per_node = per_node or -(-(number_in(given.get("ntasks")) or 1) // nodes)
    allocated = _allocated_per_node(env) or (per_node if "SLURM_NTASKS" in env else 1)
    return [f"--cpus-per-task={max(min(cpus, cpus * allocated // per_node), 1)}"]


def _export(given: Mapping[str, str], env: Environment) -> list[str]:
    """Add the names of launch-safe's own variables to a narrow --export."""
    chosen = given.get("export") or env.get("SRUN_EXPORT_ENV") or env.get("SLURM_EXPORT_ENV", "ALL")
    prefixes = (variables.PREFIX, variables.PRIVATE_PREFIX)
    ours = sorted(name for name in env if name.startswith(prefixes) and f"{name}=" not in chosen)
    if not ours or "ALL" in chosen.upper().split(","):
        return []
    # Values that came in a variable stay off the command line; the job has them already.
    items = chosen.split(",") if "export" in given else [i.split("=")[0] for i in chosen.split(",")]
    return ["--export=" + ",".join([i for i in items if i.upper() not in ("NONE", "NIL")] + ours)]
