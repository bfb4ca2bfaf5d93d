"""Reads host lists, hostfiles and a scheduler's numbers.

A host list is `n[01-03,7],gpu[1-2]-ib`, expanded in the order that `scontrol` gives. A hostfile has
`n1 slots=8`, `n1:8`, or `n1` for each slot, as DeepSpeed, Open MPI and MPICH spell them.
"""

from __future__ import annotations

import contextlib
import ipaddress
import itertools
import re

from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Environment

MAX_HOSTS = 65536
_MAX_NAME = 255
_ENTRY = re.compile(r"(?:[^\[\],\s]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_COMMENT = re.compile(r"(?:#|//).*|/\*[\s\S]*?(?:\*/|\Z)")
_HOST = re.compile(r"(\w[\w.@-]{0,254})(?::([0-9]{1,6}))?")
_SLOTS = ("slots", "cpu", "count")
# What else Open MPI and MPICH take.
_IGNORED = re.compile(r".*max.*|user.*|port|ifhn|binding|boards|sockets.*|cores.*", re.IGNORECASE)


def expand_hostlist(text: str) -> list[str]:
    if _ENTRY.sub("", text).strip(", \t\r\n"):
        raise _bad_list(text, "has a bracket without its partner")
    hosts: list[str] = []
    for entry in _ENTRY.findall(text):
        # Splitting on brackets leaves plain text at even places, and ranges at odd ones.
        parts: list[list[str]] = []
        count, length = 1, 0
        for index, part in enumerate(re.split(r"\[([^]]*)\]", entry)):
            parts.append(_numbers(part, text) if index % 2 else [part])
            count, length = count * len(parts[-1]), length + max(map(len, parts[-1]))
            _check_size(len(hosts) + count, text)
            if length > _MAX_NAME:
                raise _bad_list(text, f"has a name of more than {_MAX_NAME} characters")
        # scontrol counts through the last bracket fastest, then the first, the second and so on.
        starts = ["".join(reversed(start)) for start in itertools.product(*reversed(parts[:-2]))]
        hosts += map("".join, itertools.product(starts, *parts[-2:]))
    return hosts


def _numbers(ranges: str, text: str) -> list[str]:
    numbers: list[str] = []
    for item in ranges.split(","):
        match = _RANGE.fullmatch(item)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise _bad_list(text, f"has {item!r} where 3 or 1-4 belongs")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        _check_size(len(numbers) + len(span), text)
        numbers += (str(n).zfill(len(match[1])) for n in span)
    return numbers


def _check_size(size: int, text: str) -> None:
    if size > MAX_HOSTS:
        raise _bad_list(text, f"names more than {MAX_HOSTS} hosts")


def _bad_list(text: str, fault: str) -> LaunchError:
    return LaunchError(f"the host list {text[:200]!r} {fault}")


def parse_hostfile(text: str, path: str) -> dict[str, int]:
    """Return each host's slots, in the file's order."""
    slots: dict[str, int] = {}
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text)
    for number, line in enumerate(text.split("\n"), 1):
        words = " ".join(line.split()).replace(" =", "=").replace("= ", "=").split()
        if not words:
            continue
        try:
            host, count = _host(words[0].removeprefix("^"))
            count = _slots(words[1:], count)
        except ValueError as error:
            raise LaunchError(
                f"{path}, line {number}: cannot read {line.strip()[:80]!r}: {error}. "
                "Write one host a line, as in `n1 slots=8`."
            ) from None
        # Open MPI's `^n1` leaves a host out, wherever it stands.
        is_out = words[0].startswith("^") or slots.get(host) == -1
        slots[host] = -1 if is_out else slots.get(host, 0) + count
        if len(slots) > MAX_HOSTS:
            raise LaunchError(f"{path}, line {number}: over the limit of {MAX_HOSTS} hosts.")
    hosts = {host: count for host, count in slots.items() if count > 0}
    if not hosts:
        raise LaunchError(f"{path} names no host. Write one a line, as in `n1 slots=8`.")
    return hosts


def _host(word: str) -> tuple[str, int]:
    if match := _HOST.fullmatch(word):
        return match[1], int(match[2] or 1)
    with contextlib.suppress(ValueError):
        ipaddress.IPv6Address(word)
        return word, 1
    raise ValueError("it does not start with a host's name")


def _slots(words: list[str], default: int) -> int:
    """Read the count of slots. As in DeepSpeed, whatever follows it is ignored."""
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise ValueError(f"{word[:40]!r} is no `name=value`")
        if name.lower() in _SLOTS:
            if not (count := re.match(r"""["']?([0-9]{1,6})(?![0-9])""", value)):
                raise ValueError(f"{name} is no whole number below a million")
            return int(count[1])
        if not _IGNORED.fullmatch(name):
            raise ValueError(f"{name[:40]!r} is no setting of a hostfile")
    return default


def env_number(env: Environment, name: str) -> int:
    """Read a count or index that a scheduler must have set."""
    value = env.get(name, "")
    if not value.isdecimal():
        raise LaunchError(
            f"{name} is {value!r}, and the scheduler's other variables need a number there. "
            "Pass the scheduler's whole environment on to launch-safe, or none of it."
        )
    return int(value)


def number_in(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None
