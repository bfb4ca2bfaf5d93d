"""FSDP's files: the folders of torch's distributed checkpoint (DCP), or one file for each rank."""

from __future__ import annotations

import re
from collections.abc import Collection

from launch_safe.checkpoint.layouts.base import Layout, LoadRequirements, Role

_LOCAL = re.compile(r"(pytorch_model_fsdp|optimizer)[_0-9]*_rank(?P<rank>[0-9]+)\.bin")


class DcpLayout(Layout):
    files = {
        r"pytorch_model_fsdp[^/]*(/\.metadata)?": Role.WEIGHTS,
        r"optimizer[^/]*/\.metadata": Role.OPTIMIZER,
        r"[^/]+/__(?P<rank>[0-9]+)_[0-9]+\.distcp": Role.OTHER,  # Any rank may read any of these.
        _LOCAL.pattern: Role.OTHER,
    }

    def missing(self, names: Collection[str]) -> list[str]:
        folders = {name.partition("/")[0] for name in names if name.endswith(".distcp")}
        return [index for folder in folders if (index := f"{folder}/.metadata") not in names]

    def fixed_ranks(self, names: Collection[str], job: LoadRequirements) -> tuple[int, str] | None:
        ranks = [int(match["rank"]) for name in names if (match := _LOCAL.fullmatch(name))]
        return (1 + max(ranks), "save it again there as a SHARDED_STATE_DICT") if ranks else None
