"""Hostfiles as DeepSpeed, Open MPI and MPICH spell them: `n1 slots=8`, `n1:8`, or `n1` a slot."""

from __future__ import annotations

import contextlib
import ipaddress
import re

from launch_safe.messages import LaunchError
from launch_safe.topology.hostlist import MAX_HOSTS

_COMMENT = re.compile(r"(?:#|//).*|/\*[\s\S]*?(?:\*/|\Z)")
_HOST = re.compile(r"(\w[\w.@-]{0,254})(?::([0-9]{1,6}))?")
_SLOTS = ("slots", "cpu", "count")
# What else Open MPI and MPICH take.
_IGNORED = re.compile(r".*max.*|user.*|port|ifhn|binding|boards|sockets.*|cores.*", re.IGNORECASE)


def parse(text: str, path: str) -> dict[str, int]:
    """Each host's slots, in the file's order."""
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
    """As in DeepSpeed, whatever follows the count is ignored."""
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
