"""Slurm's host lists: `n[01-03,7],gpu[1-2]-ib`. The order is kept, as `scontrol` keeps it."""

from __future__ import annotations

import itertools
import re

from launch_safe.messages import LaunchError

MAX_HOSTS = 65536
_MAX_NAME = 255
_ENTRY = re.compile(r"(?:[^\[\],\s]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


def expand(text: str) -> list[str]:
    if _ENTRY.sub("", text).strip(", \t\r\n"):
        raise LaunchError(f"the host list {text[:200]!r} has a bracket without its partner")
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
                raise LaunchError(
                    f"the host list {text[:200]!r} has a name of more than {_MAX_NAME} characters"
                )
        # Slurm counts through the last bracket fastest, then the first, the second and so on.
        starts = ["".join(reversed(start)) for start in itertools.product(*reversed(parts[:-2]))]
        hosts += map("".join, itertools.product(starts, *parts[-2:]))
    return hosts


def _numbers(ranges: str, text: str) -> list[str]:
    numbers: list[str] = []
    for item in ranges.split(","):
        match = _RANGE.fullmatch(item)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise LaunchError(f"the host list {text[:200]!r} has {item!r} where 3 or 1-4 belongs")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        _check_size(len(numbers) + len(span), text)
        numbers += (str(n).zfill(len(match[1])) for n in span)
    return numbers


def _check_size(size: int, text: str) -> None:
    if size > MAX_HOSTS:
        raise LaunchError(f"the host list {text[:200]!r} names more than {MAX_HOSTS} hosts")
