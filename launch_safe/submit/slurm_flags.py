"""Reads srun's and sbatch's flags as they do: `-N2`, `-vN 2`, `--nodes 2`, `--nod=2`, and `:`.

No command stands among these words, so a flag that is not listed here, such as a plugin's, takes
the next word unless that is a flag too.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from launch_safe.messages import LaunchError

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
TASK_COUNTS = (
    *("ntasks", "tasks-per-node", "gpus-per-task"),
    *(f"ntasks-per-{unit}" for unit in ("node", "core", "socket", "gpu")),
)


class Flag(NamedTuple):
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


def parse(program: str, words: Sequence[str]) -> list[list[Flag]]:
    """The flags of each component of a heterogeneous job; most jobs have one."""
    components: list[list[Flag]] = [[]]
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


def _long(program: str, word: str, rest: list[str]) -> Flag:
    spelling, equals, value = word.partition("=")
    name, known = spelling[2:], [*_VALUED, *_SWITCHES, "wait"]
    matches = [full for full in known if full.startswith(name)]
    if name not in known and len(matches) == 1:
        name = matches[0]
    if equals:
        return Flag(name, value, spelling)
    is_switch = name in _SWITCHES or (name, program) == ("wait", "sbatch")
    follows = rest and rest[0] != ":" and not rest[0].startswith("-")
    takes = name in _VALUED or (follows and not is_switch)
    return Flag(name, _value(spelling, rest) if takes else None, spelling)


def _short(program: str, word: str, rest: list[str]) -> list[Flag]:
    flags: list[Flag] = []
    for end, letter in enumerate(word[1:], 2):
        name, spelling = _LETTERS.get(letter, letter), f"-{letter}"
        if letter in _VALUED_LETTERS or (letter, program) == ("W", "srun"):
            return [*flags, Flag(name, word[end:] or _value(spelling, rest), spelling)]
        if letter in _OPTIONAL_LETTERS:
            return [*flags, Flag(name, word[end:] or None, spelling)]
        flags.append(Flag(name, None, spelling))
    return flags


def said(flags: Sequence[Flag]) -> dict[str, str]:
    """Each flag's value. --tres-per-task also counts as the flags that it stands for."""
    values = {flag.name: flag.value or "" for flag in flags}
    for item in values.get("tres-per-task", "").split(","):
        if match := re.fullmatch(r"(?:gres[/:])?(cpu|gpu)[=:](.+)", item):
            values.setdefault(f"{match[1]}s-per-task", match[2].replace("=", ":"))
    return values


def words_of(components: Sequence[Sequence[Flag]]) -> list[str]:
    words = []
    for flags in components:
        words += [":", *(word for flag in flags for word in flag.words)]
    return words[1:]
