"""The doctor's flags, as they travel to its ranks."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Settings:
    output_dir: str = "."
    drill: bool = False
    json: bool = False
    min_free: float = 1.0  # GB
    timeout: float = 60.0

    def dumps(self) -> str:
        return json.dumps(asdict(self))
