"""DeepSpeed's files: a folder for the tag, with ZeRO's shard of the optimizer for each rank."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from launch_safe.checkpoint.layouts.base import Layout, LoadRequirements, Role

_SHARD = re.compile(
    r"[^/]+/(bf16_)?zero_pp_rank_(?P<rank>[0-9]+)_?mp_rank_(?P<part>[0-9]+)_?(optim|model)_states\.pt"
)
_OFFLOADED = re.compile(r"[^/]+/offloaded_tensors/rank([0-9]+)/.+")


def _shards(names: Iterable[str]) -> dict[str, int] | None:
    """Map ZeRO's shards to their ranks. Return None if the model itself is split as well."""
    matches = [match for name in names if (match := _SHARD.fullmatch(name))]
    if any(int(match["part"]) for match in matches):
        return None
    return {match[0]: int(match["rank"]) for match in matches}


def partitions(names: Iterable[str]) -> int:
    return 1 + max((_shards(names) or {}).values(), default=-1)


class DeepSpeedLayout(Layout):
    files = {
        _SHARD.pattern: Role.SHARD,
        r"[^/]+/[^/]*model_states\.pt": Role.WEIGHTS,
        rf"[^/]+/[^/]*optim_states\.pt|{_OFFLOADED.pattern}": Role.OTHER,
        r"latest": Role.OTHER | Role.EDITABLE | Role.TRAINING_STATE,
        r"global_step.*": Role.TRAINING_STATE,
    }

    def missing(self, names: Collection[str]) -> list[str]:
        present = set((_shards(names) or {}).values())
        expected = range(min(partitions(names), len(names) + 1))
        return [f"the ZeRO shard of rank {rank}" for rank in expected if rank not in present]

    def ignores_shards(self, names: Collection[str]) -> bool:
        return "latest_universal" in names  # ds_to_universal.py has converted it.

    def has_no_rank(self, names: Collection[str]) -> Iterable[str]:
        return filter(_SHARD.fullmatch, names) if _shards(names) is None else ()

    def sole_readers(self, names: Collection[str], ranks: int) -> dict[str, int]:
        return (partitions(names) == ranks and _shards(names)) or {}

    def fixed_ranks(self, names: Collection[str], job: LoadRequirements) -> tuple[int, str] | None:
        fix = "convert it with DeepSpeed's ds_to_universal.py and set checkpoint.load_universal"
        is_fixed = job.zero and not job.converts
        return (count, fix) if is_fixed and (count := partitions(names)) else None

    def cannot_move(self, names: Collection[str], moved: Iterable[str], ranks: int) -> str | None:
        """Refuse node-local offload files: they are named by local rank, alike on every node."""
        if not any(map(_SHARD.fullmatch, moved)):
            return None
        offloading = {match[1] for name in names if (match := _OFFLOADED.fullmatch(name))}
        return "NVMe offload files" if 0 < len(offloading) < ranks else None
