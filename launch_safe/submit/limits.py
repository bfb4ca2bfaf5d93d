"""Reads the launcher's flags that the wrappers act on, without Accelerate's parser.

That parser imports torch. Without it the script's place among the words is a guess, so the lead's
own reading counts as soon as it has reported.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from launch_safe.protocol import other_commands, resume_words, variables
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Environment
from launch_safe.topology.hosts import number_in
from launch_safe.util.messages import counted

NODE_FLAGS = ("--spare-nodes", "--min-nodes")
BOTH = " and ".join(NODE_FLAGS)
_BEFORE_SCRIPT = ("-m", "--module", "--no-python")


class Limits(NamedTuple):
    spare_nodes: int | None = None
    min_nodes: int | None = None
    max_restarts: int = 0
    requeue: bool = False
    max_requeues: int = 100

    @property
    def chooses_nodes(self) -> bool:
        return bool(self.spare_nodes or self.min_nodes)

    def check(self, nodes: int | None, components: int = 1, counts_all_gpus: bool = False) -> None:
        """Refuse limits that do not fit a job of so many nodes, its spares included."""
        spares = self.spare_nodes or 0
        if components > 1:
            raise LaunchError(f"{BOTH} need nodes of one kind. Leave out the other components.")
        if counts_all_gpus:  # Slurm spreads those unevenly, even over a step of equal nodes.
            raise LaunchError(
                f"{BOTH} need as many GPUs on each node. Use --gpus-per-node in place of --gpus."
            )
        if nodes is not None and spares >= nodes:
            raise LaunchError(
                f"--spare-nodes {spares} leaves none of the job's {counted(nodes, 'node')} to "
                "train on. The spares are among the nodes that you ask for: raise -N, or hold "
                "fewer back."
            )
        if nodes is not None and (self.min_nodes or 0) > nodes - spares:
            raise LaunchError(
                f"--min-nodes {self.min_nodes} is more than the {counted(nodes - spares, 'node')} "
                "that the job trains on. Lower it, or raise -N."
            )


def tasks_per_node(tasks: int, nodes: int) -> int:
    if tasks % nodes:
        raise LaunchError(
            f"{BOTH} need as many tasks on each node, and {tasks} do not divide over "
            f"{counted(nodes, 'node')}. Use --ntasks-per-node in place of --ntasks."
        )
    return tasks // nodes


def read(words: Sequence[str], env: Environment) -> Limits:
    given = _flags_before_script(words)

    def count(flag: str, least: int = 0) -> int | None:
        variable = variables.PREFIX + flag[2:].replace("-", "_").upper()
        source, text = (flag, given[flag]) if flag in given else (variable, env.get(variable, ""))
        number = number_in(text.strip())
        if flag in NODE_FLAGS and (text or flag in given) and (number is None or number < least):
            raise LaunchError(f"{source} is {text!r}: use a whole number, {least} or more.")
        return number

    try:
        resume_words.split(given.get("--resume-args", ""))
    except ValueError as error:
        raise LaunchError(f"--resume-args is {given['--resume-args']!r}: {error}.") from None
    asked = env.get(variables.PREFIX + "REQUEUE", "").strip().lower() in ("1", "true", "yes", "on")
    limits = Limits(
        spare_nodes=count("--spare-nodes"),
        min_nodes=count("--min-nodes", least=1),
        max_restarts=number_in(given.get("--max-restarts")) or 0,
        requeue=asked or "--requeue" in given,
    )
    most = count("--max-requeues")
    return limits if most is None else limits._replace(max_requeues=most)


def _flags_before_script(words: Sequence[str]) -> dict[str, str]:
    """Return each flag, spelled with dashes, and the word that may be its value."""
    found, last = {}, None
    for word in words:
        if word.startswith("-") and not word[1:].isdecimal() and last != "--resume-args":
            name, equals, value = word.partition("=")
            name = name.replace("_", "-")
            found[name], last = value, None if equals or name in _BEFORE_SCRIPT else name
        elif word in other_commands.LAUNCHERS and other_commands.is_named(word):
            last = None  # torchrun's own --max-restarts may follow.
        elif not last or word.endswith((".py", ".sh")) or _is_program(word):
            break
        else:
            found[last], last = word, None
    return found


def _is_program(word: str) -> bool:
    is_config = word.endswith((".yaml", ".yml", ".json"))
    return not is_config and os.path.isfile(word) and os.access(word, os.X_OK)
