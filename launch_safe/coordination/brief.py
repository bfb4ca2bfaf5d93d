"""What a launcher tells its ranks about the run."""

from __future__ import annotations

import functools
import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any

from launch_safe import variables


@dataclass(frozen=True)
class Brief:
    started: float = 0.0  # when the launcher did, in seconds since 1970
    resume: bool = False
    save_before: float | None = None
    save_every: float | None = None
    under_torchrun: bool = False
    launch: dict[str, Any] = field(default_factory=dict)  # the fields of `runs.ownership.Launch`
    # The rest comes from earlier attempts, and only rank 0 is told.
    longest_save: float = 0.0
    # By `train()` call: its `folders`, the latest first, and the steps `saved` and `ended`.
    calls: dict[str, dict[str, Any]] = field(default_factory=dict)
    certain: bool = True  # that those attempts were this command's, and not a similar one's

    def dumps(self) -> str:
        return json.dumps(asdict(self))


@functools.cache
def current() -> Brief:
    return Brief(**json.loads(os.environ.get(variables.BRIEF, "{}")))


def is_later_attempt() -> bool:
    return os.environ.get(variables.ATTEMPT, "0") != "0"
