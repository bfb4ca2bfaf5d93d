"""Hostfiles as DeepSpeed, Open MPI and MPICH spell them: `n1 slots=8`, `n1:8`, or `n1` a slot."""

from __future__ import annotations

import re

from launch_safe.messages import LaunchError

_LINE = re.compile(r"(?P<host>\w[\w.@-]*)(?::(?P<count>[0-9]{1,6}))?(?P<settings>(?:\s+\S+=\S+)*)")
_SLOTS = re.compile(r"""\s(?:slots|cpu|count)=["']?(\S*?)["']?(?!\S)""", re.IGNORECASE)


def parse(text: str, path: str) -> dict[str, int]:
    """Each host's slots, in the file's order."""
    slots: dict[str, int] = {}
    for number, raw in enumerate(text.splitlines(), 1):
        line = " ".join(raw.partition("#")[0].split()).replace(" =", "=").replace("= ", "=")
        if not line:
            continue
        match = _LINE.fullmatch(line)
        setting = match and _SLOTS.search(match["settings"])
        count = setting[1] if setting else (match and match["count"]) or "1"
        if not match or not re.fullmatch("[0-9]{1,6}", count):
            raise LaunchError(
                f"{path}, line {number}: cannot read {raw.strip()[:80]!r}. "
                "Write one host a line, as in `n1 slots=8`."
            )
        slots[match["host"]] = slots.get(match["host"], 0) + int(count)
    hosts = {host: count for host, count in slots.items() if count}
    if not hosts:
        raise LaunchError(f"{path} names no host. Write one a line, as in `n1 slots=8`.")
    return hosts
