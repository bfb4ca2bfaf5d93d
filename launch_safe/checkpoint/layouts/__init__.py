"""The table of checkpoint layouts, and what they say together about a file."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable

from launch_safe.checkpoint.layouts.accelerate import AccelerateLayout
from launch_safe.checkpoint.layouts.base import Layout, Role
from launch_safe.checkpoint.layouts.dcp import DcpLayout
from launch_safe.checkpoint.layouts.deepspeed import DeepSpeedLayout
from launch_safe.checkpoint.layouts.records import RecordsLayout
from launch_safe.checkpoint.layouts.trainer import TrainerLayout

TRAINER: Layout = TrainerLayout()
STATE: Layout = AccelerateLayout()
ALL = (TRAINER, STATE, DcpLayout(), DeepSpeedLayout(), RecordsLayout())
OF_KIND = {layout.kind: layout for layout in ALL if layout.kind}


@functools.lru_cache(1 << 16)
def _describe(name: str) -> tuple[Role, int | None]:
    roles, rank = Role.NONE, None
    for layout in ALL:
        for pattern, role in layout.files.items():
            if match := re.fullmatch(pattern, name):
                roles |= role
                if "rank" in match.re.groupindex:
                    rank = int(match["rank"] or 0)
    return roles, rank


def has_role(name: str, role: Role) -> bool:
    return bool(_describe(name)[0] & role)


def with_role(names: Iterable[str], role: Role) -> list[str]:
    return [name for name in names if has_role(name, role)]


def writers(names: Collection[str]) -> dict[str, int | None]:
    """Map each file of a checkpoint to the rank that writes it, where its name tells."""
    unknown = dict.fromkeys(name for layout in ALL for name in layout.has_no_rank(names))
    return {name: _describe(name)[1] for name in names} | unknown


def missing(names: Collection[str], expected: Layout) -> list[str]:
    """Name what a checkpoint without a manifest lacks. `expected` goes by the folder's name."""
    maker = next((layout for layout in ALL if layout.recognizes(names)), expected)
    involved = (layout for layout in ALL if layout is maker or not layout.kind)
    return [name for layout in involved for name in layout.missing(names)]
